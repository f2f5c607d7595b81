"""`Fit`: all that a run adds to its store."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from pcx.data.rows import Rows
from pcx.prototypes.calibration import Calibration
from pcx.prototypes.class_prototypes import ClassPrototypes
from pcx.prototypes.scores.relevance import training_set
from pcx.run.notes import Notes
from pcx.run.scoring import ChosenScore
from pcx.store.classes import ClassFolder
from pcx.store.reader import RelevanceStore
from pcx.store.runs import SavedClasses
from pcx.support.pool import Pool

IN_MEMORY_VALUES = 20_000_000  # samples times concepts; larger fits keep their classes on disk
logger = logging.getLogger(__name__)


@dataclass
class Fit:
    """The prototypes, the calibrated score, and how each stored row fares as if it were new."""

    layers: list[str]
    prototypes: ClassPrototypes
    score: ChosenScore | None  # None where the prototypes' own score gives the verdict
    calibration: Calibration
    outlier_score: np.ndarray  # of each row, cross-fitted
    notes: Notes = field(default_factory=Notes)
    seen: dict[Path, Any] = field(default_factory=dict)  # by file; see `pcx.run.saving`

    @classmethod
    def of(
        cls,
        store: RelevanceStore,
        layers: list[str],
        prototypes: ClassPrototypes,
        score: ChosenScore | None,
        pool: Pool | None = None,
        progress: bool = False,
    ) -> Self:
        """Fit and calibrate `prototypes` and `score`."""
        rows, folder = store.rows(layers), None
        if len(store) * store.n_concepts(layers) > IN_MEMORY_VALUES:
            settings = repr((store.id, layers, prototypes.get_params()))
            folder = ClassFolder.beside(store, xxhash.xxh3_64_hexdigest(settings.encode()))
        with folder or nullcontext() as files:
            prototypes.fit_by_class(training_set(rows, len(store.classes)), files, pool, progress)
        scores = prototypes.held_out_scores_
        if score is not None:
            scores = score.fit(rows, rows.index, prototypes.random_state or 0)
        logger.info("Calibrated on %d cross-fitted training rows.", len(scores))
        return cls(layers, prototypes, score, Calibration("cross-fitted", scores), scores)

    @property
    def prototype(self) -> np.ndarray:
        """Each row's prototype, among those of its predicted class."""
        return self.prototypes.assignments_

    def usable(self, store: RelevanceStore) -> np.ndarray:
        """The rows that prototypes are fitted on: correct predictions with some relevance."""
        return training_set(store.rows(self.layers), len(store.classes)).usable

    def calibrate(self, rows: Rows) -> None:
        """Rank new scores among those of these held-out rows."""
        rows = rows[rows.prediction >= 0]
        scores = -self.prototypes.score_samples(rows.relevance, rows.prediction, rows.evidence)
        self.prototypes.calibration_ = self.calibration = Calibration("held-out", scores)
        if self.score is not None:
            self.calibration = Calibration("held-out", self.score(rows))
        logger.info("Calibrated on %d held-out rows.", len(rows))

    def adopt_notes(self, earlier: "Fit", relabel: list[int]) -> None:
        """Take the notes of an earlier fit, but for those on prototypes that have changed."""
        notes, self.seen = earlier.notes, dict(earlier.seen)
        self.notes.concept_names = notes.concept_names
        for key in notes.marks | notes.prototype_names:
            label, prototype = key
            if earlier._has_same(label, self, relabel[label]):
                mark, name = notes.marks.get(key), notes.prototype_names.get(key)
                self.notes.set_prototype((relabel[label], prototype), mark, name)
            else:
                warnings.warn(
                    f"The prototypes of label {relabel[label]} have changed, so the note on its "
                    f"{notes.prototype(*key)} is dropped. Mark the new one.",
                    stacklevel=3,
                )

    def _has_same(self, label: int, other: "Fit", other_label: int) -> bool:
        if other_label not in other.prototypes.mixtures_:
            return False
        means = self.prototypes.mixtures_.means(label)
        other_means = other.prototypes.mixtures_.means(other_label)
        return means.shape == other_means.shape and np.allclose(means, other_means, atol=1e-5)

    @contextmanager
    def moving_to(self, path: Path) -> Iterator[None]:
        """Around saving: the run file takes the place of a fit's folder, unless saving fails."""
        mixtures = self.prototypes.mixtures_
        folder = mixtures.states if isinstance(mixtures.states, ClassFolder) else None
        try:
            yield
        except BaseException:
            if folder is not None:
                folder.keep()
            raise
        if folder is not None:
            mixtures.read_from(SavedClasses(path))

    def state(self) -> dict[str, Any]:
        prototypes = self.prototypes
        state: dict[str, Any] = prototypes.state() | {
            "layer": self.layers[0] if len(self.layers) == 1 else self.layers,
            "calibration": vars(self.calibration),
            "notes": self.notes.state(),
            "samples": {
                "prototype": prototypes.assignments_,
                "log_likelihood": prototypes.held_out_likelihoods_,
                "outlier_score": self.outlier_score,
            },
        }
        if self.score is not None:
            state["score"] = self.score.state()
            state["prototype_calibration"] = vars(prototypes.calibration_)
            state["samples"]["prototype_score"] = prototypes.held_out_scores_
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any], store: RelevanceStore, score: Any = None) -> Self:
        """`score` is the user's object, if the run was fitted with one."""
        layers, samples = store.layer_names(state["layer"]), state["samples"]
        prototypes = ClassPrototypes.from_state(state)
        prototypes.assignments_ = samples["prototype"]
        prototypes.held_out_likelihoods_ = samples["log_likelihood"]
        prototypes.held_out_scores_ = samples.get("prototype_score", samples["outlier_score"])
        calibration = state["calibration"]
        prototypes.calibration_ = Calibration(**state.get("prototype_calibration", calibration))
        chosen = None
        if "score" in state:
            chosen = ChosenScore.from_state(state["score"], score, store.rows(layers))
        notes = Notes.from_state(state["notes"])
        scores = samples["outlier_score"]
        return cls(layers, prototypes, chosen, Calibration(**calibration), scores, notes)
