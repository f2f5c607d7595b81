"""The inverse covariance of a Gaussian, never larger than the samples that it came from."""

from typing import NamedTuple

import numpy as np
import torch


class Precision(NamedTuple):
    """The matrix `diag(diagonal) + sign * factor.T @ factor`.

    With fewer samples than features, the covariance is low-rank plus a ridge, and Woodbury's
    identity gives this form with `sign` -1. Otherwise `factor` is the inverse Cholesky factor.
    """

    diagonal: np.ndarray  # (features,)
    factor: np.ndarray  # (rank, features)
    sign: int
    log_det: float  # of the covariance

    def times(self, delta: np.ndarray) -> np.ndarray:
        return self.diagonal * delta + self.sign * (delta @ self.factor.T) @ self.factor

    def own_terms(self) -> np.ndarray:
        """Return the diagonal of the whole matrix."""
        return self.diagonal + self.sign * np.square(self.factor, dtype=np.float64).sum(0)

    def matrix(self) -> np.ndarray:
        return self.times(np.eye(len(self.diagonal)))


def from_variances(variances: np.ndarray) -> Precision:
    if not (variances > 0).all():
        raise np.linalg.LinAlgError("a variance is zero")
    return Precision(1 / variances, np.empty((0, len(variances))), 1, np.log(variances).sum())


def from_covariance(covariance: np.ndarray) -> Precision:
    root = np.linalg.cholesky(covariance)
    return Precision(np.zeros(len(root)), _invert_lower(root), 1, 2 * np.log(root.diagonal()).sum())


def from_deviations(
    rows: np.ndarray, ridge: np.ndarray, max_rank: int | None, single: bool = False
) -> Precision:
    """Invert `rows.T @ rows + diag(ridge)`, with a factor of at most `max_rank` rows.

    With `single`, the directions to keep are found in single precision, which is thrice as fast.
    """
    count, features = rows.shape
    if max_rank is not None and min(count, features) > max_rank:
        return _truncated(rows.astype(np.float32) if single else rows, ridge, max_rank)
    if count >= features:
        return from_covariance(rows.T @ rows + np.diag(ridge))
    plain = from_variances(ridge)
    scale = np.sqrt(plain.diagonal)
    white = rows * scale
    inner = from_covariance(white @ white.T + np.eye(count))
    factor = inner.factor @ white
    factor *= scale
    return Precision(plain.diagonal, factor, -1, plain.log_det + inner.log_det)


def _truncated(rows: np.ndarray, ridge: np.ndarray, rank: int) -> Precision:
    """Keep the strongest directions, and spread the variance of the others over the ridge."""
    count, features = rows.shape
    scale = np.sqrt(from_variances(ridge).diagonal)
    white = rows * scale.astype(rows.dtype)
    gram = white @ white.T if count < features else white.T @ white
    # NumPy would work in double precision, and SciPy would keep other threads waiting.
    values, vectors = (part.numpy() for part in torch.linalg.eigh(torch.from_numpy(gram)))
    values = values.astype(np.float64).clip(1e-30)
    kept = values[-rank:]
    directions = vectors[:, -rank:].T
    if count < features:
        directions = directions @ white / np.sqrt(kept)[:, None]
    floor = 1 + values[:-rank].sum() / (features - rank)
    kept = np.maximum(kept + 1, floor)
    factor = np.sqrt(1 / floor - 1 / kept)[:, None] * directions * scale
    log_det = np.log(ridge).sum() + np.log(kept).sum() + (features - rank) * np.log(floor)
    return Precision(scale**2 / floor, factor, -1, log_det)


def _invert_lower(lower: np.ndarray) -> np.ndarray:
    """Invert a lower triangular matrix, block by block.

    This stays in NumPy, since calling SciPy in between makes two BLAS thread pools compete.
    """
    if len(lower) <= 48:
        return np.linalg.inv(lower)
    half = len(lower) // 2
    top = _invert_lower(lower[:half, :half])
    bottom = _invert_lower(lower[half:, half:])
    inverse = np.zeros_like(lower)
    inverse[:half, :half] = top
    inverse[half:, half:] = bottom
    inverse[half:, :half] = -bottom @ (lower[half:, :half] @ top)
    return inverse


def squared_distances(x: np.ndarray, means: np.ndarray, precisions: list[Precision]) -> np.ndarray:
    """Compute squared Mahalanobis distances `(samples, means)`.

    If there is only one precision matrix, all means share it.
    """
    centre = means.mean(0)  # keeps the expanded squares below accurate
    x, means = x - centre, means - centre
    diagonals = np.array([precision.diagonal for precision in precisions])
    distances = np.zeros((len(x), len(means)))
    if diagonals.any():
        weighted = diagonals * means
        distances += np.square(x) @ diagonals.T - 2 * x @ weighted.T + (weighted * means).sum(1)
    for k, mean in enumerate(means):
        if k < len(precisions):
            sign = precisions[k].sign
            factor = precisions[k].factor.astype(np.float64, copy=False)
            projected = x @ factor.T
        delta = projected - factor @ mean
        distances[:, k] += sign * np.einsum("ij,ij->i", delta, delta)
    return distances.clip(0)
