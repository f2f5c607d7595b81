"""Scores of concept vectors: the rows that prototypes are fitted on, and the published scores."""

from collections.abc import Callable

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances

from pcx.data.rows import Rows
from pcx.prototypes.fitting import TrainingSet
from pcx.prototypes.matching import by_class
from pcx.prototypes.mixture import PrototypeMixture


def training_set(rows: Rows, n_classes: int, groups: np.ndarray | None = None) -> TrainingSet:
    """Rows as `ClassPrototypes` reads them. Correct predictions with some relevance are usable."""
    evidence = rows.evidence
    return TrainingSet(
        read=lambda positions: rows[positions].relevance,
        labels=rows.prediction,
        evidence=evidence,
        usable=rows.is_correct & (evidence != 0),
        groups=rows.index if groups is None else groups,
        classes=np.arange(n_classes),
    )


class PublishedScore:
    """A `measure` under one full Gaussian of the predicted class (Dreyer et al. 2024)."""

    def __init__(self, measure: Callable[[PrototypeMixture, np.ndarray], np.ndarray]) -> None:
        self.measure = measure

    def fit(self, rows: Rows) -> None:
        usable = rows[rows.is_correct & (rows.evidence != 0)]
        self.mixtures = {
            label: PrototypeMixture(1, "full", 1e-5, max_iter=0).fit(usable[members].relevance)
            for label, members in by_class(usable.prediction)
        }

    def score(self, rows: Rows) -> np.ndarray:
        scores = np.full(len(rows), np.inf)
        for label, members in by_class(rows.prediction):
            if label in self.mixtures:
                vectors = rows[members].relevance.astype(float)
                scores[members] = self.measure(self.mixtures[label], vectors)
        return scores


def euclidean_distance(mixture: PrototypeMixture, vectors: np.ndarray) -> np.ndarray:
    return euclidean_distances(vectors, mixture.means_).min(1)


def mahalanobis_distance(mixture: PrototypeMixture, vectors: np.ndarray) -> np.ndarray:
    return mixture.measure(vectors)[0].min(1)


def negative_log_likelihood(mixture: PrototypeMixture, vectors: np.ndarray) -> np.ndarray:
    return -mixture.score_samples(vectors)
