"""The samples that a loader can draw."""

import warnings
from collections.abc import Sized
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils import data as torchdata

from pcx.data.seeding import borrowed_generators, seed_generators

_ENOUGH_DRAWS = 10  # once the rarest index has come so often, another is unlikely to exist
_MOST_DRAWS = 50_000_000
_MOST_EPOCHS = 5_000


def drawable_indices(loader: torchdata.DataLoader[Any]) -> np.ndarray:
    """List every index that a loader can draw, once: shuffling and `drop_last` lose nothing."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, torchdata.SequentialSampler | torchdata.RandomSampler):
        return np.arange(len(sampler.data_source))
    if isinstance(sampler, torchdata.WeightedRandomSampler):
        return np.flatnonzero(sampler.weights.cpu().numpy())
    if isinstance(sampler, torchdata.SubsetRandomSampler):
        return np.unique(np.fromiter(sampler.indices, np.int64))
    assert isinstance(loader.dataset, Sized)
    with borrowed_generators():
        seed_generators(0)
        return _drawn_in_many_epochs(loader, len(loader.dataset))


def _drawn_in_many_epochs(loader: torchdata.DataLoader[Any], size: int) -> np.ndarray:
    """A sampler may keep to a part of the data, such as a training split, so it has to be asked."""
    first = _draws_of_an_epoch(loader, size)
    draws = first + _draws_of_an_epoch(loader, size)
    if (draws == 2 * first).all():
        is_complete = first.max(initial=0) <= 1 or draws.all()
    else:
        for _ in range(min(_MOST_EPOCHS, _MOST_DRAWS // draws.sum())):
            if _has_shown_all(draws):
                break
            draws += _draws_of_an_epoch(loader, size)
        is_complete = _has_shown_all(draws)
    indices = np.flatnonzero(draws)
    if not is_complete:
        warnings.warn(
            f"The loader's sampler draws with replacement, and gave only {len(indices):,} of "
            f"{size:,} samples. To use the others too, pass the Dataset or a Subset of it.",
            stacklevel=6,
        )
    return indices


def _has_shown_all(draws: np.ndarray) -> bool:
    return bool(draws.all() or draws[draws > 0].min() >= _ENOUGH_DRAWS)


def _draws_of_an_epoch(loader: torchdata.DataLoader[Any], size: int) -> np.ndarray:
    """Count how often each index is drawn."""
    batches = loader.batch_sampler or ()
    sampler = getattr(batches, "sampler", None)
    drawn = chain.from_iterable(batches) if sampler is None else sampler
    has_end = isinstance(batches if sampler is None else sampler, Sized)
    indices = np.fromiter(islice(drawn, None if has_end else _ENOUGH_DRAWS * size), np.int64)
    return np.bincount(indices, minlength=size)
