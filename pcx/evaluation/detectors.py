"""Detectors that work on one stored pass. Each returns scores that are higher for OOD samples."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.special import logsumexp
from sklearn.metrics.pairwise import euclidean_distances
from torch import nn

from pcx.prototypes.bank import PrototypeBank, by_class
from pcx.prototypes.calibration import UNSCORED
from pcx.prototypes.crossfit import MixtureSettings
from pcx.prototypes.fitting import fit_prototypes, usable
from pcx.prototypes.mixture import PrototypeMixture
from pcx.store.reader import RelevanceStore

Scorer = Callable[[RelevanceStore], np.ndarray]


class Training:
    """What detectors are fitted on. `head` maps the stored features to the logits, if any does."""

    def __init__(self, store: RelevanceStore, head: nn.Linear | None) -> None:
        self.store, self.head = store, head

    @cached_property
    def published(self) -> dict[int, PrototypeMixture]:
        """One full Gaussian for each class, on its correctly predicted samples."""
        rows = np.flatnonzero(usable(self.store, self.store.layers[0]))
        return {
            label: PrototypeMixture(1, "full", 1e-5, max_iter=0).fit(
                self.store.vectors(rows=rows[own])
            )
            for label, own in by_class(self.store.targets[rows])
        }


def default_score(training: Training) -> Scorer:
    store = training.store
    bank: PrototypeBank = fit_prototypes(
        store, store.layers[0], [MixtureSettings()] * len(store.classes)
    )[0].bank

    def score(new: RelevanceStore) -> np.ndarray:
        distances = bank.match(new.predictions, new.vectors()).distance
        return bank.scores(new.predictions, distances, new.totals())

    return score


def _published(
    measure: Callable[[PrototypeMixture, np.ndarray], np.ndarray],
) -> Callable[[Training], Scorer]:
    """A sample is compared with its predicted class only."""

    def score(training: Training, new: RelevanceStore) -> np.ndarray:
        scores = np.full(len(new), UNSCORED)
        for label, rows in by_class(new.predictions):
            if label in training.published:
                scores[rows] = measure(
                    training.published[label], new.vectors(rows=rows).astype(float)
                )
        return scores

    return lambda training: lambda new: score(training, new)


def max_softmax(new: RelevanceStore) -> np.ndarray:
    """The log-odds against the prediction: MSP's order, without its ties at a probability of 1."""
    logits = np.sort(new.outputs("logits").astype(float), axis=1)
    return logsumexp(logits[:, :-1], axis=1) - logits[:, -1]


def energy(new: RelevanceStore) -> np.ndarray:
    return -logsumexp(new.outputs("logits").astype(float), axis=1)


def mahalanobis(training: Training) -> Scorer:
    """To the nearest class mean of the last features, under one shared, regularised covariance."""
    present, labels = np.unique(training.store.targets, return_inverse=True)
    mixture = PrototypeMixture(len(present), "tied", max_rank=None, max_iter=0)
    mixture.fit(training.store.outputs("features"), start=labels)
    return lambda new: mixture.measure(new.outputs("features"))[0].min(1)


BUILT_IN: dict[str, Callable[[Training], Scorer]] = {
    "pcx": default_score,
    "PCX-E": _published(lambda mixture, x: euclidean_distances(x, mixture.means_).min(1)),
    "PCX-MD": _published(lambda mixture, x: mixture.measure(x)[0].min(1)),
    "PCX-GMM": _published(lambda mixture, x: -mixture.score_samples(x)),
    "MSP": lambda _: max_softmax,
    "Energy": lambda _: energy,
    "Mahalanobis": mahalanobis,
}
