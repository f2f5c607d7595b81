"""How well numbers can be predicted from features, by a learner that has not seen the sample."""

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import scale

_WIDTHS = (0.3, 1.0, 10.0)  # of the kernel, in mean squared distances; the last is nearly linear
_RIDGES = np.logspace(-5, 1, 13)


def left_out_errors(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The leave-one-out errors of the best kernel ridge regression, shaped like `labels`.

    `labels` has a column for each output. Where one is NaN, so is its error.
    """
    is_known = ~np.isnan(labels)
    centred = np.ma.masked_invalid(labels).anom(axis=0).filled(0)
    distances = euclidean_distances(scale(features.astype(float)), squared=True)
    tried = []
    for width in _WIDTHS:
        values, vectors = np.linalg.eigh(np.exp(-distances / (width * distances.mean() or 1)))
        for ridge in _RIDGES:
            inverse = 1 / (values.clip(0) + ridge)
            weights = vectors @ (inverse[:, None] * (vectors.T @ centred))
            tried.append(weights / (np.square(vectors) @ inverse)[:, None])
    errors = np.abs(tried)
    best = (errors * is_known).sum(1).argmin(0)
    return np.where(is_known, errors[best, :, np.arange(labels.shape[1])].T, np.nan)
