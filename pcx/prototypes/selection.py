"""How many prototypes a class has."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.cluster import KMeans
from sklearn.utils.extmath import randomized_svd

from pcx.data.classes import ClassMap
from pcx.errors import PCXError
from pcx.prototypes.mixture import PrototypeMixture

MAX_PROTOTYPES = 8
_SAMPLES_EACH = 8  # the fewest samples, on average, behind a prototype that is chosen unasked
_FOLDS, _PATIENCE = 3, 3


def prototype_count(asked: Any) -> int | None:
    """One class's number of prototypes. None lets pcx choose."""
    if isinstance(asked, str) and asked == "auto":
        return None
    if not isinstance(asked, Integral) or int(asked) < 1:
        raise PCXError(
            "n_prototypes must be a positive whole number, 'auto', or a mapping from classes to "
            f"those, not {asked!r}."
        )
    return int(asked)


def by_label(asked: Any, classes: ClassMap) -> Any:
    """`n_prototypes`, with labels in place of any class names."""
    if isinstance(asked, Mapping):
        return {classes.label(key): count for key, count in asked.items()}
    return asked


def principal_scores(vectors: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The samples' coordinates along their `count` main directions.

    Call it on one thread: the thread pools of NumPy and SciPy would fight for the cores.
    """
    centred = vectors - vectors.mean(0, dtype=np.float64)
    left, strengths, _ = randomized_svd(centred, count, n_iter=4, random_state=seed)
    return left * strengths


def count_distinct(vectors: np.ndarray) -> int:
    return len({hash(row.tobytes()) for row in vectors})


@config_context(assume_finite=True, skip_parameter_validation=True)  # it makes many tiny fits
def choose_groups(vectors: np.ndarray, seed: int) -> np.ndarray:
    """Each sample's group, for the smallest mixture that held-out samples find as good as any.

    The mixtures are compared in the main directions only. In the full space, splitting the
    samples costs more likelihood than any structure gains, and one prototype would always win.
    """
    most = min(MAX_PROTOTYPES, count_distinct(vectors) // _SAMPLES_EACH)
    if most < 2:
        return np.zeros(len(vectors), int)
    points = principal_scores(vectors, int(np.clip(len(vectors) // 10, 2, 20)), seed)
    fold = np.random.default_rng(seed).permutation(len(points)) % _FOLDS
    held_out: list[np.ndarray] = []
    chosen = 1
    while len(held_out) < min(most, chosen + _PATIENCE):
        scores = np.empty(len(points))
        for number in range(_FOLDS):
            mixture = _fit(points[fold != number], len(held_out) + 1, seed)
            scores[fold == number] = mixture.score_samples(points[fold == number])
        held_out.append(scores)
        gain = scores - held_out[chosen - 1]
        if gain.mean() > 1.5 * gain.std() / np.sqrt(len(gain)) + 0.01:
            chosen = len(held_out)
    return _fit(points, chosen, seed).predict(points)


def _fit(points: np.ndarray, count: int, seed: int) -> PrototypeMixture:
    """The better of two starts. That on whitened points finds groups along a weak direction."""
    fits = []
    for space in (points, points / points.std(0).clip(1e-12))[:count]:
        start = KMeans(count, n_init=2, random_state=seed).fit(space).labels_ if count > 1 else None
        fits.append(PrototypeMixture(count, "tied", tol=1e-2, max_iter=20).fit(points, start=start))
    return max(fits, key=lambda fit: fit.lower_bound_)
