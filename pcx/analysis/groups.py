"""Small groups that stand apart within a class.

k-means prefers groups of equal size and misses them. Here every branch of a cluster tree is a
candidate, which is sharpened into a linear split and judged by how wide the gap is.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import linkage

SMALLEST, LARGEST_SHARE = 3, 0.4
_CANDIDATES, _STEPS, _TREE_SAMPLES = 24, 6, 3_000


class Group(NamedTuple):
    members: np.ndarray  # a mask over the class's samples
    separation: float  # from the other samples, in standard deviations


def find_groups(points: np.ndarray, hints: Iterable[np.ndarray] = ()) -> list[Group]:
    """Groups that hardly overlap, most separate first. `hints` are masks worth a look."""
    if LARGEST_SHARE * len(points) < SMALLEST:
        return []
    points = points - points.mean(0)
    space = _Space(points)
    found = [space.sharpen(mask) for mask in (*hints, *_branches(points))]
    groups: list[Group] = []
    for group in sorted(filter(None, found), key=lambda group: -group.separation):
        if all(_overlap(group.members, other.members) < 0.3 for other in groups):
            groups.append(group)
    return groups


def _overlap(first: np.ndarray, second: np.ndarray) -> float:
    return (first & second).sum() / min(first.sum(), second.sum())


def _branches(points: np.ndarray) -> list[np.ndarray]:
    """The branches of Ward's tree that stay alone the longest before they join another."""
    sample = np.unique(np.linspace(0, len(points) - 1, _TREE_SAMPLES).astype(int))
    tree, count = linkage(points[sample], "ward"), len(sample)
    joins = np.zeros(2 * count - 1)
    joins[tree[:, :2].astype(int)] = tree[:, [2]]
    sizes = tree[:, 3]
    lifetimes = (joins[count:] - tree[:, 2]) / sizes**0.25
    lifetimes[(sizes < 2) | (sizes > LARGEST_SHARE * count)] = -1
    masks = []
    for node in np.argsort(-lifetimes)[:_CANDIDATES] + count:
        mask, waiting = np.zeros(len(points), bool), [node]
        while waiting:
            if (item := waiting.pop()) < count:
                mask[sample[item]] = True
            else:
                waiting += tree[item - count, :2].astype(int).tolist()
        masks.append(mask)
    return masks


class _Space:
    def __init__(self, points: np.ndarray) -> None:
        variances, axes = np.linalg.eigh(points.T @ points / len(points))
        ridge = RIDGE * variances.mean() + 1e-12
        self.points = points @ axes / np.sqrt(variances + ridge)
        self.squares = np.square(self.points).sum(1)

    def positions(self, mask: np.ndarray) -> np.ndarray:
        """Each sample's place along the direction to the group, as found without that sample."""
        x, inside, count = self.points, mask.sum(), len(mask)
        own = mask.astype(float)
        # The points sum to zero, so the rest's sum is minus the group's.
        along = x @ x[mask].sum(0)
        return (along - own * self.squares) / np.maximum(inside - own, 1) + (
            along + (1 - own) * self.squares
        ) / (count - inside - 1 + own)

    def sharpen(self, mask: np.ndarray) -> Group | None:
        best = None
        for _ in range(_STEPS):
            if not 2 <= mask.sum() <= LARGEST_SHARE * len(mask):
                break
            places = self.positions(mask)
            inside, outside = places[mask], places[~mask]
            if mask.sum() >= SMALLEST:
                separation = SCORE(inside, outside)
                if best is None or separation > best.separation:
                    best = Group(mask, float(separation))
            updated = places > CUT * np.median(inside) + (1 - CUT) * np.median(outside)
            if (updated == mask).all():
                break
            mask = updated
        return best


RIDGE, W, CUT = 1, 1, 0.5
