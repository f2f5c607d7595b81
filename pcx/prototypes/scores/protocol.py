"""`Score`, and what calibrates any of them."""

import copy
from typing import Protocol, runtime_checkable

import numpy as np

from pcx.data.rows import Rows
from pcx.errors import DataError, PCXError
from pcx.prototypes.calibration import UNSCORED
from pcx.prototypes.crossfit import folds_of

_FOLDS = 5


@runtime_checkable
class Score(Protocol):
    """Says how strange a prediction is. Any object with `fit` and `score` will do.

    `PCX(score=...)` and `ood_benchmark` take the same scores. They work on copies, so yours is
    left as it is. pcx turns a score into p-values by cross-fitting, so its scale does not matter.
    """

    def fit(self, rows: Rows) -> object:
        """Learn what is ordinary. The same rows must always give the same result.

        Parameters
        ----------
        rows : Rows
            The training rows, with misclassified ones; see `rows.is_correct`.
        """

    def score(self, rows: Rows) -> np.ndarray:
        """Say how strange each row is.

        Parameters
        ----------
        rows : Rows

        Returns
        -------
        ndarray of shape (rows,)
            Higher is stranger. Infinity means that a row cannot be judged, and is always flagged.
        """


def fitted_copy(score: Score, rows: Rows) -> Score:
    """A copy of `score` that is fitted on `rows`."""
    fitted = copy.deepcopy(score)
    fitted.fit(rows)
    return fitted


def checked_scores(score: Score, rows: Rows) -> np.ndarray:
    """The result of `score.score`, refused if it breaks the contract."""
    if not len(rows):
        return np.empty(0)
    name = f"{type(score).__name__}.score"
    scores = np.asarray(score.score(rows), dtype=float)
    if scores.shape != (len(rows),):
        raise PCXError(
            f"{name} must give one number for each of {len(rows)} rows, not the shape "
            f"{scores.shape}."
        )
    if np.isnan(scores).any():
        raise PCXError(
            f"{name} gave NaN for sample {rows.index[np.isnan(scores).argmax()]}. Give a number, "
            "or infinity for a row that cannot be judged."
        )
    return scores.clip(-UNSCORED, UNSCORED)


def held_out_scores(score: Score, rows: Rows, groups: np.ndarray, seed: int) -> np.ndarray:
    """Each row's score from a copy that was fitted without its group."""
    fold = folds_of(groups, _FOLDS, seed)
    if fold.max() == 0:
        raise DataError("One sample is too few to calibrate a score. Fit on more.")
    scores = np.empty(len(rows))
    for number in np.unique(fold):
        held_out = fold == number
        scores[held_out] = checked_scores(fitted_copy(score, rows[~held_out]), rows[held_out])
    return scores
