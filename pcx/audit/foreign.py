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

SMALLEST_CLASS = 20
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
        order = np.random.default_rng(0).permutation(len(rows))
        parts = np.array_split(order, -(-len(rows) // _SAMPLES_AT_ONCE))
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
    grown = (
        group
        for seed in np.argsort(-strangeness)[:_SEEDS]
        for group in _growing(int(seed), influence, strangeness, largest)
    )
    members, scores = max(grown, key=lambda group: _merit(group[0], group[1], strangeness))
    merit = _merit(members, scores, strangeness)
    return members[np.argsort(-scores[members])], merit, float(strangeness[members].mean())


def _growing(
    seed: int, influence: np.ndarray, strangeness: np.ndarray, largest: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Add one sample after the other. Yield the members, and how like them each sample is."""
    members, scores = np.array([seed]), influence[:, seed]
    while len(members) < largest:
        appeal = scores / (np.delete(scores, members).std() or 1) + strangeness.clip(-3, 4) / 2
        appeal[members] = -np.inf
        members = np.append(members, appeal.argmax())
        scores = scores + influence[:, members[-1]]
        if len(members) >= _FEWEST:
            yield members, scores


def _merit(members: np.ndarray, scores: np.ndarray, strangeness: np.ndarray) -> float:
    """The gap to the nearest outsiders, which counts more if the members are strange."""
    outside = np.sort(np.delete(scores, members))
    gap = (scores[members].mean() - outside[-max(5, len(members)) :].mean()) / (outside.std() or 1)
    return gap * max(strangeness[members].mean(), 0) ** 0.3


def _standardised(values: np.ndarray) -> np.ndarray:
    spread = median_abs_deviation(values, scale="normal")
    return (values - np.median(values)) / (spread or values.std() or 1)
