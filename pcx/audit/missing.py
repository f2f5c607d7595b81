"""Missing labels and annotations: contradicted rows that are as sure as confirmed ones.

Sureness is a rank among the confirmed rows of a class. A row that only lacks its label has any
rank alike, while a model's false alarms crowd at the lowest.
"""

from typing import NamedTuple

import numpy as np
from scipy.stats import gamma

from pcx.audit.features import depths_of, main_directions
from pcx.audit.neighbours import nearest
from pcx.data.labels import CONTRADICTED, NO_LABEL
from pcx.data.rows import Rows
from pcx.prototypes.matching import by_class

FEWEST_CONFIRMED, _FEWEST = 20, 3
_NEIGHBOURS, _DIRECTIONS = 20, 64
_PLAINLY_UNSURE = 0.1  # a rank; most false alarms lie below it, and say nothing about the others
_STEEPNESS = 3  # the null: the other false alarms thin out at least as fast as Beta(1, this)
_SUREST = 0.9  # higher ranks count no more, so that a few rows cannot decide
_TOO_WEAK = 0.35  # a model with more of its surer rows contradicted cannot vouch for any
_SAME_OBJECT = 0.2  # the overlap of two boxes


class Missing(NamedTuple):
    label: int
    rows: np.ndarray  # in the store
    p_error: np.ndarray  # for each of them, if the class lacks labels at all
    p_value: float  # of its lacking none


def missing_labels(rows: Rows, groups: np.ndarray, task: str) -> list[Missing]:
    """Test each class of a whole store that allows it. A group is of one sample and its copies."""
    labels, log_odds = rows.table.labels, rows.column("log_odds")
    is_known = labels != NO_LABEL
    if task == "detection":
        is_known &= ~_is_repeat(rows)
    is_confirmed, is_contradicted = is_known & rows.is_correct, is_known & (labels == CONTRADICTED)
    if is_confirmed.sum() < FEWEST_CONFIRMED:
        return []
    votes, found = _votes(rows, groups), []
    for label, members in by_class(rows.label):
        confirmed, suspects = members[is_confirmed[members]], members[is_contradicted[members]]
        if len(np.unique(groups[confirmed])) < FEWEST_CONFIRMED:
            continue
        both = np.r_[confirmed, suspects]
        sureness = sum(_ranks(x[both], x[confirmed]) for x in (log_odds, votes))
        assert isinstance(sureness, np.ndarray)
        ranks = _ranks(sureness[len(confirmed) :], sureness[: len(confirmed)])
        sure = np.sum(ranks > 0.5)
        if sure <= _TOO_WEAK * (sure + len(confirmed) / 2):
            p_error = np.r_[np.zeros(len(confirmed)), _posterior(ranks)]
            found.append(Missing(label, both, p_error, _p_value(ranks, groups[suspects])))
    return found


def _ranks(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    ordered = np.sort(reference)
    below = ordered.searchsorted(values) + ordered.searchsorted(values, "right")
    return (below + 1) / (2 * len(ordered) + 2)


def _p_value(ranks: np.ndarray, groups: np.ndarray) -> float:
    counted = np.random.default_rng(0).permutation(np.flatnonzero(ranks > _PLAINLY_UNSURE))
    counted = counted[np.unique(groups[counted], return_index=True)[1]]
    # Under the null each of these is exponential.
    surprises = -_STEEPNESS * np.log((1 - ranks[counted].clip(max=_SUREST)) / (1 - _PLAINLY_UNSURE))
    return float(gamma.sf(surprises.sum(), len(counted))) if len(counted) >= _FEWEST else 1.0


def _posterior(ranks: np.ndarray) -> np.ndarray:
    """By a mixture of uniform ranks and of Beta(1, steepness), averaged over its parameters."""
    shares, steepness = np.meshgrid(
        np.linspace(0.025, 0.975, 20), np.geomspace(_STEEPNESS, 100, 12)
    )
    shares, steepness = shares.reshape(-1, 1), steepness.reshape(-1, 1)
    density = shares + (1 - shares) * steepness * (1 - ranks) ** (steepness - 1)
    likelihood = np.log(density).sum(1)
    return np.average(shares / density, 0, np.exp(likelihood - likelihood.max()))


def _votes(rows: Rows, groups: np.ndarray) -> np.ndarray:
    """Of each row's neighbours in other groups, the share that is confirmed as its class."""
    # Only boxes and regions have features of their own. Other rows have those of their sample.
    owners = rows.positions if rows.box is not None else rows.index
    _, firsts, point = np.unique(owners, return_index=True, return_inverse=True)
    points = main_directions(rows[firsts], depths_of(rows)[-1], _DIRECTIONS)
    neighbours, labels = nearest(points, _NEIGHBOURS)[0][point], rows.table.labels
    confirmed = (rows.label * len(firsts) + point)[labels >= 0]
    agrees = np.isin(rows.label[:, None] * len(firsts) + neighbours, confirmed)
    is_apart = groups[firsts][neighbours] != groups[:, None]
    return (agrees & is_apart).sum(1) / is_apart.sum(1).clip(1)


def _is_repeat(rows: Rows) -> np.ndarray:
    """Whether a box lies on a surer one, or on one that has claimed the annotation there."""
    boxes, is_matched, found = rows.box, rows.table.labels >= 0, np.zeros(len(rows), bool)
    assert boxes is not None
    for _, members in by_class(rows.index):
        low, high = boxes[members, :2], boxes[members, 2:]
        sides = np.minimum(high[:, None], high) - np.maximum(low[:, None], low)
        shared, areas = sides.clip(0).prod(2), (high - low).prod(1)
        overlaps = shared > _SAME_OBJECT * (areas[:, None] + areas - shared)
        outranks = (members[:, None] > members) | (~is_matched[members, None] & is_matched[members])
        found[members] = (overlaps & outranks).any(1)
    return found
