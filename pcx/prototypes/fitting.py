"""From stored vectors to calibrated prototypes, one class at a time."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from threadpoolctl import threadpool_limits

from pcx.errors import DataError
from pcx.progress import progress_bar
from pcx.prototypes.bank import NO_PROTOTYPE, POWER, Match, PrototypeBank, by_class, compress
from pcx.prototypes.calibration import Calibration, fit_scale, measures_of, outlier_scores
from pcx.prototypes.crossfit import FEW_SAMPLES, Recipe, fit_class
from pcx.prototypes.notes import Notes
from pcx.store.reader import RelevanceStore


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

    def notes_apply_to(self, other: "Fit") -> bool:
        """Whether every prototype with a name or a mark is the same in `other`."""
        labels = {label for label, _ in self.notes.marks | self.notes.prototype_names}
        pairs = ((self.bank.mixtures[c].means_, other.bank.mixtures[c].means_) for c in labels)
        return all(a.shape == b.shape and np.allclose(a, b) for a, b in pairs)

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
    recipes: list[Recipe],
    power: float = POWER,
    views: Views | None = None,
    progress: bool = False,
) -> tuple[Fit, np.ndarray]:
    """The fit, calibrated by cross-fitting, and the cross-fitted outlier scores of `views`."""
    used, mixtures = usable(store, layer), {}
    if not used.any():
        raise DataError(
            "No sample is both predicted correctly and has relevance at this layer, so there is "
            "nothing to fit. Check the labels (classes=) and the layer (pcx.check)."
        )
    count = len(store)
    labels = store.predictions if views is None else np.r_[store.predictions, views.labels]
    origins = np.arange(count) if views is None else np.r_[np.arange(count), views.rows]
    held_out, totals = Match.none(len(labels)), np.zeros(len(labels))
    prototype = np.full(count, NO_PROTOTYPE)
    sizes = np.bincount(store.predictions[used], minlength=len(store.classes))
    # Small classes come last, since they borrow the variance of the others.
    classes = sorted(by_class(labels), key=lambda item: sizes[item[0]] < FEW_SAMPLES)
    variances: list[float] = []
    # k-means on a class is too small a job for threads, and would compete with those of BLAS.
    with threadpool_limits(1, "openmp"):
        for label, rows in progress_bar("Fitting classes", progress, classes):
            if not sizes[label]:
                continue
            own = rows[rows < count]
            queries, totals[own] = store.as_predicted(layer, own)
            if views is not None:
                extra = rows[rows >= count] - count
                queries = np.vstack([queries, views.vectors[extra]])
                totals[extra + count] = views.totals[extra]
            queries = compress(queries, power)
            fitted, vectors = own[used[own]], queries[: len(own)][used[own]]
            recipe = recipes[label]
            if sizes[label] >= FEW_SAMPLES:
                variances.append(vectors.var(0).mean())
            elif recipe.reg_covar == "auto" and any(variances):
                recipe = recipe._replace(reg_covar=2 * float(np.mean(variances)))
            members = np.where(
                np.isin(origins[rows], fitted), fitted.searchsorted(origins[rows]), -1
            )
            mixtures[label], match = fit_class(recipe, vectors, queries, members)
            held_out.distance[rows], held_out.log_likelihood[rows] = match[1:]
            prototype[own] = mixtures[label].measure(queries[: len(own)])[1].argmax(1)
    measures = measures_of(held_out.distance, totals)
    known = sizes[store.predictions] > 0
    scale, standardised = fit_scale(
        store.predictions, np.where(known[:, None], measures[:count], np.nan), len(store.classes)
    )
    bank, scores = (
        PrototypeBank(dict(sorted(mixtures.items())), scale, power),
        outlier_scores(standardised),
    )
    calibration = Calibration("cross-fitted", scores)
    fit = Fit(layer, bank, calibration, prototype, held_out.log_likelihood[:count], scores)
    return fit, bank.scores(labels[count:], held_out.distance[count:], totals[count:])
