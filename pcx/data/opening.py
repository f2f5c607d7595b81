"""Telling which kind of data the user has passed."""

import copy
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils import data as torchdata

from pcx.data import images
from pcx.data.batches import Inputs, main_input, map_tensors, split_batch
from pcx.data.layouts import Split, open_split
from pcx.data.lists import is_label_list, label_list
from pcx.data.preprocessing import preprocessing_of
from pcx.data.sources import Indexed, InMemory, Source, Stream
from pcx.errors import DataError


def open_source(
    data: Any,
    model: nn.Module | None = None,
    transform: Callable[[Image.Image], Any] | None = None,
    sample_ndim: int | None = None,
) -> Source:
    """Wrap what the user passed as data.

    Image files get `transform`, or else the model's own preprocessing. A tensor with
    `sample_ndim` axes is one sample, not a batch.
    """
    if isinstance(data, Source):
        return data
    if isinstance(data, str | Path | Image.Image | Split) or _all_of(
        data, str | Path | Image.Image
    ):
        return _open_images(data, transform or (preprocessing_of(model) if model else None))
    if isinstance(data, torchdata.DataLoader):
        streams = isinstance(data.dataset, torchdata.IterableDataset) or data.batch_sampler is None
        streams |= type(data).__iter__ is not torchdata.DataLoader.__iter__  # it may change batches
        return Stream(data) if streams else Indexed(data.dataset, _sampled(data), data)
    if isinstance(data, torchdata.IterableDataset):
        return Stream(torchdata.DataLoader(data, batch_size=8, generator=torch.Generator()))
    if type(data) is torchdata.TensorDataset:
        data = data.tensors if len(data.tensors) > 1 else data.tensors[0]
    if _are_alike(data):  # such as x.split(100) or x.unbind()
        are_batches = sample_ndim is not None and data[0].ndim > sample_ndim
        return Stream(data) if are_batches or len(data[0]) != len(data[-1]) else Indexed(data)
    if _is_one_batch(data):
        inputs, labels = split_batch(data)
        labels = labels.cpu() if isinstance(labels, Tensor) else labels
        if main_input(inputs).ndim == sample_ndim:
            inputs, labels = map_tensors(inputs, lambda x: x[None]), None
        return InMemory(inputs, labels)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not _holds_batches(data):
        return Indexed(data)
    if isinstance(data, Iterable):
        return Stream(data)
    raise DataError(
        f"Cannot read data of type {type(data).__name__}. Pass a tensor, a Dataset, a DataLoader "
        "or a folder of images."
    )


def with_labels(source: Source, labels: Any) -> Source:
    """The samples of `source` with other labels, as in scikit-learn's `fit(X, y)`."""
    if not isinstance(source, Indexed) or source.loader is not None:
        raise DataError("A loader or a stream brings its own labels. Leave y out.")
    labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if labels.shape[:1] != (source.size,):
        raise DataError(f"There are {source.size} inputs, but y has the shape {labels.shape}.")
    if isinstance(source, InMemory):
        return InMemory(source.load(source.indices).inputs, labels)
    relabelled = copy.copy(source)
    relabelled.dataset, relabelled.class_names = _Relabelled(source.dataset, labels), None
    if source.files is not None:
        relabelled.samples = list(zip(source.files, labels.tolist(), strict=True))
    return relabelled


class _Relabelled(torchdata.Dataset[tuple[Inputs, Any]]):
    def __init__(self, dataset: Any, labels: np.ndarray) -> None:
        self.dataset, self.labels = dataset, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Inputs, Any]:
        return split_batch(self.dataset[index])[0], self.labels[index]


def single_input(data: Any, model: nn.Module | None = None) -> Inputs:
    """The batch of the one sample that `data` holds."""
    source = open_source(data, model)
    if source.size != 1:
        raise DataError(
            f"This explains one input, but got {source.size or 'a stream of them'}. Pass one, with "
            "its batch axis: x[:1], or x[None] for a single image."
        )
    return source.example()


def _open_images(data: Any, transform: Callable[[Image.Image], Any] | None) -> Source:
    if transform is None:
        raise DataError(
            "pcx does not know how to preprocess image files for this model or run. Pass a "
            "Dataset with its transform, or give PCX or PCX.load preprocessing=transform."
        )
    path = data
    if isinstance(data, Split):
        path = data.root
    elif isinstance(data, list) and len(data) == 1:
        path = data[0]
    if isinstance(path, str | Path) and is_label_list(Path(path)):
        return Indexed(label_list(Path(path), transform))
    if isinstance(data, Split):  # plain class folders are whichever split is asked for
        return Indexed(open_split(*data, transform) or images.image_folder(data.root, transform))
    if isinstance(data, str | Path) and Path(data).is_dir():
        return Indexed(images.image_folder(data, transform))
    items = data if isinstance(data, list | tuple) else [data]
    if _all_of(items, Image.Image):
        return Indexed([images.transformed(image, transform) for image in items])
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
    if not (isinstance(data, list | tuple) and data):
        return False
    inputs, labels = split_batch(data[0])
    return _ndim(labels) > 0 and len(labels) == len(main_input(inputs))


def _ndim(value: Any) -> int:
    return -1 if isinstance(value, Mapping) else np.ndim(value)


def _sampled(loader: torchdata.DataLoader[Any]) -> np.ndarray:
    """Every index that a loader can draw, once each: shuffling and `drop_last` lose nothing."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, torchdata.SequentialSampler | torchdata.RandomSampler):
        return np.arange(len(sampler.data_source))
    if isinstance(sampler, torchdata.WeightedRandomSampler):
        return np.flatnonzero(sampler.weights.numpy())
    if isinstance(sampler, torchdata.SubsetRandomSampler):
        return np.unique(np.asarray(sampler.indices, dtype=np.int64))
    drawn = chain.from_iterable(loader.batch_sampler or ()) if sampler is None else sampler
    return np.unique(np.fromiter(drawn, np.int64))
