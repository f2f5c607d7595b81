"""From the embedded patches of a class's sample to what is known of each factor."""

from typing import NamedTuple

import numpy as np

from pcx.concepts.names.choice import ClassWord, off_the_object
from pcx.concepts.names.vocabulary import Vocabulary
from pcx.model.grid import resized
from pcx.run.factors import ClassFactors

_SHARPNESS = 6  # a patch counts for a factor's embedding by this power of its presence


class ClassView(NamedTuple):
    """What an encoder sees in one class."""

    embeddings: np.ndarray  # (3, factors, width): of the whole sample, and of each half
    mean_patch: np.ndarray
    context_shares: dict[str, np.ndarray]  # of each factor, by the kind that the class may be


def view_of(
    factors: ClassFactors, patches: np.ndarray, vocabulary: Vocabulary, own: ClassWord
) -> ClassView:
    """`patches` has the shape (sample, rows, columns, width)."""
    grid, flat = patches.shape[1:3], patches.reshape(len(patches), -1, patches.shape[-1])
    weights = _on_grid(factors.presence.astype(np.float32) ** _SHARPNESS, grid)
    # Alternate by strength, so that each half has some of a factor's clearest samples.
    is_odd = (np.argsort(np.argsort(-weights.sum(2), axis=0), axis=0) % 2)[..., None]
    embeddings = [_mean(weights * part, flat) for part in (1, is_odd, 1 - is_odd)]
    is_off = off_the_object(flat, vocabulary, own).transpose(1, 2, 0)
    shares = _mean(_on_grid(np.abs(factors.relevance), grid), is_off).T
    by_kind = dict(zip(vocabulary.kinds_of_things, shares, strict=True))
    return ClassView(np.array(embeddings), flat.mean((0, 1)), by_kind)


def _on_grid(maps: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """Give (sample, factors, patches). Without maps, all of a sample's patches count alike."""
    maps = maps.mean(2) if maps.ndim == 5 else maps  # a volume, as it is drawn
    single = maps.reshape(-1, *(maps.shape[2:] or (1, 1)))
    return resized(single, grid).reshape(*maps.shape[:2], -1)


def _mean(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each factor's weighted mean of `values` of shape (sample, patches, width)."""
    weights = weights.astype(np.float32) + 1e-12
    return np.tensordot(weights, values, ((0, 2), (0, 1))) / weights.sum((0, 2))[:, None]
