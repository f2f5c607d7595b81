"""Small groups that stand apart within a class.

k-means prefers groups of equal size and misses them. Here the branches of a cluster tree are
candidates, and each is sharpened into a split along one direction.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import linkage

LARGEST_SHARE = 0.4
_STEPS, _TREE_SAMPLES = 8, 3_000


class Separation(NamedTuple):
    """A group against the rest, measured in standard deviations of the rest."""

    members: np.ndarray  # a mask over the class's samples
    distance: float  # of the group's median
    gap: float  # between the group's nearest 30 % and as many of the rest's farthest


def branches(points: np.ndarray, count: int) -> list[np.ndarray]:
    """Masks of the `count` branches of Ward's tree that stay apart the longest."""
    sample = np.unique(np.linspace(0, len(points) - 1, _TREE_SAMPLES).astype(int))
    tree, leaves = linkage(points[sample], "ward"), len(sample)
    joins = np.zeros(2 * leaves - 1)
    joins[tree[:, :2].astype(int)] = tree[:, [2]]
    sizes = tree[:, 3]
    lifetimes = np.where(
        sizes > LARGEST_SHARE * leaves, -1, (joins[leaves:] - tree[:, 2]) / sizes**0.25
    )
    masks = []
    for node in np.argsort(-lifetimes)[:count] + leaves:
        mask, waiting = np.zeros(len(points), bool), [node]
        while waiting:
            if (item := waiting.pop()) < leaves:
                mask[sample[item]] = True
            else:
                waiting += tree[item - leaves, :2].astype(int).tolist()
        masks.append(mask)
    return masks


def whitened(scores: np.ndarray, ridge: float) -> np.ndarray:
    """Principal scores of equal variance. A smaller `ridge` gives weak directions more say."""
    variances = scores.var(0)
    return scores / np.sqrt(variances + ridge * variances.mean() + 1e-12)


def splits(
    points: np.ndarray, starts: Iterable[np.ndarray], pull: np.ndarray | float = 0.0
) -> Iterator[Separation]:
    """Every split on the way from each start to a stable group. `points` must be centred.

    `pull` moves each sample towards the group by so many deviations.
    """
    squares, seen = np.square(points).sum(1), set()
    for mask in starts:
        for _ in range(_STEPS):
            size = int(mask.sum())
            if not 2 <= size <= LARGEST_SHARE * len(mask) or mask.tobytes() in seen:
                break
            seen.add(mask.tobytes())
            places = _standardised(_standardised(_places(points, squares, mask), mask) + pull, mask)
            inside, outside, edge = np.sort(places[mask]), np.sort(places[~mask]), round(0.3 * size)
            distance = float(np.median(inside))
            yield Separation(mask, distance, float(inside[:edge].mean() - outside[-edge:].mean()))
            mask = places > 0.52 * distance


def _places(points: np.ndarray, squares: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Each sample's place along the direction to the group, as found without that sample."""
    inside, along = mask.sum(), points @ points[mask].sum(0)
    towards_group = (along - mask * squares) / (inside - mask)
    # The points sum to zero, so the sum of the rest is minus that of the group.
    return towards_group + (along + ~mask * squares) / (len(mask) - inside - ~mask)


def _standardised(places: np.ndarray, mask: np.ndarray) -> np.ndarray:
    rest = places[~mask]
    return (places - rest.mean()) / (max(rest.std(), 0.01 * places.std()) + 1e-30)
