"""How true classes turn into labels: by random flips, and by confusing classes that are alike.

Arrays have a column for each of a sample's candidate classes, and the first is its label.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import coo_array
from scipy.special import softmax

_FITTED_ON = 20_000
_PENALTY = 0.05
_PRIOR_SAMPLES = 20
# People mostly err on samples that are hard for a probe too, so few errors are plain to see.
_CONFUSIONS_FOR_A_PLAIN_ONE, _ERRORS_FOR_A_SURE_ONE = 7, 4
_TOO_WEAK = 0.3  # witnesses that contradict more of their surest samples know too little


class Noise(NamedTuple):
    """A softmax of witnesses for the true class, and the rates at which labels depart from it."""

    probabilities: np.ndarray  # of the true class, without regard to the sample's own label
    chances: np.ndarray  # (samples, candidates, 2): how each kind of error would give the label
    rates: np.ndarray  # of flips and of confusions, among samples that leave no doubt
    most_errors: float  # as counted by confident learning, which includes the witnesses' own

    @classmethod
    def fitted(cls, witnesses: np.ndarray, candidates: np.ndarray, classes: int) -> Self:
        """`witnesses` is (samples, candidates, witnesses), and higher speaks for a candidate."""
        standard = witnesses / (witnesses.std((0, 1)) + 1e-9)
        flips = np.full((*candidates.shape, 1), 1 / (classes - 1))
        first, _ = _most_likely(standard, flips)
        confusions, most_errors = _confusions(first, candidates, classes)
        chances = np.dstack([flips, confusions])
        probabilities, rates = _most_likely(standard, chances)
        return cls(probabilities, chances, rates, most_errors)

    def given_the_label(self) -> np.ndarray:
        """The probability that each candidate is the true class, by Bayes' rule."""
        flips, plain = self.rates
        likely = max(_CONFUSIONS_FOR_A_PLAIN_ONE * (flips + plain), self._by_the_surest())
        unseen = max(0, min(likely, self.most_errors) - flips - plain)
        rates = self.rates + unseen / 2  # half as flips, since the counts of confusions are noisy
        joint = self.probabilities * _label_chances(self.chances, rates)
        return joint / joint.sum(1, keepdims=True)

    def _by_the_surest(self) -> float:
        """The error rate that the clearest samples imply. A softmax can absorb heavy noise."""
        surest = np.argsort(-self.probabilities.max(1))[: 1 + len(self.probabilities) // 8]
        share = float(np.mean(self.probabilities[surest].argmax(1) != 0))
        if share > _TOO_WEAK:
            return 0.0
        return _ERRORS_FOR_A_SURE_ONE * (share - 2 * np.sqrt(share / len(surest)))


def _label_chances(chances: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """The chance of the sample's label, if each candidate is its true class."""
    found = chances @ rates
    found[:, 0] = 1 - rates.sum()
    return found


def _most_likely(witnesses: np.ndarray, chances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit the witnesses' weights and the rates together. Give the probabilities and the rates."""
    step, count, kinds = max(1, len(witnesses) // _FITTED_ON), witnesses.shape[2], chances.shape[2]
    x, some = witnesses[::step], chances[::step]

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights, rates = values[:count], np.exp(values[count:])
        before = softmax(x @ weights, 1)
        joint = before * _label_chances(some, rates)
        likelihood = joint.sum(1, keepdims=True)
        by_weight = np.einsum("sc,scw->w", before - joint / likelihood, x) + 2 * _PENALTY * weights
        relative = before / likelihood
        by_rate = relative[:, 0].sum() - np.einsum("sc,sck->k", relative[:, 1:], some[:, 1:])
        total = _PENALTY * weights @ weights - np.log(likelihood).sum()
        return total, np.r_[by_weight, by_rate * rates]

    start = np.r_[np.full(count, 0.5), np.full(kinds, -3)]
    values = minimize(loss, start, jac=True, bounds=[(0, None)] * count + [(-14, -0.8)] * kinds).x
    return softmax(witnesses @ values[:count], 1), np.exp(values[count:])


def _confusions(
    probabilities: np.ndarray, candidates: np.ndarray, classes: int
) -> tuple[np.ndarray, float]:
    """Count as in confident learning (Northcutt et al. 2021), without each sample itself.

    Give how much of all confusion leads from each candidate to the label, and its overall rate.
    """
    labels = candidates[:, 0]
    sums, sizes = (np.bincount(labels, weights, classes) for weights in (probabilities[:, 0], None))
    is_confident = probabilities >= (sums / sizes.clip(1))[candidates] - 1e-9
    is_counted = is_confident & (probabilities == (probabilities * is_confident).max(1)[:, None])
    true, given = candidates[is_counted], labels[is_counted.nonzero()[0]]
    counts = coo_array((np.ones(len(true)), (true, given)), (classes, classes)).tocsr()
    others = counts[candidates.ravel(), labels.repeat(candidates.shape[1])]
    others = others.reshape(candidates.shape) - is_counted
    rate = float(np.mean(true != given))
    of_class = np.bincount(true, minlength=classes) + _PRIOR_SAMPLES
    return others / of_class[candidates] / (rate or 1), rate
