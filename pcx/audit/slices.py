"""Kinds of sample on which the model fails more often than on the rest of their class."""

from typing import NamedTuple

import numpy as np
from scipy.stats import fisher_exact
from sklearn.cluster import KMeans

from pcx.audit.features import depths_of, main_directions
from pcx.data.rows import Rows

FEWEST_ERRORS = 8
_DIRECTIONS, _SAMPLES_A_CLUSTER, _CLUSTERS = 16, 25, (4, 10)
_TIMES_AS_OFTEN = 2


class Slice(NamedTuple):
    members: np.ndarray  # positions among the class's rows, those with errors first
    error_rate: float  # of members that had no part in choosing it
    usual_rate: float  # likewise, of the rest
    p_value: float


def weakest_slice(rows: Rows, groups: np.ndarray) -> Slice | None:
    """Cluster a class without regard to errors. Choose on one half, and test on the other."""
    is_wrong = ~rows.is_correct
    chooses = np.random.default_rng(0).random(groups.max() + 1)[groups] < 0.5
    clusters: list[np.ndarray] = []
    for depth in depths_of(rows)[-3:]:
        points = main_directions(rows, depth, _DIRECTIONS)
        most = min(len(rows) // _SAMPLES_A_CLUSTER, len(np.unique(points, axis=0)))
        for count in {min(count, most) for count in _CLUSTERS} - {0, 1}:
            found = KMeans(count, n_init=1, random_state=0).fit_predict(points)
            clusters += [found == each for each in range(count)]
    if not clusters:
        return None
    inside = min(clusters, key=lambda each: _p_value(each[chooses], is_wrong[chooses]))
    tested, wrong = inside[~chooses], is_wrong[~chooses]
    if not 0 < tested.sum() < len(tested):
        return None
    rate, usual = float(wrong[tested].mean()), float(wrong[~tested].mean())
    members = np.flatnonzero(inside)
    found_slice = Slice(
        members[np.argsort(~is_wrong[members])], rate, usual, _p_value(tested, wrong)
    )
    return found_slice if rate > _TIMES_AS_OFTEN * usual else None


def _p_value(inside: np.ndarray, is_wrong: np.ndarray) -> float:
    table = np.bincount(2 * ~inside + ~is_wrong, minlength=4).reshape(2, 2)
    return float(fisher_exact(table, alternative="greater").pvalue)
