"""Small groups that stand apart within a class.

k-means prefers groups of equal size and misses them. Here the branches of a cluster tree are
candidates, and each is sharpened into a split along one direction.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import linkage

LARGEST_SHARE = 0.4
_STEPS = 8  # in which a start is sharpened
_TREE_SAMPLES = 3_000  # the most that the cluster tree is built on


class Separation(NamedTuple):
    """A group against the rest, measured in standard deviations of the rest."""

    members: np.ndarray  # a mask over the class's samples
    distance: float  # of the group's median
    gap: float  # between the group's nearest 30 % and as many of the rest's farthest


def branches(points: np.ndarray, count: int) -> list[np.ndarray]:
    """Return masks of the `count` branches of Ward's tree that stay apart the longest."""
    sample = np.unique(np.linspace(0, len(points) - 1, _TREE_SAMPLES).astype(int))
    leaves = len(sample)
    tree = linkage(points[sample], "ward")
    children = tree[:, :2].astype(int)
    heights = tree[:, 2]
    sizes = tree[:, 3]
    parent_heights = np.zeros(2 * leaves - 1)
    parent_heights[children] = heights[:, None]
    lifetimes = (parent_heights[leaves:] - heights) / sizes**0.25
    lifetimes[sizes > LARGEST_SHARE * leaves] = -1
    masks = []
    for branch in np.argsort(-lifetimes)[:count] + leaves:
        mask = np.zeros(len(points), bool)
        waiting = [branch]
        while waiting:
            node = waiting.pop()
            if node < leaves:
                mask[sample[node]] = True
            else:
                waiting += children[node - leaves].tolist()
        masks.append(mask)
    return masks


def whitened(scores: np.ndarray, ridge: float) -> np.ndarray:
    """Scale principal scores to equal variance. A smaller `ridge` strengthens weak directions."""
    variances = scores.var(0)
    return scores / np.sqrt(variances + ridge * variances.mean() + 1e-12)


def splits(
    points: np.ndarray, starts: Iterable[np.ndarray], pull: np.ndarray | float = 0.0
) -> Iterator[Separation]:
    """Yield every split on the way from each start to a stable group. `points` must be centred.

    `pull` moves each sample towards the group by so many deviations.
    """
    squares = np.square(points).sum(1)
    seen = set()
    for mask in starts:
        for _ in range(_STEPS):
            size = int(mask.sum())
            if not 2 <= size <= LARGEST_SHARE * len(mask) or mask.tobytes() in seen:
                break
            seen.add(mask.tobytes())
            projections = _standardised(_project(points, squares, mask), mask)
            projections = _standardised(projections + pull, mask)
            inside, outside = np.sort(projections[mask]), np.sort(projections[~mask])
            edge = round(0.3 * size)
            distance = float(np.median(inside))
            gap = float(inside[:edge].mean() - outside[-edge:].mean())
            yield Separation(mask, distance, gap)
            mask = projections > 0.52 * distance


def _project(points: np.ndarray, squares: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Project each sample on the direction from the rest to the group, as found without it."""
    group_size = mask.sum()
    rest_size = len(mask) - group_size
    on_group_sum = points @ points[mask].sum(0)
    # The points sum to zero, so the sum of the rest is minus that of the group.
    on_rest_sum = -on_group_sum
    # Leave each sample out of the mean of its side.
    on_group_mean = (on_group_sum - mask * squares) / (group_size - mask)
    on_rest_mean = (on_rest_sum - ~mask * squares) / (rest_size - ~mask)
    return on_group_mean - on_rest_mean


def _standardised(projections: np.ndarray, mask: np.ndarray) -> np.ndarray:
    rest = projections[~mask]
    return (projections - rest.mean()) / (max(rest.std(), 0.01 * projections.std()) + 1e-30)
