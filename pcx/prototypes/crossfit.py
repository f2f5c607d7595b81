"""One class's mixture, and scores for its samples from mixtures that have not seen them."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.cluster import KMeans

from pcx.prototypes.matching import Match, compress
from pcx.prototypes.mixture import PrototypeMixture
from pcx.prototypes.selection import count_distinct
from pcx.prototypes.strategies import choose_groups

FEW_SAMPLES = 5  # a class with fewer borrows its spread from the other classes
_SAMPLES_EACH = 3  # the fewest samples, on average, behind a prototype that was asked for
_LARGE = 500


class MixtureSettings(NamedTuple):
    """How to fit one class. `prototypes` None chooses the number of prototypes."""

    prototypes: int | None = None
    covariance_type: str = "tied"
    reg_covar: float | str = "auto"
    seed: int = 0


class ClassJob(NamedTuple):
    """All that is needed to fit one class, wherever that happens."""

    settings: MixtureSettings
    power: float
    vectors: np.ndarray  # of everything that is predicted as the class
    usable: np.ndarray  # a mask of those to fit on
    groups: np.ndarray  # vectors of one group are held out together


def run_job(job: ClassJob) -> tuple[dict[str, Any], dict[str, Any]]:
    """The mixture, and the results for each row, as plain values."""
    points = compress(job.vectors, job.power)
    mixture, held_out = fit_class(job.settings, points, job.usable, job.groups, job.power)
    return mixture.state(), {
        "prototype": mixture.measure(points)[1].argmax(1),
        "distance": held_out.distance,
        "log_likelihood": held_out.log_likelihood,
        "variance": points[job.usable].var(0).mean(),
    }


def folds_of(groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """A random fold for each sample, which is the same within a group."""
    names, group = np.unique(groups, return_inverse=True)
    return (np.random.default_rng(seed).permutation(len(names)) % folds)[group]


def fit_class(
    settings: MixtureSettings,
    points: np.ndarray,
    usable: np.ndarray,
    groups: np.ndarray,
    power: float,
) -> tuple[PrototypeMixture, Match]:
    """Fit the usable points, and match each point to a mixture that has not seen its group.

    Prototypes are numbered from the most to the least common.
    """
    vectors = points[usable]
    start = choose_groups(vectors, power, settings.seed) if settings.prototypes is None else None
    if start is None and len(vectors) > _LARGE and settings.reg_covar == "auto":
        start = _k_means(settings, vectors)  # one sample hardly moves them, so all folds share them
    mixture = _by_weight(_fit(settings, vectors, start))
    match = Match.none(len(points))
    was_seen = np.isin(groups, groups[usable])
    if not was_seen.all():
        match.fill(np.flatnonzero(~was_seen), mixture, points[~was_seen])
    # Large classes lose little by leaving out more at a time.
    folds = 10 if len(vectors) < 300 else 5
    fold = np.full(len(points), -1)
    fold[was_seen] = folds_of(groups[was_seen], folds, settings.seed)
    for number in range(folds):
        rows, kept = np.flatnonzero(fold == number), fold[usable] != number
        if rows.size and kept.any():
            rest = _fit(settings, vectors[kept], None if start is None else start[kept])
            match.fill(rows, rest, points[rows])
    return mixture, match


def _count(settings: MixtureSettings, vectors: np.ndarray) -> int:
    return max(1, min(settings.prototypes or 1, count_distinct(vectors) // _SAMPLES_EACH))


def _k_means(settings: MixtureSettings, vectors: np.ndarray) -> np.ndarray:
    return (
        KMeans(_count(settings, vectors), n_init=1, random_state=settings.seed).fit(vectors).labels_
    )


def _fit(
    settings: MixtureSettings, vectors: np.ndarray, start: np.ndarray | None
) -> PrototypeMixture:
    if start is not None:
        groups, start = np.unique(start, return_inverse=True)
        count = len(groups)
    else:
        count = _count(settings, vectors)
    # Under the default ridge the groups are kept as found: EM in the full space hardly moves them.
    steps = 0 if settings.reg_covar == "auto" else 100
    mixture = PrototypeMixture(
        count, settings.covariance_type, settings.reg_covar, settings.seed, max_iter=steps
    )
    return mixture.fit(vectors, start=start)


def _by_weight(mixture: PrototypeMixture) -> PrototypeMixture:
    order = np.argsort(-mixture.weights_, kind="stable")
    mixture.weights_, mixture.means_ = mixture.weights_[order], mixture.means_[order]
    if mixture.covariance_type != "tied":
        mixture.precision_factors_ = [mixture.precision_factors_[k] for k in order]
    return mixture
