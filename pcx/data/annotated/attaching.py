"""Giving the samples of a source their boxes or masks."""

import copy
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from pcx.data.adapters import ImageRows
from pcx.data.annotated.boxes import BoxDicts, holds_boxes, padded
from pcx.data.annotated.datasets import Annotated, Annotations, InputsOnly, Unlabelled, label_of
from pcx.data.annotated.finding import read_given, read_standard
from pcx.data.annotated.frames import Frames, innermost, size_of
from pcx.data.annotated.masks import MASKS_FOR_CODING, MaskArrays, are_binary, is_mask
from pcx.data.annotated.pairs import keeps_images
from pcx.data.batches import Batch, split_batch
from pcx.data.images import ImageFiles
from pcx.data.labels import NO_LABEL
from pcx.data.preprocessing import Preprocessing
from pcx.data.sources import Indexed, InMemory, Source, Stream
from pcx.errors import DataError

KINDS = ("boxes", "masks")


def with_annotations(source: Source, kind: str, annotations: Any = None) -> Source:
    """Give the same samples with "boxes" or "masks" as their labels, or else with no labels.

    `annotations` is a path, or has an entry for each sample. Without it, they are the samples'
    own, or lie in the standard places. A source that has been given annotations keeps them.
    """
    if kind not in KINDS:
        raise DataError(f"Annotations are one of {KINDS}, not {kind!r}.")
    if source.annotation_kind == kind and (annotations is None or not _has_own_boxes(source)):
        return source
    if isinstance(annotations, str | Path) and source.files is None:
        raise DataError(
            f"The annotations in {annotations} are found by the names of image files, and this "
            "data has none. Give the folder of images, or a list with an entry for each sample."
        )
    if isinstance(source, Stream):
        return _annotated_stream(source, kind, annotations)
    if isinstance(source, InMemory):
        return _annotated_tensors(source, kind, annotations)
    assert isinstance(source, Indexed)
    source = _as_opened(source)
    found = _find(source, kind, annotations)
    if found is None and source.collate_fn is not default_collate:
        source = source.collated_by(InputsOnly(source.collate_fn))
        return _reading(source, source.dataset)
    if found is None:
        return _reading(source, Unlabelled(source.dataset))
    return _reading(source, Annotated(source.dataset, Frames.of(source), kind, found))


def _has_own_boxes(source: Source) -> bool:
    """Whether opening has read them from the samples, which others may then replace."""
    found = getattr(getattr(source, "dataset", None), "annotations", None)
    return isinstance(found, BoxDicts) and found.targets is None


def _as_opened(source: Indexed) -> Indexed:
    """Undo an earlier call, and do without a collate function that only groups the images."""
    if isinstance(source.dataset, Annotated | Unlabelled):
        source = _reading(source, source.dataset.dataset)
    if isinstance(source.collate_fn, InputsOnly):
        source = source.collated_by(source.collate_fn.collate)
    if source.collate_fn is not default_collate and keeps_images(source):
        source = source.collated_by(default_collate)
    return source


def _reading(source: Indexed, dataset: Any) -> Indexed:
    other = copy.copy(source)
    other.dataset = dataset
    is_annotated = isinstance(dataset, Annotated)
    other.annotation_kind = dataset.annotation_kind if is_annotated else None
    other.class_names = dataset.classes if is_annotated else None
    if source.files is not None:
        other.samples = [(file, NO_LABEL) for file in source.files]
        other.file_transform = _file_transform(source)
    return other


def _file_transform(source: Indexed) -> Any:
    """A `Preprocessing` that was matched on one image would crop images of another shape."""
    found = source.file_transform
    if isinstance(found, Preprocessing) and found is not source.transform:
        is_squashing = isinstance(found.resize, tuple)
        steps = {type(step).__name__ for step in getattr(source.transform, "transforms", ())}
        return found if is_squashing or "CenterCrop" in steps else source.transform
    return found


def _find(source: Indexed, kind: str, given: Any) -> Annotations | None:
    inner = innermost(source.dataset)
    are_tensors = source.files is None and not hasattr(inner, "sized")
    if given is not None and not isinstance(given, str | Path):
        return _in_memory(
            kind, _by_index(given, source), source.spread(MASKS_FOR_CODING), are_tensors
        )
    may_have_own = given is None and (inner is not source.dataset or source.files is None)
    if may_have_own and (own := _own(source, kind, are_tensors)):
        return own
    if source.files is None:
        return None
    images = {int(index): source.files[index] for index in source.indices}
    if given is not None:
        return read_given(Path(given), kind, images, len(source.files))
    listing = inner.annotations if isinstance(inner, ImageFiles) else None
    return read_standard(listing, kind, images, len(source.files))


