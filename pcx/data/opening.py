"""Telling which kind of data the user has passed."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from torch import Tensor, nn
from torch.utils import data as torchdata

from pcx.data import images
from pcx.data.adapters import (
    ImageRows,
    Preprocessed,
    Wrapper,
    holds_image,
    image_transform,
    split_frame,
    upright_size,
)
from pcx.data.annotated import pairs, with_annotations
from pcx.data.annotated.published import open_published
from pcx.data.batches import Inputs, main_input, map_tensors, split_batch
from pcx.data.collating import CollateBySize
from pcx.data.labels import as_array, headings_of
from pcx.data.layouts import Split, open_split
from pcx.data.lists import is_label_list, label_list
from pcx.data.preprocessing import preprocessing_of
from pcx.data.samplers import drawable_indices
from pcx.data.sources import Indexed, InMemory, Source, Stream
from pcx.data.texts import Texts, open_texts
from pcx.data.tokens import Tokenizer
from pcx.errors import DataError

Transform = Callable[..., Any]
_STREAMED_BATCH = 8


def open_source(
    data: Any,
    model: nn.Module | None = None,
    transform: Transform | None = None,
    sample_ndim: int | None = None,
) -> Source:
    """Wrap what the user passed as data.

    Image files and strings get `transform`, or else the model's own preprocessing. A tensor with
    `sample_ndim` axes is one sample, not a batch.
    """
    if isinstance(data, Source):
        return data
    transform = transform or (preprocessing_of(model) if model else None)
    if isinstance(transform, Tokenizer) and (texts := open_texts(data, transform)):
        return texts
    if isinstance(data, pd.Series):  # a table's row, or its column of files or of samples
        data = data.to_frame().T if pd.api.types.is_numeric_dtype(data) else data.tolist()
    if isinstance(data, pd.DataFrame):
        return _open_frame(data)
    if isinstance(data, list | tuple) and len(data) == 2 and isinstance(data[0], pd.DataFrame):
        return _open_frame(*data)
    if isinstance(data, str | Path | Image.Image | Split) or _all_of(
        data, str | Path | Image.Image
    ):
        return _open_images(data, image_transform(transform))
    if isinstance(data, Mapping) and holds_image(data):
        data = [data]
    if pairs.is_zipped(data):
        data = list(zip(*data, strict=True))
    if isinstance(data, torchdata.DataLoader):
        streams = isinstance(data.dataset, torchdata.IterableDataset) or data.batch_sampler is None
        streams |= type(data).__iter__ is not torchdata.DataLoader.__iter__  # it may change batches
        return _open_batches(data, transform) if streams else _open_loader(data, transform)
    if isinstance(data, torchdata.IterableDataset):
        return _open_iterable(data, transform, are_batches=False)
    if type(data) is torchdata.TensorDataset:
        data = data.tensors if len(data.tensors) > 1 else data.tensors[0]
    if _are_alike(data):  # such as x.split(100) or x.unbind()
        are_batches = sample_ndim is not None and data[0].ndim > sample_ndim
        if sample_ndim is None and data[0].ndim > 1:
            are_batches = len(data[0]) != len(data[-1])
        return Stream(data) if are_batches else Indexed(data)
    if _is_one_batch(data):
        inputs, labels = split_batch(data)
        if main_input(inputs).ndim == sample_ndim:
            inputs, labels = map_tensors(inputs, lambda x: x[None]), None
        return InMemory(inputs, labels)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not _holds_batches(data):
        return _with_tensors(Indexed(data), transform)
    if isinstance(data, Iterable):
        return _open_iterable(data, transform, are_batches=True)
    raise DataError(
        f"Cannot read data of type {type(data).__name__}. Pass a tensor, a Dataset, a DataLoader "
        "or a folder of images."
    )


def _open_frame(frame: pd.DataFrame, labels: Any = None) -> Source:
    features, labels_in_frame, columns = split_frame(frame)
    source = InMemory(features, labels_in_frame if labels is None else labels)
    source.columns = columns
    return source


def _open_loader(loader: torchdata.DataLoader[Any], transform: Transform | None) -> Source:
    source = Indexed(loader.dataset, drawable_indices(loader), loader)
    if pairs.needs_default_collate(source):
        source = source.collated_by(torchdata.default_collate)
    # A collate function of the user's may do the preprocessing.
    is_default = source.collate_fn is torchdata.default_collate
    return _with_tensors(source, transform) if is_default else source


def _with_tensors(source: Indexed, transform: Transform | None) -> Source:
    """Preprocess the samples if they hold PIL images, and read any boxes that they have."""
    first = source.first_sample()
    if holds_image(first):
        rows = ImageRows(source.dataset, image_transform(transform))
        source = Indexed(rows, source.indices, source.loader)
    return with_annotations(source, "boxes") if pairs.has_boxes(first) else source


def _open_iterable(data: Iterable[Any], transform: Transform | None, are_batches: bool) -> Source:
    """Items that hold PIL images are always single samples."""
    if isinstance(data, list | tuple):
        return _open_batches(data, transform)
    items = iter(data)
    first = list(islice(items, 1))
    items = chain(first, items)
    if not (first and holds_image(first[0])):
        return _open_batches(items, transform) if are_batches else Stream(_in_batches(items))
    rows = ImageRows(data, image_transform(transform))
    sizes: list[tuple[int, int]] = []

    def measured(row: Any) -> Any:
        sample = rows.sample_of(row)
        sizes.append(upright_size(row))
        return sample

    source = Stream(_in_batches(map(measured, items)), sizes)
    source.transform, source.class_names = rows.transform, rows.classes
    return source


def _open_batches(data: Iterable[Any], transform: Transform | None) -> Source:
    """Batches that merely list their images and annotations are taken apart."""
    items = iter(data)
    first = list(islice(items, 1))
    items = chain(first, items)
    if first and pairs.is_zipped(first[0]):
        samples = chain.from_iterable(zip(*batch, strict=True) for batch in items)
        return _open_iterable(samples, transform, are_batches=False)
    return Stream(data if isinstance(data, list | tuple) else items)


def _in_batches(samples: Iterator[Any]) -> Iterator[Any]:
    collate = CollateBySize(torchdata.default_collate)
    while some := list(map(pairs.ready_to_collate, islice(samples, _STREAMED_BATCH))):
        yield from (batch for _, batch in collate(some))


def with_labels(source: Source, labels: Any) -> Source:
    """The samples of `source` with other labels, as in scikit-learn's `fit(X, y)`."""
    if not isinstance(source, Indexed) or source.loader is not None:
        raise DataError("A loader or a stream brings its own labels. Leave y out.")
    headings, labels = headings_of(labels), as_array(labels)
    if labels.shape[:1] != (source.size,):
        raise DataError(f"There are {source.size} inputs, but y has the shape {labels.shape}.")
    if isinstance(source, Texts):
        texts = Texts(source.dataset, labels, source.tokenizer, source.indices)
        texts.class_names = headings
        return texts
    if isinstance(source, InMemory):
        in_memory = InMemory(source.load(source.indices).inputs, labels)
        in_memory.columns, in_memory.class_names = source.columns, headings
        return in_memory
    relabelled = copy.copy(source)
    relabelled.dataset, relabelled.class_names = _Relabelled(source.dataset, labels), headings
    relabelled.annotation_kind = None
    if source.files is not None:
        relabelled.samples = list(zip(source.files, labels.tolist(), strict=True))
    return relabelled


