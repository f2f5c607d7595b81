"""A linear probe that reads a store in blocks."""

import numpy as np

from pcx.audit.features import features, in_blocks
from pcx.data.rows import Rows

FOLDS = 5
_RIDGE = 0.5


class Probe:
    """Linear discriminant analysis. Each row is scored by a fit that left its fold out."""

    def __init__(self, rows: Rows, depth: str, folds: np.ndarray, classes: int) -> None:
        self._rows, self._depth, self._folds = rows, depth, folds
        self._centre = features(rows[:1000], depth).mean(0)
        width = len(self._centre)
        sums, squares = np.zeros((FOLDS, classes, width)), np.zeros((FOLDS, width, width))
        counts = np.zeros((FOLDS, classes, 1))
        for part in in_blocks(rows):
            x, labels = self._read(part), rows[part].label
            np.add.at(counts, (folds[part], labels), 1)
            for fold in range(FOLDS):
                inside = folds[part] == fold
                sums[fold] += np.eye(classes, dtype=x.dtype)[labels[inside]].T @ x[inside]
                squares[fold] += x[inside].T @ x[inside]
        others = (total.sum(0) - total for total in (counts, sums, squares))
        self._discriminants = [_discriminant(*each) for each in zip(*others, strict=True)]

    def _read(self, part: slice) -> np.ndarray:
        return features(self._rows[part], self._depth) - self._centre

    def scores(self, part: slice) -> np.ndarray:
        x, folds = self._read(part), self._folds[part]
        scores = np.empty((len(x), len(self._discriminants[0][1])), np.float32)
        for fold, (weights, bias) in enumerate(self._discriminants):
            scores[folds == fold] = x[folds == fold] @ weights + bias
        return scores


def _discriminant(
    counts: np.ndarray, sums: np.ndarray, squares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    means = sums / (counts + 1)
    within = (squares - sums.T @ (sums / counts.clip(1))) / max(counts.sum(), 1)
    ridge = (_RIDGE + len(within) / max(counts.sum(), 1)) * within.trace() / len(within) + 1e-9
    weights = np.linalg.solve(within + ridge * np.eye(len(within)), means.T)
    return weights.astype(np.float32), -np.einsum("cf,fc->c", means, weights) / 2
