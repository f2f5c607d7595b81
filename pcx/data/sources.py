"""Tensors, data sets, loaders and folders behind one interface."""

import copy
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor
from torch.utils import data as torchdata

from pcx.data import images
from pcx.data.batches import Batch, Inputs, main_input, split_batch, take
from pcx.data.preprocessing import Preprocessing, as_preprocessing, normalisation_of
from pcx.errors import DataError

_EMPTY = "The data holds no samples. Check the path, the sampler and any filter."


class Source:
    """Samples in a fixed order, each with its data set index."""

    size: int | None = None  # unknown for a stream
    transform: Callable[..., Any] | None = None
    class_names: list[str] | None = None
    files: list[str] | None = None  # by data set index
    root: str | None = None
    is_random = False  # whether loading a sample twice can give two results

    def example(self, count: int = 1) -> Inputs:
        """Return the first sample, or about `count` from all over the data. None is used up."""
        raise NotImplementedError

    def batches(self, device: torch.device, start: int = 0) -> Iterator[Batch]:
        """Yield the samples from row `start` on, in batches of a size that suits `device`."""
        raise NotImplementedError

    def checksums(self, batch: Batch) -> np.ndarray:
        """Compute a number for each row that changes with the sample's content and label."""
        count = len(batch.indices)
        values = [batch.inputs] if isinstance(batch.inputs, Tensor) else batch.inputs.values()
        tensors = []
        if not self.is_random:  # random content would never match again
            tensors = [
                value.detach().cpu()
                for value in values
                if isinstance(value, Tensor) and value.shape[:1] == (count,)
            ]
        contents = (
            b"".join(xxhash.xxh3_64_digest(_bytes_of(tensor[row])) for tensor in tensors)
            for row in range(count)
        )
        return _checksums(contents, batch.indices, batch.labels)

    def first_checksums(self, count: int) -> np.ndarray:
        """Compute the checksums of the first `count` rows, which resuming needs."""
        raise NotImplementedError

    @cached_property
    def file_transform(self) -> Callable[[Image.Image], Any] | None:
        """What turns an image file into a sample, if the transform alone does it."""
        return None

    @cached_property
    def normalisation(self) -> tuple[list[float], list[float]] | None:
        """The mean and deviation by which images were normalised, where that is known."""
        return normalisation_of(self.transform)

    def relative_files(self) -> list[str] | None:
        """List each row's image file, relative to `root` if there is one."""
        return None

    @property
    def preprocessing(self) -> Preprocessing | None:
        """How image files become samples, if a file can hold that."""
        return self.file_transform if isinstance(self.file_transform, Preprocessing) else None

    def batch_size(self, device: torch.device) -> int:
        """Choose a batch size. On a CPU, the feature maps should stay in the cache."""
        x = main_input(self.example())
        values = x[0].numel()
        if not x.is_floating_point():
            values *= 512  # each token becomes an embedding
        budget = 1_300_000 if device.type == "cpu" else 10_000_000
        return int(np.clip(budget // values, 1, 256))


class Indexed(Source):
    """A data set whose samples can be read by index."""

    samples: list[tuple[str, int]] | None = None  # each one's file and label, where known

    def __init__(
        self,
        dataset: Any,
        indices: np.ndarray | None = None,
        loader: torchdata.DataLoader[Any] | None = None,
    ) -> None:
        self.dataset = dataset
        self.loader = loader
        self.indices = np.arange(len(dataset)) if indices is None else indices
        self.size = len(self.indices)
        if not self.size:
            raise DataError(_EMPTY)
        self._collate = loader.collate_fn if loader else torchdata.default_collate
        inner = dataset
        positions = np.arange(len(dataset))
        while type(inner).__name__ == "Subset":
            positions = np.asarray(inner.indices)[positions]
            inner = inner.dataset
        self.transform = getattr(inner, "transform", None)
        names = getattr(inner, "wnids", getattr(inner, "classes", None))
        if names is not None and getattr(inner, "target_transform", None) is None:
            self.class_names = [str(name) for name in names]
        # Only these two are known to give nothing but the transformed file and its label.
        plain = type(inner).__name__ in ("ImageFiles", "ImageFolder")
        if plain and getattr(inner, "target_transform", None) is None:
            self.samples = [inner.samples[i] for i in positions]
            self.files = [str(file) for file, _ in self.samples]
            self.root = inner.root and str(Path(inner.root).absolute())

    def restricted(self, indices: np.ndarray) -> "Indexed":
        other = copy.copy(self)
        other.indices = indices
        other.size = len(indices)
        vars(other).pop("_first", None)
        return other

    def sampled(self, count: int, rng: np.random.Generator) -> "Indexed":
        """Draw at most `count` of the samples, and keep their order."""
        return self.restricted(np.sort(rng.permutation(self.indices)[:count]))

    def load(self, indices: Sequence[int] | np.ndarray) -> Batch:
        """Load the samples with these data set indices as one batch."""
        samples = [self._sample(int(index)) for index in indices]
        try:
            return Batch(*split_batch(self._collate(samples)), np.asarray(indices))
        except (TypeError, RuntimeError) as error:
            raise DataError(
                f"Samples {indices[0]} to {indices[-1]} do not form a batch: {error}\n"
                "Give the data set a transform that returns tensors of one size."
            ) from error

    def _sample(self, index: int) -> Any:
        try:
            return self.dataset[index]
        except OSError as error:
            name = self.files[index] if self.files else f"sample {index}"
            raise DataError(f"Cannot read {name}: {error}. Replace it, then run again.") from error

    def example(self, count: int = 1) -> Inputs:
        if count == 1:
            return self._first
        count = min(count, getattr(self.loader, "batch_size", None) or count)  # sizes may vary
        step = max(1, len(self.indices) // count)
        return self.load(self.indices[::step][:count]).inputs

    @cached_property
    def _first(self) -> Inputs:
        return self.load(self.indices[:1]).inputs

    @cached_property
    def is_random(self) -> bool:  # type: ignore[override]
        first = main_input(self._first)
        states = _generator_states()
        again = main_input(self.load(self.indices[:1]).inputs)
        if _generator_states() != states:
            return True
        return not torch.equal(first.nan_to_num(), again.nan_to_num())

    @cached_property
    def file_transform(self) -> Callable[[Image.Image], Any] | None:
        """What turns an image file into a sample, if the transform alone does it."""
        if (
            not (self.files and self.transform)
            or self.is_random
            or not isinstance(self._first, Tensor)
        ):
            return None
        is_plain = isinstance(self.transform, Preprocessing)
        if is_plain and isinstance(self.dataset, images.ImageFiles):
            return self.transform
        file = self.files[self.indices[0]]
        try:
            again = images.transformed(file, self.transform)
        except (TypeError, RuntimeError, ValueError):  # it expects what a custom loader gives
            return None
        same = isinstance(again, Tensor) and again.shape == self._first[0].shape
        if not same or not torch.allclose(again.float(), self._first[0].float(), atol=1e-4):
            return None
        if is_plain:
            return self.transform
        return as_preprocessing(self.transform, images.read_image(file)) or self.transform

    @cached_property
    def normalisation(self) -> tuple[list[float], list[float]] | None:
        return normalisation_of(self.transform) or normalisation_of(self.file_transform)

    def batches(self, device: torch.device, start: int = 0) -> Iterator[Batch]:
        return self.batches_of(self.indices[start:], device)

    def batch_size(self, device: torch.device) -> int:
        size = super().batch_size(device)
        return min(size, getattr(self.loader, "batch_size", None) or size)

    def relative_files(self) -> list[str] | None:
        if not self.files:
            return None
        files = (Path(self.files[index]).absolute() for index in self.indices)
        return [(file.relative_to(self.root) if self.root else file).as_posix() for file in files]

    def without_workers(self) -> "Indexed":
        other = copy.copy(self)
        other.loader = None
        return other

    def groups(self, indices: np.ndarray, device: torch.device) -> list[np.ndarray]:
        """Split `indices` into those of each batch."""
        size = self.batch_size(device)
        return [indices[i : i + size] for i in range(0, len(indices), size)]

    def batches_of(self, indices: np.ndarray, device: torch.device) -> Iterator[Batch]:
        seeds = torch.Generator()  # spares the caller's generator
        return self.load_groups(self.groups(indices, device), device, seeds)

    def load_groups(
        self, groups: list[np.ndarray], device: torch.device, seeds: torch.Generator
    ) -> Iterator[Batch]:
        """Yield a batch for each group of indices. `seeds` seeds any worker processes."""
        workers = 0
        if self.loader is not None:
            workers = self.loader.num_workers
        elif self.files and device.type != "cpu" and len(groups) > 4:
            workers = min(8, os.cpu_count() or 1)  # on a CPU they would only compete for cores
        if not workers:
            yield from map(self.load, groups)
            return
        loader = torchdata.DataLoader(
            self.dataset,
            batch_sampler=[group.tolist() for group in groups],
            collate_fn=self._collate,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            generator=seeds,
            worker_init_fn=getattr(self.loader, "worker_init_fn", None),
            multiprocessing_context=getattr(self.loader, "multiprocessing_context", None),
        )
        with loader_faults(ConnectionError, EOFError, FileNotFoundError):
            for group, item in zip(groups, loader, strict=True):
                yield Batch(*split_batch(item), group)

    def checksums(self, batch: Batch) -> np.ndarray:
        return self.file_checksums(batch.indices) if self.files else super().checksums(batch)

    def file_checksums(self, indices: np.ndarray) -> np.ndarray:
        assert self.samples is not None
        labels = [self.samples[index][1] for index in indices]
        return self.checksums_as(indices, indices, labels)

    def first_checksums(self, count: int) -> np.ndarray:
        return self.checksums_of(self.indices[:count])

    def checksums_as(self, indices: np.ndarray, then: np.ndarray, labels: Any) -> np.ndarray:
        """Compute the checksums that image files had with the indices `then` and these labels."""
        assert self.files is not None
        return _checksums((Path(self.files[index]).read_bytes() for index in indices), then, labels)

    def checksums_of(self, indices: np.ndarray) -> np.ndarray:
        if self.files:  # no need to decode them
            return self.file_checksums(indices)
        batches = self.batches_of(indices, torch.device("cpu"))
        return np.concatenate([self.checksums(batch) for batch in batches])


class InMemory(Indexed):
    """Tensors, which are batched by slicing."""

    is_random = False

    def __init__(self, inputs: Inputs, labels: Any = None) -> None:
        self._inputs = inputs
        self._labels = None if labels is None else np.asarray(labels)
        count = len(main_input(inputs))
        if self._labels is not None and self._labels.shape[:1] != (count,):
            raise DataError(f"There are {count} inputs, but labels of shape {self._labels.shape}.")
        super().__init__(range(count))

    def load(self, indices: Sequence[int] | np.ndarray) -> Batch:
        rows = np.asarray(indices)
        labels = None if self._labels is None else self._labels[rows]
        in_order = len(rows) and (np.diff(rows) == 1).all()
        which = slice(rows[0], rows[-1] + 1) if in_order else torch.from_numpy(rows.astype(int))
        return Batch(take(self._inputs, which), labels, rows)


class Stream(Source):
    """Batches that can only be read in order. A row's index is its place in the stream."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._batches = self._numbered(items)
        self._first = next(self._batches, None)
        if self._first is None:
            raise DataError(_EMPTY)
        self._batches = chain([self._first], self._batches)

    @staticmethod
    def _numbered(items: Iterable[Any]) -> Iterator[Batch]:
        seen = 0
        for inputs, labels in map(split_batch, items):
            count = len(main_input(inputs))
            if count:
                yield Batch(inputs, labels, np.arange(seen, seen + count))
            seen += count

    def example(self, count: int = 1) -> Inputs:
        assert self._first is not None
        return self._first.inputs

    def batches(self, device: torch.device, start: int = 0) -> Iterator[Batch]:
        return self._batches  # first_checksums has consumed the rows before `start`

    def first_checksums(self, count: int) -> np.ndarray:
        found = []
        for batch in self._batches:
            keep = count - batch.indices[0]
            found.append(self.checksums(batch)[:keep])
            if keep < len(batch.indices):
                self._batches = chain([batch.rows(slice(keep, None))], self._batches)
                break
        return np.concatenate(found)


@contextmanager
def loader_faults(*cut_off: type[Exception]) -> Iterator[None]:
    """Turn the death of a loader's worker into a `DataError`.

    torch reports it from a signal handler, so at any place in the main process. Reading from such
    a worker may raise one of `cut_off` first.
    """
    try:
        yield
    except Exception as error:
        raised_in_worker = str(error).startswith("Caught ")
        lost = isinstance(error, cut_off) and not raised_in_worker
        if not (lost or str(error).startswith("DataLoader worker")):
            raise
        raise DataError(
            "A worker of the DataLoader has died, most often for lack of memory or of shared "
            "memory. Lower num_workers and run again; what was stored is kept."
        ) from error


def _bytes_of(x: Tensor) -> memoryview:
    return x.contiguous().view(-1).view(torch.uint8).numpy().data


def _checksums(contents: Iterable[Any], indices: np.ndarray, labels: Any) -> np.ndarray:
    labels = labels.tolist() if isinstance(labels, Tensor | np.ndarray) else labels
    if not isinstance(labels, list | tuple) or len(labels) != len(indices):
        labels = [None] * len(indices)
    checksums = []
    for content, index, label in zip(contents, indices, labels, strict=True):
        seed = xxhash.xxh32_intdigest(f"{index} {label}".encode())
        checksums.append(xxhash.xxh3_64_intdigest(content, seed))
    return np.array(checksums, np.uint64)


def _generator_states() -> tuple[Any, ...]:
    numpy_position = np.random.get_state(legacy=False)["state"]["pos"]  # noqa: NPY002
    return torch.get_rng_state().tolist(), numpy_position, random.getstate()
