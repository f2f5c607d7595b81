"""The outlier score, and its p-value."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

UNSCORED = float(np.finfo(np.float32).max)  # finite, so that ranking metrics accept it

EVIDENCE_WEIGHT = 0.5
_EVIDENCE_CAP, _EVIDENCE_EXCESS = 2.0, 5.0
_PRIOR_FOR_MEAN, _PRIOR_FOR_SPREAD = 0.5, 10.0  # how many samples all classes together count for


class Scale(NamedTuple):
    """Each class's usual log-distance and evidence, and their spread; both `(classes, 2)`."""

    centre: np.ndarray
    spread: np.ndarray

    def standardise(self, labels: np.ndarray, measures: np.ndarray) -> np.ndarray:
        return (measures - self.centre[labels]) / self.spread[labels]


def measures_of(distances: np.ndarray, totals: np.ndarray) -> np.ndarray:
    return np.column_stack([np.log(distances + 1e-9), totals])


def outlier_scores(standardised: np.ndarray) -> np.ndarray:
    """Far from the prototype, or with little evidence for the class, is strange.

    Strong evidence excuses only so much, and absurdly strong evidence is strange again: an input
    that was scaled wrongly has a huge logit.
    """
    distance, evidence = standardised.T
    excess = np.maximum(evidence - _EVIDENCE_EXCESS, 0)
    scores = distance + EVIDENCE_WEIGHT * (excess - np.minimum(evidence, _EVIDENCE_CAP))
    return np.nan_to_num(scores, nan=UNSCORED, posinf=UNSCORED)


def fit_scale(labels: np.ndarray, measures: np.ndarray, classes: int) -> tuple[Scale, np.ndarray]:
    """The scale of held-out measures, and each of them on a scale made without it.

    Small classes lean on the other classes. A distance is NaN where none could be held out.
    """
    known = ~np.isnan(measures)
    overall = np.nan_to_num(measures).sum(0) / known.sum(0).clip(1)
    values = np.nan_to_num(measures - overall)
    moments = np.stack([known, values, values**2])  # count, sum and sum of squares of one sample
    sums = np.zeros((3, classes, 2))
    np.add.at(sums.swapaxes(0, 1), labels, moments.swapaxes(0, 1))

    def scatter(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (sums[2] - sums[1] ** 2 / sums[0].clip(1)).clip(0), (sums[0] - 1).clip(0)

    squares, freedom = (part.sum(0) for part in scatter(sums))
    usual_size = np.array([1.0, abs(overall[1]) or 1.0])
    pooled = np.where(freedom > 0, squares / freedom.clip(1), (0.3 * usual_size) ** 2)
    pooled = np.maximum(pooled, (1e-3 * usual_size) ** 2)

    def scale(sums: np.ndarray) -> Scale:
        squares, freedom = scatter(sums)
        variance = (squares + _PRIOR_FOR_SPREAD * pooled) / (freedom + _PRIOR_FOR_SPREAD)
        return Scale(overall + sums[1] / (sums[0] + _PRIOR_FOR_MEAN), np.sqrt(variance))

    without_each = scale(sums[:, labels] - moments)
    return scale(sums), without_each.standardise(np.arange(len(labels)), measures)


@dataclass
class Calibration:
    """The scores of ordinary samples, against which a new score is ranked."""

    kind: str  # "held-out", or "cross-fitted" and how
    scores: np.ndarray

    def __post_init__(self) -> None:
        self.scores = np.sort(self.scores[self.scores < UNSCORED])

    def p_values(self, scores: np.ndarray) -> np.ndarray:
        """The conformal p-value: the share of ordinary samples, this one included, as strange."""
        as_strange = len(self.scores) - np.searchsorted(self.scores, scores)
        return np.where(scores < UNSCORED, (as_strange + 1) / (len(self.scores) + 1), 0.0)

    def can_flag(self, rate: float) -> bool:
        return 1 / (len(self.scores) + 1) <= rate
