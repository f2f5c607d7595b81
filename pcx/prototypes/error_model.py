"""The chance that a prediction is wrong: by confusion, or because its input is foreign."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit, log_expit

from pcx.data.rows import Rows
from pcx.prototypes.calibration import UNSCORED

_TEMPERATURES = (1e-3, 1e3)
_PRIOR_STRENGTH = 20.0  # a standardised weight strays from its prior by about 0.2
# An input at the 95th percentile of the outlier score is foreign with log-odds of -3, and these
# rise by 2 for each distance from the median to there.
_FOREIGN_AT_THRESHOLD, _FOREIGN_SLOPE = -3.0, 2.0
# A regression has no confidence of its own, so its prior is that strange inputs err more often.
_STRANGENESS, _STRANGE_NUMBERS = 4, 0.5  # the feature's place, and its weight


@dataclass(frozen=True)
class ErrorModel:
    """A logistic model of confusion, and a rising function of the outlier score for foreignness."""

    weights: np.ndarray  # of `_features`
    median: float  # of ordinary samples' outlier scores
    threshold: float  # their 95th percentile
    outside_share: float = 1.0  # of ordinary samples, whose best output is none of the classes

    @classmethod
    def from_softmax(cls, ordinary_scores: np.ndarray, temperature: float = 1.0) -> Self:
        """Take the model's own confidence, at a temperature, for the chance of being right."""
        scores = ordinary_scores[ordinary_scores < UNSCORED]
        median, threshold = np.quantile(scores, [0.5, 0.95]) if len(scores) else (0.0, 1.0)
        return cls(np.array([0, -1 / temperature, 0, 0, 0, 0]), float(median), float(threshold))

    @classmethod
    def fitted(
        cls,
        rows: Rows,
        scores: np.ndarray,
        is_wrong: np.ndarray,
        trust: float = 1.0,
        hidden_error: float = 0.0,
    ) -> Self:
        """Fit on rows whose errors are those of new samples as far as `trust` says.

        `is_wrong` is 1, 0 or, without a label, NaN. `hidden_error` is the rate of errors that
        the network would make on these rows, had it not memorised them.
        """
        log_odds = rows.column("log_odds").astype(np.float64)
        known = np.where(np.isnan(is_wrong), expit(-log_odds), is_wrong)
        error_rate = known.mean() + hidden_error + 0.5 / len(rows)
        prior = cls.from_softmax(scores, _temperature(log_odds, error_rate))
        features = prior._features(rows, scores)
        prior = replace(prior, weights=_padded(prior.weights, features))
        if rows.table.has("samples/value"):
            prior.weights[_STRANGENESS] = _STRANGE_NUMBERS
        expected = expit(features @ prior.weights)
        targets = np.where(np.isnan(is_wrong), expected, trust * known + (1 - trust) * expected)
        weights = _logistic(features, targets, prior.weights)
        outside_share = (int(rows.is_outside.sum()) + 1) / (len(rows) + 2)
        return replace(prior, weights=weights, outside_share=outside_share)

    def rescaled(self, ordinary_scores: np.ndarray) -> Self:
        """The same model, for outlier scores on another scale."""
        scale = self.from_softmax(ordinary_scores)
        return replace(self, median=scale.median, threshold=scale.threshold)

    def __call__(self, rows: Rows, scores: np.ndarray) -> np.ndarray:
        """The chance that each row's prediction is wrong."""
        features = self._features(rows, scores)
        confused = expit(features @ _padded(self.weights, features))
        log_odds = _FOREIGN_AT_THRESHOLD + _FOREIGN_SLOPE * (self._strangeness(scores) - 1)
        # Most foreign inputs have their best output outside, so this is a likelihood ratio.
        foreign = expit(log_odds - rows.is_outside * np.log(self.outside_share))
        return np.where(scores < UNSCORED, confused + foreign - confused * foreign, 1.0)

    def _strangeness(self, scores: np.ndarray) -> np.ndarray:
        """0 at the median of ordinary samples, and 1 at their 95th percentile."""
        return (scores - self.median) / max(self.threshold - self.median, 1e-9)

    def _features(self, rows: Rows, scores: np.ndarray) -> np.ndarray:
        measures = [rows.column(name) for name in ("log_odds", "lead", "normalised_logit")]
        strangeness = self._strangeness(scores).clip(-2, 2)
        features = [np.ones(len(rows)), *measures, strangeness, rows.is_outside]
        cues = [rows.column("cues")] if rows.table.has("samples/cues") else []
        return np.column_stack(features + cues)

    def state(self) -> dict[str, Any]:
        return dict(vars(self))


def _padded(weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    """A task's own cues have no weight until errors have given them one."""
    return np.pad(weights, (0, features.shape[1] - len(weights)))


def _temperature(log_odds: np.ndarray, error_rate: float) -> float:
    """The temperature at which the softmax expects this error rate, or else 1."""

    def excess(log_temperature: float) -> float:
        return float(expit(-log_odds / np.exp(log_temperature)).mean() - error_rate)

    low, high = np.log(_TEMPERATURES)
    return float(np.exp(brentq(excess, low, high))) if excess(low) < 0 < excess(high) else 1.0


def _logistic(features: np.ndarray, targets: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Logistic regression on soft targets, whose weights are drawn towards `prior`."""
    means, spreads = features.mean(0), features.std(0)
    spreads = np.where(spreads > 1e-6, spreads, np.inf)  # a constant feature keeps its prior
    means[0], spreads[0] = 0, 1
    standardised, offset = (features - means) / spreads, features @ prior
    # The intercept and the temperature are nearly free; the other features must earn their weight.
    penalty = np.r_[1.0, 1.0, np.full(len(prior) - 2, _PRIOR_STRENGTH)]

    def loss(change: np.ndarray) -> tuple[float, np.ndarray]:
        logits = offset + standardised @ change
        fit = -(targets @ log_expit(logits) + (1 - targets) @ log_expit(-logits))
        slope = standardised.T @ (expit(logits) - targets) + penalty * change
        return fit + 0.5 * penalty @ np.square(change), slope

    change = minimize(loss, np.zeros(len(prior)), jac=True, method="L-BFGS-B").x / spreads
    change[0] -= change @ means
    return prior + change
