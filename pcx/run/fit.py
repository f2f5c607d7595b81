"""`Fit`: all that a run adds to its store."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xxhash

from pcx.data.rows import Rows
from pcx.prototypes.calibration import Calibration
from pcx.prototypes.class_prototypes import ClassPrototypes
from pcx.prototypes.duplicates import dependent_rows
from pcx.prototypes.error_model import ErrorModel
from pcx.prototypes.matching import Match
from pcx.prototypes.scores.combined import CombinedScore
from pcx.prototypes.scores.relevance import training_set
from pcx.run.artifacts import Search
from pcx.run.factors import KeptFactors
from pcx.run.held_out import Reference, errors_of
from pcx.run.notes import Notes
from pcx.run.risk import RISK_COLUMNS, risk_coverage
from pcx.run.scoring import ChosenScore
from pcx.store.classes import ClassFolder
from pcx.store.reader import RelevanceStore
from pcx.store.runs import SavedClasses
from pcx.support.pool import Pool

IN_MEMORY_VALUES = 20_000_000  # samples times concepts; larger fits keep their classes on disk
_LOW_TRUST = 0.3
logger = logging.getLogger(__name__)


class Assessment(NamedTuple):
    """How some rows fare."""

    match: Match
    prototype_scores: np.ndarray
    tests: np.ndarray
    scores: np.ndarray  # those behind the verdict


@dataclass
class Fit:
    """The prototypes, the calibrated score, and how each stored row fares as if it were new."""

    layers: list[str]
    tests: CombinedScore  # it holds the prototypes
    score: ChosenScore | None  # None where `tests` give the verdict
    training_tests: np.ndarray  # of each row, cross-fitted
    outlier_score: np.ndarray  # likewise
    calibration: Calibration
    error_model: ErrorModel
    reference: Reference
    risk_coverage: pd.DataFrame | None = None  # of the held-out samples, if they had labels
    has_groups: bool = False  # whether the user has named dependent samples
    notes: Notes = field(default_factory=Notes)
    factors: KeptFactors = field(default_factory=KeptFactors)
    naming: dict[str, Any] = field(default_factory=dict)  # see `pcx.concepts.names.naming`
    search: Search | None = None  # for artifacts, once it has been made
    seen: dict[Path, Any] = field(default_factory=dict)  # by file; see `pcx.run.saving`
    _usable: np.ndarray | None = field(default=None, init=False, repr=False)

    @classmethod
    def of(
        cls,
        store: RelevanceStore,
        layers: list[str],
        prototypes: ClassPrototypes,
        score: ChosenScore | None,
        given_groups: np.ndarray | None = None,
        pool: Pool | None = None,
        progress: bool = False,
    ) -> Self:
        """Fit and calibrate `prototypes` and `score`. `given_groups` has an entry for each row."""
        rows, folder = store.rows(layers), None
        tests = CombinedScore(prototypes, needs_prototypes=not store.fingerprint.get("task"))
        groups = dependent_rows(rows, given_groups)
        if len(store) * store.n_concepts(layers) > IN_MEMORY_VALUES:
            key = xxhash.xxh3_64(repr((store.id, layers, prototypes.get_params())).encode())
            key.update(groups.tobytes())
            folder = ClassFolder.beside(store, key.hexdigest())
        with folder or nullcontext() as files:
            training = training_set(rows, len(store.classes), groups)
            prototypes.fit_by_class(training, files, pool, progress)
        training_tests = tests.fit_tests(rows, groups)
        if score is None:
            scores = tests.combined(training_tests)
        else:
            scores = score.fit(rows, groups, prototypes.random_state or 0)
        logger.info(
            "Calibrated on %d cross-fitted training rows in %d groups; trust in each test: %s.",
            len(scores),
            len(np.unique(groups)),
            dict(zip(tests.names, tests.trust.round(2).tolist(), strict=False)),
        )
        _warn_if_uncalibrated(store, tests, score)
        error_model = ErrorModel.from_softmax(scores)
        if store.has("samples/log_odds"):
            trust, hidden = tests.trust[0], tests.hidden_error
            is_wrong = errors_of(rows)
            if store.fingerprint["target"] != "label":  # its labels may mean anything
                is_wrong[:] = np.nan
            if store.fingerprint.get("task") and (shown := np.nansum(is_wrong) / len(rows)):
                trust = shown / (shown + hidden)  # its leads say less than the errors that it shows
            error_model = ErrorModel.fitted(rows, scores, is_wrong, trust, hidden)
        return cls(
            layers,
            tests,
            score,
            training_tests,
            scores,
            Calibration("cross-fitted", scores),
            error_model,
            Reference(rows.prediction, prototypes.assignments_, training_tests),
            has_groups=given_groups is not None,
        )

    @property
    def prototypes(self) -> ClassPrototypes:
        return self.tests.prototypes

    @property
    def is_held_out(self) -> bool:
        return self.calibration.kind == "held-out"

    @property
    def prototype(self) -> np.ndarray:
        """Each row's prototype, among those of its predicted class."""
        return self.prototypes.assignments_

    def usable(self, store: RelevanceStore) -> np.ndarray:
        """The rows that prototypes are fitted on: correct predictions with some relevance."""
        if self._usable is None:  # it reads a column of the whole store, and each class asks
            self._usable = training_set(store.rows(self.layers), len(store.classes)).usable
            self._usable.flags.writeable = False
        return self._usable

    def training_p_values(self) -> np.ndarray:
        """How each stored row ranks among the others."""
        return Calibration("cross-fitted", self.outlier_score).p_values(self.outlier_score)

    def assess(self, rows: Rows, in_full: bool | None = None) -> Assessment:
        """Score new rows. By default, all tests count in full after a held-out calibration."""
        labels = rows.prediction
        match = self.prototypes.match(labels, rows.relevance)
        prototype_scores = self.prototypes.scores_at(labels, match.distance, rows.evidence)
        tests = self.tests.tests(rows, prototype_scores)
        if self.score is None:
            scores = self.tests.combined(tests, self.is_held_out if in_full is None else in_full)
        else:
            scores = self.score(rows)
        return Assessment(match, prototype_scores, tests, scores)

    def calibrate(self, rows: Rows, use_labels: bool) -> None:
        """Rank new scores among those of these held-out rows, and learn from their errors."""
        found, is_wrong = self.assess(rows, in_full=True), errors_of(rows)
        is_labelled = use_labels and not np.isnan(is_wrong).all()
        self.calibration = Calibration("held-out", found.scores)
        self.prototypes.calibration_ = Calibration("held-out", found.prototype_scores)
        self.reference = Reference(rows.prediction, found.match.prototype, found.tests)
        self.error_model, self.risk_coverage = self.error_model.rescaled(found.scores), None
        if is_labelled and rows.table.has("samples/log_odds"):
            known = ~np.isnan(is_wrong)
            fitted = ErrorModel.fitted(rows[known], found.scores[known], is_wrong[known])
            self.error_model = fitted
            self.risk_coverage = risk_coverage(fitted(rows, found.scores), is_wrong)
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
        for label in earlier.factors.labels():
            names = {k: name for (c, k), name in notes.factor_names.items() if c == label}
            if earlier._has_same(label, self, relabel[label]):
                self.factors[relabel[label]] = earlier.factors[label]
                self.notes.factor_names |= {(relabel[label], k): name for k, name in names.items()}
            elif names:
                warnings.warn(
                    f"The samples of label {relabel[label]} have changed, so the names of its "
                    f"factors are dropped: {', '.join(names.values())}. Name the new ones.",
                    stacklevel=3,
                )
        self.naming = earlier.naming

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
        """Whatever `calibrate` sets has "calibration" in its key, by which it is merged."""
        prototypes = self.prototypes
        state: dict[str, Any] = prototypes.state() | {
            "layer": self.layers[0] if len(self.layers) == 1 else self.layers,
            "has_groups": self.has_groups,
            "tests": self.tests.state(),
            "calibration": vars(self.calibration),
            "prototype_calibration": vars(prototypes.calibration_),
            "error_calibration": self.error_model.state(),
            "notes": self.notes.state(),
            "factors": self.factors.state(),
            "naming": self.naming,
            "samples": {
                "prototype": prototypes.assignments_,
                "log_likelihood": prototypes.held_out_likelihoods_,
                "prototype_score": prototypes.held_out_scores_,
                "tests": self.training_tests,
                "outlier_score": self.outlier_score,
            },
        }
        if self.search is not None:
            state["search"] = self.search.state()
        if self.score is not None:
            state["score"] = self.score.state()
        if self.reference.tests is not self.training_tests:
            state["calibration_samples"] = vars(self.reference)
        if self.risk_coverage is not None:
            table = self.risk_coverage
            state["calibration_risk"] = {name: table[name].to_numpy() for name in table}
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any], store: RelevanceStore, score: Any = None) -> Self:
        """`score` is the user's object, if the run was fitted with one.

        Format version 1 has only the prototypes' score, and one calibration.
        """
        layers, samples = store.layer_names(state["layer"]), state["samples"]
        scores, calibration = samples["outlier_score"], Calibration(**state["calibration"])
        prototypes = ClassPrototypes.from_state(state)
        prototypes.assignments_ = samples["prototype"]
        prototypes.held_out_likelihoods_ = samples["log_likelihood"]
        prototypes.held_out_scores_ = samples.get("prototype_score", scores)
        prototypes.calibration_ = Calibration(
            **state.get("prototype_calibration", vars(calibration))
        )
        tests = samples.get("tests", scores[:, None])
        fit = cls(
            layers,
            CombinedScore.from_state(state.get("tests"), prototypes),
            None,
            tests,
            scores,
            calibration,
            ErrorModel.from_softmax(calibration.scores),
            Reference(store.predictions, prototypes.assignments_, tests),
            has_groups=state.get("has_groups", False),
            notes=Notes.from_state(state["notes"]),
            factors=KeptFactors(state["factors"]),
            naming=state.get("naming", {}),
        )
        if "search" in state:
            fit.search = Search.from_state(state["search"])
        if "score" in state:
            fit.score = ChosenScore.from_state(state["score"], score, store.rows(layers))
        if "error_calibration" in state:
            fit.error_model = ErrorModel(**state["error_calibration"])
        if "calibration_samples" in state:
            fit.reference = Reference(**state["calibration_samples"])
        if "calibration_risk" in state:
            fit.risk_coverage = pd.DataFrame(state["calibration_risk"], columns=RISK_COLUMNS)
        return fit


def _warn_if_uncalibrated(
    store: RelevanceStore, tests: CombinedScore, score: ChosenScore | None
) -> None:
    remedy = "Call calibrate with held-out samples"
    if not store.has("samples/lead"):
        warnings.warn(
            f"{store.path} is of format version 1, and has only the relevance to judge by. If the "
            f"network has memorised its samples, too many new ones are flagged. {remedy}, or "
            "extract again.",
            stacklevel=5,
        )
    elif score is not None and tests.trust[0] < _LOW_TRUST:
        warnings.warn(
            f"The network seems to have memorised its training samples, so {score.title} may flag "
            f"too many new ones. {remedy}, or use the default score.",
            stacklevel=6,
        )
