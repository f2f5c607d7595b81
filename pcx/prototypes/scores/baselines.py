"""The usual baselines, which read the logits or the last features."""

import numpy as np
from scipy.special import logsumexp

from pcx.data.rows import Rows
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
    """The distance to the nearest class mean, under one shared covariance (Lee et al. 2018)."""

    def fit(self, rows: Rows) -> None:
        classes, labels = np.unique(rows.label, return_inverse=True)
        self.mixture = PrototypeMixture(len(classes), "tied", max_rank=None, max_iter=0)
        self.mixture.fit(rows.features, start=labels)

    def score(self, rows: Rows) -> np.ndarray:
        return self.mixture.measure(rows.features)[0].min(1)
