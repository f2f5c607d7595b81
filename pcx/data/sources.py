"""Tensors, data sets, loaders and folders behind one interface."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torchdata

from pcx.data import images
from pcx.data.adapters import Wrapper, feature_names
from pcx.data.batches import Batch, Inputs, main_input, split_batch, take
from pcx.data.checksums import batch_checksums, content_checksums, digest
from pcx.data.collating import (
    CollateBySize,
    load_in_processes,
    load_in_threads,
    numbered_batches,
    read_in_threads,
    require_whole,
)
from pcx.data.labels import NO_LABEL, as_array, given_labels, headings_of
from pcx.data.preprocessing import (
    Preprocessing,
    as_preprocessing,
    normalisation_of,
    require_normalisation,
)
from pcx.data.randomness import Probe
from pcx.data.seeding import Seeded, borrowed_generators, seed_generators
from pcx.errors import DataError, MismatchError

_LARGE_FILE = 5_000  # bytes
_UNNORMALISED = [0.0], [1.0]
_EMPTY = "The data holds no samples. Check the path, the sampler and any filter."


def _label_rows(batch: Batch) -> np.ndarray | None:
    """The labels of a batch, if they have a row for each sample."""
    labels = None if batch.labels is None else as_array(batch.labels)
    return labels if labels is not None and labels.shape[:1] == batch.indices.shape else None


class Source:
    """Samples in a fixed order, each with its data set index."""

    size: int | None = None  # unknown for a stream
    transform: Callable[..., Any] | None = None
    class_names: list[str] | None = None
    files: list[str] | None = None  # by data set index
    root: str | None = None
    columns: list[str] | None = None  # of a DataFrame
    is_random = False  # whether loading a sample twice can give two results
    annotation_kind: str | None = None  # "boxes" or "masks", if the labels are such

    def example(self, count: int = 1) -> Inputs:
        """Return the first sample, or about `count` from all over the data. None is used up."""
        raise NotImplementedError

    def batches(self, device: torch.device, start: int = 0) -> Iterator[Batch]:
        """Yield the samples from row `start` on, in batches of a size that suits `device`."""
        raise NotImplementedError

    def checksums(self, batch: Batch) -> np.ndarray:
        """Compute a number for each row that changes with the sample's content and label."""
        if self.annotation_kind:
            batch = batch._replace(labels=[digest(label) for label in batch.labels])
        return batch_checksums(batch)

    def some_labels(self, count: int) -> np.ndarray | None:
        """Give the raw labels of up to `count` samples from all over the data. None is used up."""
        raise NotImplementedError

    def labels(self) -> Iterator[np.ndarray]:
        """Yield the labels as the data has them, some at a time. No sample is used up."""
        raise NotImplementedError

    def without_augmentation(self, fallback: Callable[..., Any] | None) -> "Source | None":
        """Give the same samples without their random steps, or None if that is impossible."""
        return self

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

    samples: list[tuple[str, Any]] | None = None  # each one's file and label, where known

    def __init__(
        self,
        dataset: Any,
        indices: np.ndarray | None = None,
        loader: torchdata.DataLoader[Any] | None = None,
    ) -> None:
        self.loader = loader
        self.indices = np.arange(len(dataset)) if indices is None else indices
        self.size = len(self.indices)
        if not self.size:
            raise DataError(_EMPTY)
        self._collate = CollateBySize(loader.collate_fn if loader else torchdata.default_collate)
        self._adopt(dataset)

    def _adopt(self, dataset: Any) -> None:
        self.dataset = inner = dataset
        positions = np.arange(len(dataset))
        while type(inner).__name__ == "Subset":
            positions = as_array(inner.indices)[positions]
            inner = inner.dataset
        self.transform = getattr(inner, "transform", None)
        self.annotation_kind = getattr(inner, "annotation_kind", None)
        names = getattr(inner, "wnids", getattr(inner, "classes", feature_names(inner)))
        if names is not None and getattr(inner, "target_transform", None) is None:
            self.class_names = [str(name) for name in names]
        # Only these two are known to give nothing but the transformed file and its label.
        plain = type(inner).__name__ in ("ImageFiles", "ImageFolder")
        if plain and getattr(inner, "target_transform", None) is None:
            self.samples = [inner.samples[i] for i in positions]
            self.files = [str(file) for file, _ in self.samples]
            self.root = inner.root and str(Path(inner.root).absolute())

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any]:
        return self._collate.collate

    def collated_by(self, collate: Callable[[list[Any]], Any]) -> "Indexed":
        """Give the same samples, put into batches by another function."""
        other = copy.copy(self)
        other._collate = CollateBySize(collate)
        if self.loader is not None:
            other.loader = copy.copy(self.loader)
            other.loader.collate_fn = collate
        vars(other).pop("_first", None)
        return other

    @contextmanager
    def seeded(self, index: int) -> Iterator[None]:
        """Give any random steps the draws that they have when `load` reads this sample."""
        with borrowed_generators():
            seed_generators(index)
            yield

    def restricted(self, indices: np.ndarray) -> "Indexed":
        other = copy.copy(self)
        other._draws = self._draws  # a part is loaded as the whole is
        other.indices = indices
        other.size = len(indices)
        vars(other).pop("_first", None)
        return other

    def sampled(self, count: int, rng: np.random.Generator) -> "Indexed":
        """Draw at most `count` of the samples, and keep their order."""
        return self.restricted(np.sort(rng.permutation(self.indices)[:count]))

    def load(self, indices: Sequence[int] | np.ndarray) -> Batch:
        """Load the samples with these data set indices as one batch."""
        return require_whole(self.load_by_size(indices)[0], np.asarray(indices))

    def load_by_size(self, indices: Sequence[int] | np.ndarray) -> list[Batch]:
        """Load samples in order, in as few batches as their sizes allow.

        Any random steps are seeded by the sample's index, so that it is the same each time.
        """
        if not self._draws:
            return self._read(self.dataset, np.asarray(indices))
        with borrowed_generators():
            return self._read(Seeded(self.dataset), np.asarray(indices))

    def _read(self, dataset: Any, indices: np.ndarray) -> list[Batch]:
        read = partial(self._sample, dataset)
        in_parallel = len(indices) > 1 and self._has_large_files
        samples = read_in_threads(read, indices) if in_parallel else map(read, indices.tolist())
        return numbered_batches(self._collate(list(samples)), indices)

    @cached_property
    def _has_large_files(self) -> bool:
        """Whether most of the time goes into decoding, during which Pillow lets threads run."""
        if not (self.files and self._is_known_fixed):
            return False
        files = (Path(self.files[index]) for index in self.spread(5))
        return any(file.is_file() and file.stat().st_size > _LARGE_FILE for file in files)

    def _sample(self, dataset: Any, index: int) -> Any:
        try:
            return dataset[index]
        except OSError as error:
            name = self.files[index] if self.files else f"sample {index}"
            raise DataError(f"Cannot read {name}: {error}. Replace it, then run again.") from error

    def first_sample(self) -> Any:
        """Give the first sample as the data set has it."""
        with borrowed_generators():
            return self._sample(self.dataset, int(self.indices[0]))

    def spread(self, count: int) -> np.ndarray:
        """Choose the indices of up to `count` samples at even distances."""
        last = len(self.indices) - 1
        return self.indices[np.linspace(0, last, min(count, last + 1)).round().astype(int)]

    def some_labels(self, count: int) -> np.ndarray | None:
        indices = self.spread(count)
        if self.samples is not None and not self.annotation_kind:
            labels = as_array([self.samples[index][1] for index in indices])
            is_unlabelled = labels.ndim == 1 and labels.dtype.kind == "i" and (labels == NO_LABEL)
            return None if np.all(is_unlabelled) else labels
        found = []
        for index in indices:
            if (label := self._label(int(index))) is None:
                return None
            found.append(label)
        return np.stack([label for label in found if label.shape == found[0].shape])

    def _label(self, index: int) -> np.ndarray | None:
        if isinstance(self.dataset, Wrapper):
            with self.seeded(index):
                label = self.dataset.label_alone(index)
            return None if label is None else as_array(label)
        labels = _label_rows(self.load([index]))
        return None if labels is None else labels[0, ...]

    def labels(self) -> Iterator[np.ndarray]:
        if self.annotation_kind:
            return
        if self.samples is not None:
            labels = [self.samples[index][1] for index in self.indices]
            yield given_labels(Batch({}, labels, self.indices))
            return
        for index in np.random.default_rng(0).permutation(self.indices):  # data may be sorted
            batch = self.load([index])
            if batch.labels is None:
                return
            yield given_labels(batch)

    def example(self, count: int = 1) -> Inputs:
        if count == 1:
            return self._first
        count = min(count, getattr(self.loader, "batch_size", None) or count)  # sizes may vary
        step = max(1, len(self.indices) // count)
        batches = self.load_by_size(self.indices[::step][:count])
        return max(batches, key=lambda batch: len(batch.indices)).inputs

    @cached_property
    def _first(self) -> Inputs:
        return self.load(self.indices[:1]).inputs

    @property
    def _probe(self) -> Probe:
        return Probe(self.dataset, self.indices, self._read)

    @property
    def _is_known_fixed(self) -> bool:
        is_fixed = isinstance(self.dataset, list | tuple | range) or (
            self.files is not None and isinstance(self.transform, Preprocessing)
        )
        return is_fixed and self._collate.collate is torchdata.default_collate

    @cached_property
    def _draws(self) -> bool:
        return not self._is_known_fixed and self._probe.draws()

    @cached_property
    def is_random(self) -> bool:  # type: ignore[override]
        return not self._is_known_fixed and self._probe.is_random()

    @property
    def is_repeatable(self) -> bool:
        """Whether `load` always gives the same. A generator of the data set's own prevents it."""
        return not self.is_random or not self._probe.varies(same_seed=True)

    def without_augmentation(self, fallback: Callable[..., Any] | None) -> "Indexed | None":
        """Give the same samples without their random steps, or None if that is impossible.

        Image files get `fallback`, if that gives them the same shape and normalisation.
        """
        if not self.is_random:
            return self
        if self.samples is not None and fallback and self._normalises_like(fallback):
            files = images.ImageFiles(self.samples, fallback, self.class_names, self.root)
            if self._probe.is_plain_form(files):
                return self._reading(files)
        try:
            dataset = self._probe.without_random_steps()
            return self._reading(dataset) if self._probe.is_plain_form(dataset) else None
        except TypeError, ValueError, RuntimeError, LookupError, AttributeError:
            return None  # the user's code relies on a step that is gone

    def _normalises_like(self, transform: Callable[..., Any]) -> bool:
        ours, theirs = (normalisation_of(t) or _UNNORMALISED for t in (self.transform, transform))
        try:
            require_normalisation(ours, theirs)
        except MismatchError:
            return False
        return True

    def _reading(self, dataset: Any) -> "Indexed":
        other = Indexed(dataset, self.indices, self.loader)
        other.is_random = False
        if isinstance(dataset, Wrapper):  # it hides the files
            other.samples, other.files, other.root = self.samples, self.files, self.root
        return other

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
        except TypeError, RuntimeError, ValueError:  # it expects what a custom loader gives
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
        """Yield these samples as `load` gives them."""
        groups = self.groups(indices, device)
        if self.loader is not None and self.loader.num_workers:
            dataset = Seeded(self.dataset) if self._draws else self.dataset
            seeds = torch.Generator()  # spares the caller's generator
            return load_in_processes(self.loader, dataset, groups, device, seeds)
        return self._load_here(self.load_by_size, groups, device)

    def load_groups(
        self, groups: list[np.ndarray], device: torch.device, seeds: torch.Generator
    ) -> Iterator[Batch]:
        """Yield each group of samples, augmented anew. `seeds` seeds any worker processes."""
        if self.loader is not None and self.loader.num_workers:
            batches = load_in_processes(self.loader, self.dataset, groups, device, seeds)
        else:
            batches = self._load_here(partial(self._read, self.dataset), groups, device)
        for group, batch in zip(groups, batches, strict=True):
            yield require_whole(batch, group)

    def _load_here(
        self,
        load: Callable[[np.ndarray], list[Batch]],
        groups: list[np.ndarray],
        device: torch.device,
    ) -> Iterator[Batch]:
        # On a CPU, loading ahead would compete with the model. Random draws need a fixed order.
        if self.files and device.type != "cpu" and len(groups) > 1 and not self._draws:
            return load_in_threads(load, groups)
        return chain.from_iterable(map(load, groups))

    def checksums(self, batch: Batch) -> np.ndarray:
        return self.file_checksums(batch.indices) if self.files else super().checksums(batch)

    def file_checksums(self, indices: np.ndarray) -> np.ndarray:
        assert self.samples is not None
        if self.annotation_kind:
            labels = [self.dataset.annotations.digest(index) for index in indices]
        else:
            labels = [self.samples[index][1] for index in indices]
        return self.checksums_as(indices, indices, labels)

    def first_checksums(self, count: int) -> np.ndarray:
        return self.checksums_of(self.indices[:count])

    def checksums_as(self, indices: np.ndarray, then: np.ndarray, labels: Any) -> np.ndarray:
        """Compute the checksums that image files had with the indices `then` and these labels."""
        assert self.files is not None
        contents = (Path(self.files[index]).read_bytes() for index in indices)
        return content_checksums(contents, then, labels)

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
        self._labels = None if labels is None else as_array(labels)
        count = len(main_input(inputs))
        if self._labels is not None and self._labels.shape[:1] != (count,):
            raise DataError(f"There are {count} inputs, but labels of shape {self._labels.shape}.")
        super().__init__(range(count))
        self.class_names = headings_of(labels)

    def some_labels(self, count: int) -> np.ndarray | None:
        return None if self._labels is None else self._labels[self.spread(count)]

    def labels(self) -> Iterator[np.ndarray]:
        if self._labels is not None and not self.annotation_kind:
            yield given_labels(Batch({}, self._labels[self.indices], self.indices))

    def _read(self, dataset: Any, indices: np.ndarray) -> list[Batch]:
        return [self.load(indices)]

    def load(self, indices: Sequence[int] | np.ndarray) -> Batch:
        rows = np.asarray(indices)
        given = None if self._labels is None else self._labels[rows]
        labels = torch.as_tensor(given) if self.annotation_kind else given
        is_range = len(rows) and (np.diff(rows) == 1).all()
        which = slice(rows[0], rows[-1] + 1) if is_range else torch.from_numpy(rows.astype(int))
        return Batch(take(self._inputs, which), labels, rows)


class Stream(Source):
    """Batches that can only be read in order. A row's index is its place in the stream."""

    def __init__(self, items: Iterable[Any], sizes: list[Any] | None = None) -> None:
        # The width and height of each sample so far. Whoever preprocesses images lists their own.
        self.sizes = [] if sizes is None else sizes
        self._batches = self._numbered(items)
        if sizes is None:
            self._batches = self._measured(self._batches, self.sizes)
        self._first = next(self._batches, None)
        if self._first is None:
            raise DataError(_EMPTY)
        self._batches = chain([self._first], self._batches)
        self._held = items if isinstance(items, list | tuple) else None

    def some_labels(self, count: int) -> np.ndarray | None:
        assert self._first is not None
        labels = _label_rows(self._first)
        return None if labels is None else labels[:count]

    def labels(self) -> Iterator[np.ndarray]:
        """Yield those of a list of batches, or else of the first batch only."""
        assert self._first is not None
        if self._first.labels is not None and not self.annotation_kind:
            yield from map(
                given_labels, self._numbered(self._held) if self._held else [self._first]
            )

    @staticmethod
    def _measured(batches: Iterator[Batch], sizes: list[Any]) -> Iterator[Batch]:
        for batch in batches:
            sizes += [tuple(main_input(batch.inputs).shape[:-3:-1])] * len(batch.indices)
            yield batch

    def first_batch(self) -> Batch:
        assert self._first is not None
        return self._first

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