class _Relabelled(Wrapper):
    def __init__(self, dataset: Any, labels: np.ndarray) -> None:
        self.dataset, self.labels = dataset, labels

    def __getitem__(self, index: int) -> tuple[Inputs, Any]:
        return split_batch(self.dataset[index])[0], self.labels[index]

    def label_alone(self, index: int) -> Any:
        return self.labels[index]


def single_input(data: Any, model: nn.Module | None = None) -> Inputs:
    """The batch of the one sample that `data` holds."""
    source = open_source(data, model)
    if source.size != 1:
        raise DataError(
            f"This explains one input, but got {source.size or 'a stream of them'}. Pass one, with "
            "its batch axis: x[:1], or x[None] for a single image."
        )
    return source.example()


def _open_images(data: Any, transform: Transform) -> Source:
    path = data
    if isinstance(data, Split):
        path = data.root
    elif isinstance(data, list) and len(data) == 1:
        path = data[0]
    if isinstance(path, str | Path) and is_label_list(Path(path)):
        return Indexed(label_list(Path(path), transform))
    if isinstance(path, str | Path):
        name = data.name if isinstance(data, Split) else "train"
        if published := open_published(Path(path), name, transform):
            return Indexed(published)
    if isinstance(data, Split):  # plain class folders are whichever split is asked for
        split = open_split(data.root, data.name, transform)
        return Indexed(split or images.image_folder(data.root, transform))
    if isinstance(data, str | Path) and Path(data).is_dir():
        return Indexed(images.image_folder(data, transform))
    items = data if isinstance(data, list | tuple) else [data]
    if _all_of(items, Image.Image):
        return Indexed(Preprocessed(items, transform))
    return Indexed(images.image_files(items, transform))


def _all_of(data: Any, kind: Any) -> bool:
    return isinstance(data, list | tuple) and bool(data) and all(isinstance(x, kind) for x in data)


def _are_alike(data: Any) -> bool:
    if not _all_of(data, Tensor | np.ndarray):
        return False
    return len({(x.ndim, x.shape[1:], x.dtype) for x in data}) == 1


def _is_one_batch(data: Any) -> bool:
    arrays = Tensor | np.ndarray | Mapping
    if isinstance(data, list | tuple) and data and isinstance(data[0], arrays):
        if isinstance(data[0], Mapping):  # (inputs, labels), or else a list of samples
            return len(data) == 2 and not isinstance(data[1], Mapping)
        return isinstance(data, tuple) or (len(data) == 2 and data[0].ndim != _ndim(data[1]))
    return isinstance(data, arrays)


def _holds_batches(data: Any) -> bool:
    """Whether a list holds batches, told from samples by their labels."""
    if not (isinstance(data, list | tuple) and data) or holds_image(data[0]):
        return False
    if pairs.is_zipped(data[0]):
        return True
    inputs, labels = split_batch(data[0])
    return _ndim(labels) > 0 and len(labels) == len(main_input(inputs))


def _ndim(value: Any) -> int:
    return -1 if isinstance(value, Mapping) else np.ndim(value)
