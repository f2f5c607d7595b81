"""Samples that are copies or near copies of one another, and so must be held out together."""

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform
from sklearn.metrics.pairwise import euclidean_distances

from pcx.data.rows import Rows
from pcx.prototypes.matching import by_class

# In d dimensions, chance puts a sample's second neighbour this much further than its first with
# probability 1.5 ** -d. A needless group only makes the calibration a little more careful.
_GAP = 1.5
_SMALL_GROUP, _LARGEST_SHARE = 12, 0.04  # a group may always have this many, or this share of all
_BLOCK = 4096  # the most samples whose distances are held at once


def dependent_rows(rows: Rows, given: np.ndarray | None = None) -> np.ndarray:
    """A group for each row. It joins a sample's rows, near duplicates, and the `given` groups."""
    groups = np.arange(len(rows))
    for _, members in by_class(rows.prediction):  # copies are predicted alike
        largest = min(max(_SMALL_GROUP, int(_LARGEST_SHARE * len(rows))), len(members) // 3)
        found = near_duplicates(_early_features(rows[members]), largest)
        _, first, group = np.unique(found, return_index=True, return_inverse=True)
        groups[members] = members[first[group]]
    groups = merged_groups(groups, rows.index)
    return groups if given is None else merged_groups(groups, given)


def _early_features(rows: Rows) -> np.ndarray:
    """The first two depths, with equal weight. Later ones make a whole class look alike."""
    blocks = [rows.depth(name) for name in rows.depth_names[:2]] or [rows.activations]
    return np.hstack([block / (np.sqrt(block.var(0).sum()) or 1) for block in blocks])


def near_duplicates(points: np.ndarray, largest: int) -> np.ndarray:
    """A group for each point. Points share one if they lie far closer to it than to all others.

    This needs no unit of distance, and it finds chains such as the frames of a video. A cluster of
    over `largest` different points is a kind of sample rather than one scene, and is not a group.
    """
    as_bytes = np.ascontiguousarray(points).view(f"V{points[0].nbytes}")[:, 0]
    _, first, copy_of = np.unique(as_bytes, return_index=True, return_inverse=True)
    distinct = points[first]
    groups = np.arange(len(distinct))
    for block in _blocks(distinct):
        groups[block] = block[_isolated_clusters(distinct[block], largest)]
    return groups[copy_of]


def merged_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The finest groups that split no group of either."""
    rows, columns = (np.unique(groups, return_inverse=True)[1] for groups in (first, second))
    size = rows.max() + columns.max() + 2
    ends = np.array([rows, rows.max() + 1 + columns])
    links = coo_array((np.ones(len(rows)), tuple(ends)), (size, size))
    return connected_components(links, directed=False)[1][rows]


def _blocks(points: np.ndarray) -> list[np.ndarray]:
    """Positions in sets of at most `_BLOCK`, cut across their widest direction."""
    waiting, blocks = [np.arange(len(points))], []
    while waiting:
        block = waiting.pop()
        if len(block) <= _BLOCK:
            blocks.append(block)
            continue
        centred = points[block] - points[block].mean(0)
        direction = centred[np.square(centred).sum(1).argmax()]
        for _ in range(3):
            direction = centred.T @ (centred @ (direction / np.linalg.norm(direction)))
        waiting += np.array_split(block[np.argsort(centred @ direction)], 2)
    return blocks


def _isolated_clusters(points: np.ndarray, largest: int) -> np.ndarray:
    """For each point, a member of the largest isolated cluster that it is in, or itself."""
    count = len(points)
    if count < 3:
        return np.arange(count)
    distances = euclidean_distances(points - points.mean(0, dtype=np.float64))
    tree = linkage(squareform(distances, checks=False), "single")
    heights, sizes = np.r_[np.zeros(count), tree[:, 2]], np.r_[np.ones(count), tree[:, 3]]
    owner = np.full(len(heights), -1)  # the isolated cluster that each node lies in
    for parent in range(len(heights) - 1, count - 1, -1):
        for node in tree[parent - count, :2].astype(int):
            is_isolated = sizes[node] <= largest and heights[parent] >= _GAP * heights[node]
            owner[node] = node if owner[parent] < 0 and is_isolated else owner[parent]
    _, first_member, cluster = np.unique(owner[:count], return_index=True, return_inverse=True)
    return first_member[cluster]
