"""Samples into batches, here, on threads or in the workers of the user's loader."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from pcx.data.batches import Batch, in_native_order, split_batch
from pcx.errors import DataError
from pcx.support.pool import in_order

_MOST_THREADS = 8
Collated = list[tuple[int, Any]]  # the length of each batch, and what `collate` made of it


@dataclass(frozen=True)
class CollateBySize:
    """Makes one batch, or else one for each run of samples that have the same size."""

    collate: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> Collated:
        if self.collate is default_collate:
            samples = list(map(_with_array_label, samples))
        try:
            return [(len(samples), self.collate(samples))]
        except TypeError, RuntimeError, ValueError:
            runs = [list(run) for _, run in groupby(in_native_order(samples), _shapes)]
        try:
            return [(len(run), self.collate(run)) for run in runs]
        except (TypeError, RuntimeError) as error:
            raise DataError(
                f"The samples do not form a batch: {error}\n"
                "Give the data set a transform that returns tensors."
            ) from error


def _with_array_label(sample: Any) -> Any:
    """Torch would collate a label that is a list of numbers column by column."""
    if (
        type(sample) not in (tuple, list)
        or len(sample) != 2
        or type(sample[1]) not in (tuple, list)
    ):
        return sample
    are_numbers = all(isinstance(value, int | float | np.number) for value in sample[1])
    return (sample[0], np.array(sample[1])) if are_numbers else sample


def _shapes(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        return {key: _shapes(value) for key, value in sample.items()}
    if isinstance(sample, list | tuple):
        return [_shapes(value) for value in sample]
    return getattr(sample, "shape", None)


def numbered_batches(collated: Collated, indices: np.ndarray) -> list[Batch]:
    """Give each batch the indices of its samples."""
    lengths, items = zip(*collated, strict=True)
    parts = np.split(indices, np.cumsum(lengths)[:-1])
    return [Batch(*split_batch(item), part) for item, part in zip(items, parts, strict=True)]


def require_whole(batch: Batch, indices: np.ndarray) -> Batch:
    """Give the first batch of these samples, and refuse it unless it holds them all."""
    count = len(batch.indices)
    if count < len(indices):
        raise DataError(
            f"This needs inputs of one size, but samples {indices[count - 1]} and {indices[count]} "
            "differ. Give the data set a transform that resizes them."
        )
    return batch


def read_in_threads(read: Callable[[int], Any], indices: np.ndarray) -> list[Any]:
    """Read one batch's samples on all cores, which would otherwise wait for it."""
    with ThreadPoolExecutor(min(_MOST_THREADS, torch.get_num_threads())) as threads:
        return list(threads.map(read, indices.tolist()))


def load_in_threads(
    load: Callable[[np.ndarray], list[Batch]], groups: list[np.ndarray]
) -> Iterator[Batch]:
    """Yield the batches of each group in order, while the next few are being loaded."""
    count = min(_MOST_THREADS, torch.get_num_threads())
    with ThreadPoolExecutor(count) as threads:
        started = (threads.submit(load, group).result for group in groups)
        yield from chain.from_iterable(in_order(started, ahead=count + 1))


def load_in_processes(
    given: DataLoader[Any],
    dataset: Any,
    groups: list[np.ndarray],
    device: torch.device,
    seeds: torch.Generator,
) -> Iterator[Batch]:
    """Yield the batches of each group in order, from workers like those of the `given` loader."""
    loader = DataLoader(
        dataset,
        batch_sampler=[group.tolist() for group in groups],
        collate_fn=CollateBySize(given.collate_fn),
        num_workers=given.num_workers,
        pin_memory=device.type == "cuda",
        generator=seeds,
        worker_init_fn=given.worker_init_fn,
        multiprocessing_context=given.multiprocessing_context,
    )
    with loader_faults(ConnectionError, EOFError, FileNotFoundError):
        for group, collated in zip(groups, loader, strict=True):
            yield from numbered_batches(collated, group)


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
