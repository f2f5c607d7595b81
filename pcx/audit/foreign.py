"""Small groups that resemble one another, and not the rest of their class."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.stats import gumbel_r, median_abs_deviation, ortho_group
from sklearn.preprocessing import normalize

from pcx.audit.features import depths_of, features
from pcx.data.rows import Rows
from pcx.prototypes.matching import by_class

SMALLEST_CLASS, MOST_SAMPLES = 20, 1600
_FEWEST, _LARGEST, _LARGEST_SHARE = 3, 25, 0.1
_SEEDS, _ROTATIONS = 8, 12
_STRANGE = 1.5  # robust standard deviations; a group within the class is one of its strategies
_SAMPLES_AT_ONCE, _REFERENCE = 400, 10_000
_RIDGE = 1.5


class Group(NamedTuple):
    members: np.ndarray  # positions among the class's rows, the clearest first
    p_value: float  # adjusted for the search within its class


class ForeignGroups:
    """Measures the last features in units of their spread within classes."""

    def __init__(self, rows: Rows) -> None:
        self._depth = depths_of(rows)[-1]
        some = rows[np.sort(np.random.default_rng(0).permutation(len(rows))[:_REFERENCE])]
        x = self._read(some)
        self._centre = x.mean(0)
        for _, members in by_class(some.label):
            x[members] -= x[members].mean(0)
        variances, axes = np.linalg.eigh(x.T @ x / len(x))
        self._whitening = axes / np.sqrt(variances.clip(0) + 3 * variances.mean() + 1e-12)

    def _read(self, rows: Rows) -> np.ndarray:
        return normalize(features(rows, self._depth))

    def of_class(self, rows: Rows) -> list[Group]:
        """The clearest group of a class; of a large one, that of each part."""
        order = np.random.default_rng(0).permutation(len(rows))[:MOST_SAMPLES]
        parts = np.array_split(order, -(-len(order) // _SAMPLES_AT_ONCE))
        found = []
        for part in map(np.sort, parts):
            x = self._read(rows[part])
            group = clearest_group(
                (x - x.mean(0)) @ self._whitening, (x.mean(0) - self._centre) @ self._whitening
            )
            found.append(Group(part[group.members], min(1, group.p_value * len(parts))))
        return self._joined([group for group in found if group.p_value < 1], rows)

    def _joined(self, groups: list[Group], rows: Rows) -> list[Group]:
        """Groups of several parts are one if they leave the class in the same direction."""
        if len(groups) < 2:
            return groups
        usual = self._read(rows[:: max(1, len(rows) // _SAMPLES_AT_ONCE)]).mean(0)
        centres = np.array([self._read(rows[group.members]).mean(0) for group in groups])
        directions = normalize((centres - usual) @ self._whitening)
        _, kinds = connected_components(directions @ directions.T > 0.5)
        return [
            Group(
                np.concatenate([groups[part].members for part in parts]),
                min(groups[part].p_value for part in parts),
            )
            for _, parts in by_class(kinds)
        ]


def clearest_group(deviations: np.ndarray, class_direction: np.ndarray) -> Group:
    """Find the group that stands out most, and test it against a Gaussian class.

    Mixing the samples by a random rotation leaves a Gaussian class as likely as it was, and
    dissolves any group. The merits of such mixtures are maxima, so they follow Gumbel's law.
    """
    count = len(deviations)
    gram = (deviations @ deviations.T).astype(float)
    inverse = np.linalg.inv(gram + (_RIDGE * gram.trace() / count + 1e-12) * np.eye(count))
    lack_of_class = -deviations @ class_direction
    members, merit, strangeness = _search(inverse, lack_of_class)
    if strangeness < _STRANGE:
        return Group(members, 1.0)
    null = [_search(turn @ inverse @ turn.T, turn @ lack_of_class)[1] for turn in _turns(count)]
    scale = np.std(null, ddof=1) * np.sqrt(6) / np.pi + 1e-9
    return Group(members, float(gumbel_r.sf(merit, np.mean(null) - np.euler_gamma * scale, scale)))


@lru_cache(4)
def _turns(count: int) -> np.ndarray:
    return ortho_group.rvs(count, _ROTATIONS, random_state=0)


def _search(inverse: np.ndarray, lack_of_class: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Grow a group from each of the strangest samples. Give the best, its merit and strangeness."""
    count = len(inverse)
    # Each sample's prediction from the others, by ridge regression on the membership.
    influence = np.eye(count) - inverse / inverse.diagonal()[:, None]
    influence -= influence.mean(1, keepdims=True)
    strangeness = (_standardised(lack_of_class) + _standardised(inverse.diagonal() ** -0.5)) / 2
    largest = min(max(2 * _FEWEST, int(_LARGEST_SHARE * count)), _LARGEST)
    seeds = np.argsort(-strangeness)[:_SEEDS]
    group, merit = seeds[:1], -np.inf
    for members, scores in _growing(seeds, influence.T.copy(), strangeness, largest):
        merits = _merits(members, scores, strangeness)
        if merits.max() > merit:
            seed = merits.argmax()
            group, merit = np.flatnonzero(members[seed]), float(merits[seed])
            group = group[np.argsort(-scores[seed, group])]
    return group, merit, float(strangeness[group].mean())


def _growing(
    seeds: np.ndarray, influence: np.ndarray, strangeness: np.ndarray, largest: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Add one sample after the other to each seed's group.

    Yield the members, and how like them each sample is, both as (seeds, samples).
    """
    members, scores = np.eye(len(influence), dtype=bool)[seeds], influence[seeds]
    for size in range(2, largest + 1):
        spread = scores.std(1, where=~members, keepdims=True) + 1e-12
        added = np.where(members, -np.inf, scores / spread + strangeness.clip(-3, 4) / 2).argmax(1)
        members[np.arange(len(seeds)), added] = True
        scores = scores + influence[added]
        if size >= _FEWEST:
            yield members, scores


def _merits(members: np.ndarray, scores: np.ndarray, strangeness: np.ndarray) -> np.ndarray:
    """Each group's gap to the nearest outsiders, which counts more if the members are strange."""
    size = int(members[0].sum())
    outside = np.sort(scores[~members].reshape(len(scores), -1))
    gaps = scores.mean(1, where=members) - outside[:, -max(5, size) :].mean(1)
    return gaps / (outside.std(1) + 1e-12) * (members @ strangeness / size).clip(0) ** 0.3


def _standardised(values: np.ndarray) -> np.ndarray:
    spread = median_abs_deviation(values, scale="normal")
    return (values - np.median(values)) / (spread or values.std() or 1)
