"""The paper's scores for prototypes, on arrays. All are in percent, and higher is better."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize

from pcx.evaluation.metrics import ood_metrics
from pcx.prototypes.mixture import PrototypeMixture

_PARTS = 10


def fit_mixture(vectors: np.ndarray, count: int, seed: int) -> PrototypeMixture:
    return PrototypeMixture(min(count, len(vectors)), random_state=seed, max_iter=0).fit(vectors)


def sparseness(means: np.ndarray) -> float:
    """Compute one minus the cosine between a prototype's absolute values and a vector of ones."""
    return float(100 * (1 - np.abs(normalize(means)).sum(1) / np.sqrt(means.shape[1])).mean())


def stability(vectors: np.ndarray, count: int, seed: int) -> float:
    """Compute the cosine of matched prototypes between different tenths of a class.

    It is NaN if the class has too few samples.
    """
    if len(vectors) < _PARTS * count:
        return np.nan
    parts = np.array_split(np.random.default_rng(seed).permutation(vectors), _PARTS)
    means = np.vstack([fit_mixture(part, count, seed).means_ for part in parts])
    cosines = cosine_similarity(means).reshape(_PARTS, count, _PARTS, count)
    matched = []
    for first, second in combinations(range(_PARTS), 2):
        block = cosines[first, :, second]
        matched.append(block[linear_sum_assignment(block, maximize=True)].mean())
    return float(100 * np.mean(matched))


def coverage_and_outliers(
    vectors: np.ndarray, labels: np.ndarray, known: Sequence[int], foreign: Sequence[int], seed: int
) -> tuple[float, float]:
    """Pool the classes `known` as strategies of one class, and fit every second sample of them.

    Coverage is the share of the other samples whose prototype is matched to their class. Outlier
    detection is the AUROC of the likelihood against the classes `foreign`; NaN without any.
    """
    rows = np.flatnonzero(np.isin(labels, known))
    fitting, scoring = rows[::2], rows[1::2]
    mixture = fit_mixture(vectors[fitting], len(known), seed)
    densities = mixture.measure(vectors[scoring])[1]
    counts = np.zeros((len(known), len(known)))
    classes = np.searchsorted(np.sort(known), labels[scoring])
    np.add.at(counts, (densities.argmax(1), classes), 1)
    overlap = counts / np.sqrt(np.outer(counts.sum(1), counts.sum(0))).clip(1)
    coverage = 100 * counts[linear_sum_assignment(overlap, maximize=True)].sum() / len(scoring)
    if not len(foreign):
        return coverage, np.nan
    outside = mixture.score_samples(vectors[np.isin(labels, foreign)])
    return coverage, ood_metrics(-mixture.combine(densities)[0], -outside)["auroc"]
