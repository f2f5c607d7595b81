"""The usual baselines, which read the logits or the last features."""

import numpy as np
from scipy.special import logsumexp
from sklearn.preprocessing import normalize

from pcx.data.rows import Rows
from pcx.errors import ModelError
from pcx.prototypes.mixture import PrototypeMixture


class MaxSoftmax:
    """The log-odds against the prediction: MSP's order, without its ties at a probability of 1."""

    def fit(self, rows: Rows) -> None:
        pass

    def score(self, rows: Rows) -> np.ndarray:
        logits = np.sort(rows.logits.astype(float), axis=1)
        return logsumexp(logits[:, :-1], axis=1) - logits[:, -1]


class Energy:
    """Minus the log-sum-exp of the logits (Liu et al. 2020)."""

    def fit(self, rows: Rows) -> None:
        pass

    def score(self, rows: Rows) -> np.ndarray:
        return -logsumexp(rows.logits.astype(float), axis=1)


class Mahalanobis:
    """The distance to the nearest class mean, under one shared covariance (Lee et al. 2018).

    `normalised` features of unit length give Mahalanobis++ (Müller and Hein 2025). `relative` takes
    off the distance to one Gaussian of all samples, as in RMDS (Ren et al. 2021).
    """

    def __init__(self, normalised: bool = False, relative: bool = False) -> None:
        self.normalised, self.relative = normalised, relative

    def fit(self, rows: Rows) -> None:
        features = self._features(rows)
        classes, labels = np.unique(rows.label, return_inverse=True)
        self.by_class = PrototypeMixture(len(classes), "tied", max_rank=None, max_iter=0)
        self.by_class.fit(features, start=labels)
        if self.relative:
            self.overall = PrototypeMixture(1, "tied", max_rank=None, max_iter=0).fit(features)

    def score(self, rows: Rows) -> np.ndarray:
        features = self._features(rows)
        distances = self.by_class.measure(features)[0].min(1)
        return distances - self.overall.measure(features)[0][:, 0] if self.relative else distances

    def _features(self, rows: Rows) -> np.ndarray:
        return normalize(rows.features) if self.normalised else rows.features


class Scale:
    """The energy after features are scaled by how concentrated they are (Xu et al. 2024).

    The default `percentile` is pytorch-ood's, so that the name means one score in both libraries.
    """

    def __init__(self, percentile: float = 0.65) -> None:
        self.percentile = percentile

    def fit(self, rows: Rows) -> None:
        head = rows.head()
        if head is None:
            raise ModelError("SCALE needs a model that ends in one dense layer. Leave it out.")
        self.weight, self.bias = head

    def score(self, rows: Rows) -> np.ndarray:
        features = rows.features.astype(float)
        width = features.shape[1]
        largest = np.sort(features, axis=1)[:, min(round(width * self.percentile), width - 1) :]
        ratio = features.sum(1) / np.where(largest.sum(1) == 0, 1, largest.sum(1))
        scaled = features * np.exp(ratio.clip(-50, 50))[:, None]
        return -logsumexp(scaled @ self.weight.T + self.bias, axis=1)