def _by_index(given: Any, source: Indexed) -> Any:
    """Entries are for all of the data set, or for those of its samples that the source has."""
    count = len(given) if hasattr(given, "__len__") and not isinstance(given, Mapping) else None
    if count == len(source.dataset):
        return given
    if count != source.size:
        raise DataError(
            f"There are {source.size} samples, but the annotations are "
            f"{type(given).__name__ if count is None else count}. Give a list with one for each."
        )
    return dict(zip(source.indices.tolist(), given, strict=True))


def _in_memory(kind: str, given: Any, some: np.ndarray, are_tensors: bool) -> Annotations:
    if kind == "boxes":
        return BoxDicts(given)
    return MaskArrays(given, are_binary(given[int(index)] for index in some), are_tensors)


def _own(source: Indexed, kind: str, are_tensors: bool) -> Annotations | None:
    """Take the samples' labels, if they are annotations of this kind."""
    dataset, inner = source.dataset, innermost(source.dataset)

    def label(index: int) -> Any:
        if inner is not dataset:
            return dataset.label_alone(index)
        with source.seeded(index):
            sample = (inner.rows if isinstance(inner, ImageRows) else inner)[index]
        if isinstance(sample, Mapping):
            return split_batch(inner[index])[1]
        return sample[1] if isinstance(sample, tuple | list) and len(sample) > 1 else None

    labels = map(label, source.spread(MASKS_FOR_CODING).tolist())
    first = next(labels)
    if not _is_of_kind(first, kind):
        return None
    if inner is not dataset:  # they were given as y
        return _in_memory(kind, dataset.labels, source.spread(MASKS_FOR_CODING), are_tensors)
    if kind == "boxes":
        return BoxDicts()
    return MaskArrays(None, are_binary(chain([first], labels)), are_tensors)


def _is_of_kind(label: Any, kind: str) -> bool:
    if kind == "masks":
        return is_mask(label)
    if isinstance(label, list) and label:
        label = label[0]  # COCO's own entries
    if isinstance(label, Mapping) and not holds_boxes(label):
        raise DataError(
            f"The samples' annotations have the keys {list(label)!s:.100}, but pcx reads 'boxes' "
            "and 'labels'. For torchvision's data sets, use wrap_dataset_for_transforms_v2."
        )
    return holds_boxes(label)


def _rows(batch: Batch) -> list[Any]:
    """Give each sample's raw label."""
    labels, rows = batch.labels, range(len(batch.indices))
    if isinstance(labels, Mapping):
        keys = [key for key in ("boxes", "labels", "iscrowd") if key in labels] or list(labels)
        return [{key: labels[key][row] for key in keys} for row in rows]
    return [None if labels is None else labels[row] for row in rows]


def _for_batches(batch: Batch, kind: str, given: Any, are_tensors: bool) -> Annotations | None:
    if given is not None:
        return _in_memory(kind, given, np.arange(len(given))[:MASKS_FOR_CODING], are_tensors)
    rows = _rows(batch)
    if not _is_of_kind(rows[0], kind):
        return None
    return BoxDicts() if kind == "boxes" else MaskArrays(None, are_binary(rows), are_tensors)


def _labels(source: Source, batch: Batch, found: Annotations, frames: Frames) -> Tensor:
    shape = size_of(batch.inputs)[::-1]
    labels = [
        label_of(found, index, own, frames.find(source, index), shape)
        for index, own in zip(batch.indices.tolist(), _rows(batch), strict=True)
    ]
    if isinstance(found, BoxDicts):
        longest = max(map(len, labels))
        labels = [padded(label.numpy(), longest) for label in labels]
    return torch.stack(labels)


def _annotated_tensors(source: InMemory, kind: str, given: Any) -> Source:
    whole = source.load(np.arange(len(source.dataset)))
    if source.annotation_kind:
        whole = whole._replace(labels=None)
    if given is not None and (isinstance(given, Mapping) or len(given) != len(whole.indices)):
        raise DataError(f"There are {len(whole.indices)} samples. Give an annotation for each.")
    found = _for_batches(whole, kind, given, are_tensors=True)
    other = InMemory(whole.inputs, found and _labels(source, whole, found, Frames()))
    other.annotation_kind = kind if found else None
    return other.restricted(source.indices)


def _annotated_stream(source: Stream, kind: str, given: Any) -> Source:
    if given is not None:
        raise DataError("A stream brings its own annotations. Yield each beside its image.")
    first = source.first_batch()
    if first.labels is None and source.class_names is None:
        return source
    are_tensors = source.transform is None
    found = None if source.annotation_kind else _for_batches(first, kind, None, are_tensors)
    frames = Frames.of(source) if found else Frames()

    def batches() -> Iterator[Any]:
        for batch in source.batches(torch.device("cpu")):
            yield batch.inputs, found and _labels(source, batch, found, frames)

    other = Stream(batches(), source.sizes)
    other.transform, other.annotation_kind = source.transform, kind if found else None
    return other
