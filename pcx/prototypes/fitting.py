"""From stored vectors to calibrated prototypes. Only the classes in work are in memory."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from sklearn.exceptions import ConvergenceWarning

from pcx.errors import DataError
from pcx.prototypes.bank import NO_PROTOTYPE, POWER, Match, PrototypeBank, by_class
from pcx.prototypes.calibration import Calibration, fit_scale, measures_of, outlier_scores
from pcx.prototypes.crossfit import FEW_SAMPLES, ClassJob, MixtureSettings, run_job
from pcx.prototypes.mixtures import Mixtures
from pcx.run.notes import Notes
from pcx.store.classes import ClassFolder
from pcx.store.reader import RelevanceStore
from pcx.support.pool import Pool
from pcx.support.progress import progress_bar

IN_MEMORY_VALUES = 20_000_000  # samples times concepts; larger fits keep their classes on disk


class Views(NamedTuple):
    """Changed views of stored samples, as `predict` sees them."""

    rows: np.ndarray  # of their samples in the store
    labels: np.ndarray
    vectors: np.ndarray
    totals: np.ndarray


@dataclass
class Fit:
    """The prototypes, and how each stored sample fares as if it were new."""

    layer: str
    bank: PrototypeBank
    calibration: Calibration
    prototype: np.ndarray  # among those of the sample's predicted class
    log_likelihood: np.ndarray  # cross-fitted, for the predicted class
    outlier_score: np.ndarray  # likewise
    notes: Notes = field(default_factory=Notes)

    def has_same(self, label: int, other: "Fit", other_label: int) -> bool:
        """Whether a class has the same prototypes in both fits."""
        if other_label not in other.bank.mixtures:
            return False
        own, theirs = self.bank.mixtures.means(label), other.bank.mixtures.means(other_label)
        return own.shape == theirs.shape and np.allclose(own, theirs, atol=1e-5)

    def notes_apply_to(self, other: "Fit") -> bool:
        """Whether every prototype with a name or a mark is the same in `other`."""
        return all(
            self.has_same(c, other, c) for c, _ in self.notes.marks | self.notes.prototype_names
        )

    def adopt_notes(self, earlier: "Fit", relabel: list[int]) -> None:
        """Take the notes of an earlier fit, but for those on prototypes that have changed."""
        notes, self.notes.concept_names = earlier.notes, earlier.notes.concept_names
        for key in notes.marks | notes.prototype_names:
            label, prototype = key
            if earlier.has_same(label, self, relabel[label]):
                said = notes.marks.get(key), notes.prototype_names.get(key)
                self.notes.set_prototype((relabel[label], prototype), *said)
            else:
                warnings.warn(
                    f"The prototypes of label {relabel[label]} have changed, so the note on its "
                    f"{notes.prototype(*key)} is dropped. Mark the new one.",
                    stacklevel=3,
                )

    def state(self) -> dict[str, Any]:
        samples = {k: getattr(self, k) for k in ("prototype", "log_likelihood", "outlier_score")}
        calibration = {"kind": self.calibration.kind, "scores": self.calibration.scores}
        return {
            "layer": self.layer,
            "calibration": calibration,
            "samples": samples,
            "notes": self.notes.state(),
        } | self.bank.state()

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        bank, calibration = PrototypeBank.from_state(state), Calibration(**state["calibration"])
        return cls(
            state["layer"],
            bank,
            calibration,
            **state["samples"],
            notes=Notes.from_state(state["notes"]),
        )


def usable(store: RelevanceStore, layer: str) -> np.ndarray:
    """The rows that prototypes are fitted on: correct predictions with some relevance."""
    return (store.targets == store.predictions) & (store.totals(layer) != 0)


def fit_prototypes(
    store: RelevanceStore,
    layer: str,
    settings: list[MixtureSettings],
    power: float = POWER,
    views: Views | None = None,
    progress: bool = False,
    pool: Pool | None = None,
) -> tuple[Fit, np.ndarray]:
    """The fit, calibrated by cross-fitting, and the cross-fitted outlier scores of `views`."""
    classes, count = _Classes(store, layer, power, views), len(store)
    held_out, totals = Match.none(len(classes.labels)), np.zeros(len(classes.labels))
    prototype = np.full(len(totals), NO_PROTOTYPE)
    variances: list[float] = []
    states: Any = {}
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=ConvergenceWarning))
        if count * store.n_concepts(layer) > IN_MEMORY_VALUES:
            key = xxhash.xxh3_64(repr((store.id, layer, settings, power)).encode())
            key.update(b"" if views is None else views.vectors.tobytes())
            states = stack.enter_context(ClassFolder.beside(store, key.hexdigest()))
        bar = stack.enter_context(
            progress_bar("Fitting classes", progress, total=len(classes.rows))
        )
        # Small classes come last, since they borrow the variance of the others.
        for small in (False, True):
            own = {
                c: settings[c] for c in classes.rows if (classes.sizes[c] < FEW_SAMPLES) == small
            }
            if small and any(variances):
                ridge = 2 * float(np.mean(np.sort(variances)))
                own |= {
                    c: r._replace(reg_covar=ridge) for c, r in own.items() if r.reg_covar == "auto"
                }
            results: Any = _results(classes, own, states, pool or Pool())
            for label, found in stack.enter_context(closing(results)):
                rows = classes.rows[label]
                held_out.distance[rows] = found["distance"]
                held_out.log_likelihood[rows] = found["log_likelihood"]
                prototype[rows], totals[rows] = found["prototype"], found["totals"]
                variances += [] if small else [found["variance"]]
                bar.update()
    labels, measures = classes.labels, measures_of(held_out.distance, totals)
    known = classes.sizes[store.predictions] > 0
    scale, standardised = fit_scale(
        store.predictions, np.where(known[:, None], measures[:count], np.nan), len(store.classes)
    )
    bank, scores = PrototypeBank(Mixtures(states), scale, power), outlier_scores(standardised)
    calibration = Calibration("cross-fitted", scores)
    fit = Fit(layer, bank, calibration, prototype[:count], held_out.log_likelihood[:count], scores)
    return fit, bank.scores(labels[count:], held_out.distance[count:], totals[count:])


class _Classes:
    """The stored samples, and after them any views, by predicted class."""

    def __init__(
        self, store: RelevanceStore, layer: str, power: float, views: Views | None
    ) -> None:
        self.store, self.layer, self.power, self.views = store, layer, power, views
        self.used = usable(store, layer)
        if not self.used.any():
            raise DataError(
                "No sample is both predicted correctly and has relevance at this layer, so there "
                "is nothing to fit. Check the labels (classes=) and the layer (pcx.check)."
            )
        self.labels = store.predictions if views is None else np.r_[store.predictions, views.labels]
        self.sizes = np.bincount(store.predictions[self.used], minlength=len(store.classes))
        self.rows = {label: rows for label, rows in by_class(self.labels) if self.sizes[label]}

    def job(self, label: int, settings: MixtureSettings) -> ClassJob:
        rows, count = self.rows[label], len(self.store)
        origins = own = rows[rows < count]
        vectors, totals = self.store.as_predicted(self.layer, own)
        if (views := self.views) is not None:
            extra = rows[rows >= count] - count
            origins, totals = np.r_[own, views.rows[extra]], np.r_[totals, views.totals[extra]]
            vectors = np.vstack([vectors, views.vectors[extra]])
        fitted = own[self.used[own]]
        members = np.where(np.isin(origins, fitted), fitted.searchsorted(origins), -1)
        return ClassJob(
            settings, self.power, vectors, totals, np.flatnonzero(self.used[own]), members
        )


def _results(
    classes: _Classes, settings: dict[int, MixtureSettings], states: Any, pool: Pool
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each class's results for its samples. Its mixture goes into `states`."""
    on_disk, todo = isinstance(states, ClassFolder), []
    for label in settings:
        if on_disk and (samples := states.finished(label)):
            yield label, samples
        else:
            todo.append(label)
    jobs = (classes.job(label, settings[label]) for label in todo)
    with closing(pool.map(run_job, jobs)) as fitted:  # type: ignore[type-var]
        for label, (mixture, samples) in zip(todo, fitted, strict=False):
            if on_disk:
                states.add(label, mixture, samples)
            else:
                states[str(label)] = mixture
            yield label, samples
