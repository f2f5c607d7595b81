"""Copies and near copies: samples that lie far nearer to each other than chance would put them."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pcx.audit.discoveries import adjusted
from pcx.audit.neighbours import nearest

_MOST_COPIES, _YARDSTICK = 8, 24  # neighbours that may be copies, and those that give the scale
_NEAR = 0.5  # of the next neighbour's distance; a copy is far nearer, however significant the gap


def duplicate_groups(sketches: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """A group for each point, and a p-value that is adjusted for the number of points.

    Around a point, the volumes out to its neighbours grow as a Poisson process. So j times the log
    ratio of the distances j + 1 and j is exponential, with a scale that further neighbours tell.
    """
    _, first, copy_of = np.unique(sketches, axis=0, return_index=True, return_inverse=True)
    copy_of, distinct = copy_of.ravel(), sketches[first]
    groups, p_values = np.arange(len(distinct)), np.ones(len(distinct))
    if len(distinct) > _MOST_COPIES + _YARDSTICK:
        neighbours, distances = nearest(distinct, _MOST_COPIES + _YARDSTICK)
        logs = np.log(distances.clip(1e-6 * distances.mean(), None).astype(float))
        steps = np.diff(logs, axis=1)
        spacings = steps * np.arange(1, logs.shape[1])
        further = spacings[:, _MOST_COPIES:]
        gaps = spacings[:, :_MOST_COPIES] * (steps[:, :_MOST_COPIES] > -np.log(_NEAR))
        tails = (1 + gaps / (further.sum(1, keepdims=True) + 1e-12)) ** -further.shape[1]
        p_values = adjusted((tails.min(1) * _MOST_COPIES).clip(max=1), len(distinct))
        copies = (tails.argmin(1) + 1) * (p_values <= rate)
        points, ranks = np.nonzero(np.arange(_MOST_COPIES) < copies[:, None])
        ends = np.array([points, neighbours[points, ranks]])
        links = coo_array((np.ones(len(points)), tuple(ends)), (len(distinct),) * 2)
        groups = connected_components(links, directed=False)[1]
    p_values[np.bincount(copy_of) > 1] = 0
    return groups[copy_of], p_values[copy_of]
