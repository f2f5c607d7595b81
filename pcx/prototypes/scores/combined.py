"""The default score: tests at several depths and of the relevance, as one number."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.special import logsumexp

from pcx.data.rows import INPUT_DEPTH, LAST_DEPTH, Rows
from pcx.prototypes.calibration import UNSCORED
from pcx.prototypes.class_prototypes import ClassPrototypes
from pcx.prototypes.crossfit import folds_of
from pcx.prototypes.duplicates import dependent_rows
from pcx.prototypes.scores.memorisation import (
    hidden_error,
    trust_in_features,
    trust_in_numbers,
    trust_in_predictions,
)
from pcx.prototypes.scores.neighbours import Neighbours, cross_fitted_neighbours
from pcx.prototypes.scores.relevance import training_set

RELEVANCE = "relevance"
STATISTICS = ("input mean", "input spread", "input roughness")  # strange on either side
_FOLDS = 10
# In the average of all tests, the earlier depths together have the weight 1.
_RELEVANCE_WEIGHT, _LAST_DEPTH_WEIGHT = 2.5, 1.5
_TRUSTED_GAIN = 0.8  # where nothing is memorised, the relevance weighs five times as much
_NO_TRUST = 0.1  # tests below it can be off by so much that even a small weight is too large
# By how many deviations one test must exceed the average to count as much.
_HANDICAP, _STATISTICS_HANDICAP = 0.5, 3.0
_SOFTNESS = 0.5  # of the maximum
_LARGEST_RELEVANCE = 3.0  # deviations, beyond which it grows as a logarithm
_SMALLEST_SPREAD = 0.01  # of a logarithm; less is rounding


class CombinedScore:
    """A soft maximum of several standardised tests, and of their weighted average.

    The average finds an input that is a little strange everywhere, and the maximum one that is very
    strange somewhere. A test that depends on the class counts as far as it can be trusted; with
    `in_full`, as after a held-out calibration, every test counts in full.

    A row whose class has no prototypes is flagged if the score `needs_prototypes`. Otherwise, as
    suits the many rare classes of a detector, the other tests judge it.

    The columns of `tests` are the relevance, then each depth, then the input's statistics.
    """

    depths: dict[str, Neighbours]
    centre: np.ndarray
    spread: np.ndarray
    trust: np.ndarray  # of the relevance, then of each depth
    covariance: np.ndarray  # of those tests
    hidden_error: float  # known only to the object that was fitted

    def __init__(
        self, prototypes: ClassPrototypes | None = None, needs_prototypes: bool = True
    ) -> None:
        self.prototypes = prototypes or ClassPrototypes()
        self.needs_prototypes = needs_prototypes

    @property
    def names(self) -> list[str]:
        return [RELEVANCE, *self.depths, *STATISTICS] if self.depths else [RELEVANCE]

    def fit(self, rows: Rows) -> None:
        groups = dependent_rows(rows)
        self.prototypes.fit_by_class(training_set(rows, int(rows.prediction.max()) + 1, groups))
        self.fit_tests(rows, groups)

    def score(self, rows: Rows) -> np.ndarray:
        return self.combined(self.tests(rows))

    def fit_tests(self, rows: Rows, groups: np.ndarray) -> np.ndarray:
        """With prototypes that are fitted: fit the other tests, and give all of them for `rows`."""
        seed = self.prototypes.random_state or 0
        fold = folds_of(groups, _FOLDS, seed)
        names = rows.depth_names if fold.max() > 0 else []
        self.depths, columns, disagreements = {}, [self.prototypes.held_out_scores_], []
        for name in names:
            read = partial(_points_at, rows, name)
            self.depths[name], held_out = cross_fitted_neighbours(read, fold, seed)
            columns.append(held_out.log_distance)
            disagreements.append(
                float(np.mean(rows.prediction != rows.prediction[held_out.neighbour]))
            )
        self._fit_trust(rows, disagreements)
        raw = np.column_stack([*columns, rows.column("statistics")] if names else columns)
        self._fit_scale(raw)
        tests = self._standardised(raw, rows)
        averaged = np.nan_to_num(tests[:, : len(self.trust)] * (tests[:, :1] < UNSCORED))
        self.covariance = averaged.T @ averaged / len(averaged)
        return tests

    def tests(self, rows: Rows, prototype_scores: np.ndarray | None = None) -> np.ndarray:
        """Each test's result `(rows, tests)`, in standard deviations of ordinary samples."""
        if prototype_scores is None:
            match = self.prototypes.match(rows.prediction, rows.relevance)
            labels = rows.prediction.clip(max=len(self.prototypes.classes_) - 1)
            prototype_scores = self.prototypes.scores_at(labels, match.distance, rows.evidence)
        columns = [prototype_scores]
        for name, neighbours in self.depths.items():
            columns.append(neighbours.nearest(_points(rows, name)).log_distance)
        if self.depths:
            columns.append(rows.column("statistics"))
        return self._standardised(np.column_stack(columns), rows)

    def combined(self, tests: np.ndarray, in_full: bool = False) -> np.ndarray:
        """One outlier score for each row of `tests`."""
        if not self.depths:  # a store of format version 1
            return tests[:, 0]
        trust = self._trust(in_full)
        weights = self._weights() * trust
        average = tests[:, : len(weights)] @ weights
        average /= np.sqrt(weights @ self.covariance @ weights) or 1.0
        candidates = np.column_stack([average, self._handicapped(tests, trust)])
        scores = _SOFTNESS * logsumexp(candidates / _SOFTNESS, axis=1)
        return np.where(tests[:, 0] < UNSCORED, scores, UNSCORED)

    def reasons(self, tests: np.ndarray, in_full: bool = False) -> np.ndarray:
        """In plain words, the test that speaks most against each row."""
        strongest = self._handicapped(tests, self._trust(in_full)).argmax(1)
        is_high = tests[np.arange(len(tests)), strongest] > 0
        words = np.array([[_reason(name, high) for high in (False, True)] for name in self.names])
        return words[strongest, is_high.astype(int)]

    def _trust(self, in_full: bool) -> np.ndarray:
        if in_full:
            return np.ones_like(self.trust)
        return (self.trust - _NO_TRUST).clip(0) / (1 - _NO_TRUST)

    def _weights(self) -> np.ndarray:
        earlier = len(self.depths) - 1
        relevance = _RELEVANCE_WEIGHT / (1 - _TRUSTED_GAIN * self.trust[0] ** 2)
        return np.r_[relevance, np.full(earlier, 1 / max(earlier, 1)), _LAST_DEPTH_WEIGHT]

    def _handicapped(self, tests: np.ndarray, trust: np.ndarray) -> np.ndarray:
        """The less the relevance can be trusted, the more each test counts on its own."""
        one_sided = trust * tests[:, : len(trust)] - (_HANDICAP + trust[0])
        two_sided = np.abs(tests[:, len(trust) :]) - _STATISTICS_HANDICAP
        return np.column_stack([one_sided, two_sided]) - self.trust[0] ** 4

    def _fit_trust(self, rows: Rows, disagreements: list[float]) -> None:
        if not self.depths:
            self.trust, self.hidden_error = np.ones(1), 0.0
            return
        if rows.table.has("samples/value"):
            trust, self.hidden_error = trust_in_numbers(rows.column("log_odds"), rows.is_correct)
        else:
            trust = trust_in_predictions(rows.column("lead"))
            self.hidden_error = hidden_error(trust, disagreements[0])
        names = list(self.depths)
        by_depth = [max(trust, trust_in_features(share)) for share in disagreements]
        # The input and the first hidden depth lie too far from the labels to be distorted.
        by_depth[0] = 1.0
        if names[0] == INPUT_DEPTH and len(names) > 2:
            by_depth[1] = 1.0
        self.trust = np.array([trust, *by_depth])

    def _fit_scale(self, raw: np.ndarray) -> None:
        if not self.depths:
            self.centre, self.spread = np.zeros(1), np.ones(1)
            return
        known = np.ma.masked_where(~(np.abs(raw) < UNSCORED), raw)
        self.centre = known.mean(0).filled(0)
        smallest = np.full(raw.shape[1], _SMALLEST_SPREAD)
        smallest[-len(STATISTICS)] *= np.exp(np.median(raw[:, 1 - len(STATISTICS)]))  # the mean's
        self.spread = np.maximum(known.std(0).filled(1), smallest)

    def _standardised(self, raw: np.ndarray, rows: Rows) -> np.ndarray:
        if not self.depths:
            return raw
        tests = np.nan_to_num((raw - self.centre) / self.spread).clip(-1e6, 1e6)
        # Memorising inflates the relevance test, which must not drown the others then.
        excess = np.maximum(tests[:, 0] - _LARGEST_RELEVANCE, 0)
        tests[:, 0] += np.log1p(excess) - excess
        is_lost = self.needs_prototypes | (rows.prediction < 0)
        tests[:, 0] = np.where(raw[:, 0] >= UNSCORED, UNSCORED * is_lost, tests[:, 0])
        return tests

    def state(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name) for name in ("centre", "spread", "trust", "covariance")}
        depths = {str(place): each.state() for place, each in enumerate(self.depths.values())}
        named = {"names": list(self.depths), "needs_prototypes": self.needs_prototypes}
        return named | {"depths": depths, **arrays}

    @classmethod
    def from_state(cls, state: Mapping[str, Any] | None, prototypes: ClassPrototypes) -> Self:
        """Without a `state`, as in format version 1, the relevance is the only test."""
        score = cls(prototypes)
        score.depths, score.trust, score.covariance = {}, np.ones(1), np.ones((1, 1))
        score.centre, score.spread = np.zeros(1), np.ones(1)
        if state is not None:
            for place, name in enumerate(state["names"]):
                score.depths[name] = Neighbours.from_state(state["depths"][str(place)])
            score.needs_prototypes = bool(state.get("needs_prototypes", True))
            score.centre, score.spread = state["centre"], state["spread"]
            score.trust, score.covariance = state["trust"], state["covariance"]
        return score


def _points(rows: Rows, depth: str) -> np.ndarray:
    """Activations are compared by their direction, since their length varies in ordinary data."""
    values = rows.depth(depth)
    if depth == INPUT_DEPTH:
        return values
    return values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-12)


def _points_at(rows: Rows, depth: str, positions: np.ndarray) -> np.ndarray:
    return _points(rows[positions], depth)


def _reason(test: str, is_high: bool) -> str:
    sides = {
        "input mean": ("lower on average", "higher on average"),
        "input spread": ("less varied", "more varied"),
        "input roughness": ("smoother", "noisier"),
    }
    if test in sides:
        return f"the input's values are {sides[test][is_high]} than in training"
    return {
        RELEVANCE: "unlike the prototypes of its class",
        INPUT_DEPTH: "the input is far from all training inputs",
        LAST_DEPTH: "its last features are far from those of all training samples",
    }.get(test, f"its activations in layer {test!r} are far from those of all training samples")
