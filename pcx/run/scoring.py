"""A score that the user has chosen for a run's verdicts."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from pcx.data.rows import Rows
from pcx.errors import MismatchError
from pcx.prototypes.calibration import UNSCORED
from pcx.prototypes.scores.catalogue import score_of, title_of
from pcx.prototypes.scores.protocol import Score, checked_scores, fitted_copy, held_out_scores

_CHECKED_ROWS = 32


class ChosenScore:
    """A file cannot hold a score's code, so a loaded run fits it again on the stored rows.

    The scores of a few of those tell whether it is still the one that was calibrated.
    """

    def __init__(self, given: Any) -> None:
        self.given, self.title = given, title_of(given)
        self._fitted: Score | None = None

    def fit(self, training: Rows, groups: np.ndarray, seed: int) -> np.ndarray:
        """Fit on the training rows, and give their cross-fitted scores."""
        score = score_of(self.given)
        self._training, self._fitted = training, fitted_copy(score, training)
        self._expected = self(self._checked_rows())
        return held_out_scores(score, training, groups, seed)

    @property
    def fitted(self) -> Score:
        if self._fitted is None:
            self._fitted = self._fitted_again()
        return self._fitted

    def __call__(self, rows: Rows) -> np.ndarray:
        scores, is_valid = np.full(len(rows), UNSCORED), rows.prediction >= 0
        scores[is_valid] = checked_scores(self.fitted, rows[is_valid])
        return scores

    def _checked_rows(self) -> Rows:
        return self._training[:: max(1, len(self._training) // _CHECKED_ROWS)]

    def _fitted_again(self) -> Score:
        if self.given is None:
            raise MismatchError(
                f"The run was fitted with the score {self.title}, which a file cannot hold. Pass "
                "it again: PCX.load(path, model, score=...)."
            )
        fitted = fitted_copy(score_of(self.given), self._training)
        found = checked_scores(fitted, self._checked_rows())
        tolerance = 1e-3 * np.median(np.abs(self._expected))
        if not np.allclose(found, self._expected, rtol=1e-3, atol=tolerance):
            raise MismatchError(
                f"The run was calibrated for {self.title}, but the score given now rates its "
                "training rows otherwise. Pass the same score, with the same settings and "
                "seed, or fit again: PCX(model, score=...).fit(run.store_)."
            )
        return fitted

    def state(self) -> dict[str, Any]:
        return {"title": self.title, "expected": self._expected}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], given: Any, training: Rows) -> Self:
        score = cls(given)
        score.title, score._expected, score._training = state["title"], state["expected"], training
        return score
