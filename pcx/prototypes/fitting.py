"""The mixtures of all classes. Only the classes in work are in memory."""

import warnings
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any, NamedTuple, Protocol

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from pcx.errors import DataError
from pcx.prototypes.crossfit import FEW_SAMPLES, ClassJob, MixtureSettings, run_job
from pcx.prototypes.matching import NO_PROTOTYPE, Match, by_class
from pcx.support.pool import Pool
from pcx.support.progress import progress_bar

State = dict[str, Any]


class TrainingSet(NamedTuple):
    """Vectors that are read when they are needed, and an entry for each in the arrays."""

    read: Callable[[np.ndarray], np.ndarray]
    labels: np.ndarray  # positions in `classes`
    evidence: np.ndarray
    usable: np.ndarray  # the others are scored, but do not shape the prototypes
    groups: np.ndarray  # samples of one group are held out together
    classes: np.ndarray


class ClassFiles(Protocol):
    """Keeps finished classes out of memory, and through an interruption."""

    def finished(self, label: int) -> State | None:
        """A class's results for its samples, if it has been added."""

    def add(self, label: int, mixture: State, samples: State) -> object:
        """Keep a class."""

    def mixtures(self) -> Mapping[str, State]:
        """The mixtures of the classes, by label."""


class FittedClasses(NamedTuple):
    states: Mapping[str, State]  # each class's mixture
    prototype: np.ndarray  # of each sample
    held_out: Match  # of each sample, from a mixture that was fitted without it


def fit_classes(
    training: TrainingSet,
    settings: list[MixtureSettings],
    power: float,
    files: ClassFiles | None,
    pool: Pool,
    progress: bool,
) -> FittedClasses:
    """Fit every class that has usable samples. `settings` is by label."""
    if not training.usable.any():
        raise DataError(
            "No sample is both predicted correctly and has relevance at this layer, so there "
            "is nothing to fit. Check the labels (classes=) and the layer (pcx.check)."
        )
    sizes = np.bincount(training.labels[training.usable], minlength=len(settings))
    class_rows = {label: rows for label, rows in by_class(training.labels) if sizes[label]}
    prototype = np.full(len(training.labels), NO_PROTOTYPE)
    held_out = Match.none(len(training.labels))
    states: dict[str, State] = {}

    def job(label: int, ridge: float | None) -> ClassJob:
        rows, chosen = class_rows[label], settings[label]
        if ridge and chosen.reg_covar == "auto":
            chosen = chosen._replace(reg_covar=ridge)
        vectors = training.read(rows)
        return ClassJob(chosen, power, vectors, training.usable[rows], training.groups[rows])

    def results(labels: list[int], ridge: float | None) -> Generator[tuple[int, State]]:
        finished = {label: None if files is None else files.finished(label) for label in labels}
        yield from ((label, samples) for label, samples in finished.items() if samples)
        waiting = [label for label in labels if not finished[label]]
        with closing(pool.map(run_job, (job(label, ridge) for label in waiting))) as fitted:
            for label, (mixture, samples) in zip(waiting, fitted, strict=False):
                if files is None:
                    states[str(label)] = mixture
                else:
                    files.add(label, mixture, samples)
                yield label, samples

    def fit(labels: list[int], ridge: float | None) -> list[float]:
        variances = []
        with closing(results(labels, ridge)) as classes:
            for label, samples in classes:
                rows = class_rows[label]
                prototype[rows] = samples["prototype"]
                held_out.distance[rows] = samples["distance"]
                held_out.log_likelihood[rows] = samples["log_likelihood"]
                variances.append(samples["variance"])
                bar.update()
        return variances

    bar = progress_bar("Fitting classes", progress, total=len(class_rows))
    with bar, warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        # Small classes come last, since they borrow the variance of the others.
        variances = fit([label for label in class_rows if sizes[label] >= FEW_SAMPLES], None)
        ridge = 2 * float(np.mean(np.sort(variances))) if variances else None
        fit([label for label in class_rows if sizes[label] < FEW_SAMPLES], ridge)
    return FittedClasses(states if files is None else files.mixtures(), prototype, held_out)
