"""The checks of the labels that a run's task allows, as findings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pcx.audit.discoveries import adjusted
from pcx.audit.features import depths_of
from pcx.audit.findings import MISLABELLED, MISSING, Lead
from pcx.audit.labels import best_flags, label_errors
from pcx.audit.missing import FEWEST_CONFIRMED, missing_labels
from pcx.audit.residuals import FEWEST_IN_A_RANGE, gross_errors
from pcx.audit.tasks import is_classifier
from pcx.data.classes import NO_CLASS
from pcx.data.labels import CONTRADICTED, NO_LABEL
from pcx.data.rows import Rows
from pcx.prototypes.matching import by_class
from pcx.run.fit import Fit
from pcx.run.wording import words_for
from pcx.store.reader import RelevanceStore

_FEWEST_LABELS = 30
_WHAT_IS_MISSING = {"multilabel": "labels", "detection": "annotations", "segmentation": "masks"}


@dataclass
class LabelChecks:
    """Fills its columns of `samples`, which has a row for each of the store's."""

    store: RelevanceStore
    fit: Fit
    rate: float
    groups: np.ndarray  # the rows of one are of the same sample, or of copies
    samples: pd.DataFrame
    note: Callable[[str, bool, str], None]

    def leads(self) -> Iterator[Lead]:
        task = self.store.task_name
        if task == "regression":
            yield from self._gross_errors()
        if task not in ("regression", "multilabel", "segmentation"):
            yield from self._wrong_classes()
        if task in _WHAT_IS_MISSING:
            yield from self._missing(_WHAT_IS_MISSING[task])

    def _wrong_classes(self) -> Iterator[Lead]:
        store = self.store
        rows = store.rows(self.fit.layers)[store.labels >= 0]
        are_boxes = store.task_name == "detection"
        check = "classes of boxes" if are_boxes else "labels"
        is_usable = store.fingerprint["target"] == "label" and len(rows) >= _FEWEST_LABELS
        if not (is_usable and len(np.unique(rows.label)) > 1):
            needed = f"{_FEWEST_LABELS} labelled {words_for(store).many}"
            self.note(check, False, f"That needs {needed} or more, of several classes.")
            return
        depths = depths_of(rows)[-1:] if are_boxes else depths_of(rows)  # the others are images'
        found = label_errors(rows, self.groups[rows.positions], len(store.classes), depths)
        note = ""
        if found.depth != depths[-1]:
            note = f"(at the layer {found.depth}, since later ones know them by heart)"
        elif self.fit.tests.trust[0] < 0.5:
            note = "(but a network that has memorised its labels hides most errors)"
        self.note(check, True, note)
        for column, values in zip(
            ("p_label_error", "suggested", "is_label_error"), found, strict=False
        ):
            self.samples.loc[rows.positions, column] = values
        flagged = _surest_first(found.is_error, found.p_error)
        for label, places in by_class(rows.label[flagged]):
            members = flagged[np.sort(places)]
            votes = np.bincount(found.suggested[members])
            other, p_errors = int(votes.argmax()), found.p_error[members]
            how_many = (
                ""
                if votes.max() == len(members)
                else f"other classes, {votes.max():,} of them like "
            )
            said = f"look like {how_many}{store.classes.in_words(other)}, and may be mislabelled."
            if (p_value := np.prod(1 - p_errors)) <= self.rate:
                positions = rows.positions[members]
                yield Lead(MISLABELLED, label, positions, said, p_value, p_errors.sum(), other)
        if is_classifier(store):  # a detector has no row for most of what it does not recognise
            yield from self._never_recognised(rows, found.is_error)

    def _never_recognised(self, labelled: Rows, is_error: np.ndarray) -> Iterator[Lead]:
        store = self.store
        for label, rows in by_class(store.targets):
            if store.is_correct[rows].any() or is_error[labelled.label == label].all():
                continue
            votes = np.bincount(store.predictions[rows])
            other = int(votes.argmax())
            predicate = (
                f"are never recognised as that. The model calls {votes.max():,} of them "
                f"{store.classes.in_words(other)}; they may be mislabelled."
            )
            yield Lead(MISLABELLED, label, rows, predicate, np.nan, len(rows), other)

    def _missing(self, what: str) -> Iterator[Lead]:
        store = self.store
        tested = missing_labels(store.rows(self.fit.layers), self.groups, store.task_name)
        scope = f"in {len(tested)} of {len(np.unique(store.targets))} classes"
        reason = (
            f"That needs a class that the {what} confirm in {FEWEST_CONFIRMED} samples, and "
            "mostly where the model is sure."
        )
        self.note(f"missing {what}", bool(tested), scope if tested else reason)
        p_values = adjusted(np.array([each.p_value for each in tested]), len(tested))
        for (label, rows, p_error, _), p_value in zip(tested, p_values, strict=True):
            p_error = p_error * (1 - p_value)
            # A matched box keeps what the check of its class has found.
            earlier = self.samples["p_label_error"].to_numpy()[rows]
            self.samples.loc[rows, "p_label_error"] = np.fmax(earlier, p_error)
            if not p_value <= self.rate:
                continue
            flagged = _surest_first(best_flags(p_error), p_error)
            if not len(flagged):
                continue
            self.samples.loc[rows[flagged], ["is_label_error", "suggested"]] = True, label
            is_empty = store.classes.names[label] == NO_CLASS
            predicate = (
                f"are contradicted by the {what}, though the model and their neighbours are as "
                "sure of them as of confirmed ones. "
                + (
                    "They may have a label too many."
                    if is_empty
                    else f"Their {what} may be missing."
                )
            )
            kind = MISLABELLED if is_empty else MISSING
            yield Lead(kind, label, rows[flagged], predicate, p_value, p_error[flagged].sum())

    def _gross_errors(self) -> Iterator[Lead]:
        store, residuals = self.store, self.fit.search.residuals if self.fit.search else None
        if residuals is None:
            is_labelled = (store.labels != NO_LABEL).any()
            reason = "That needs the regression's model and labels: PCX.load(path, model, (X, y))."
            self.note("labels", False, reason if is_labelled else "The regression has none.")
            return
        values, (p_values, p_error) = store.read("samples/value"), np.empty((2, len(store)))
        for _, rows in by_class(store.numbers):
            parts = residuals[rows], values[rows], store.targets[rows]
            p_values[rows], p_error[rows] = gross_errors(*parts, self.rate)
        is_done = bool(np.isfinite(p_values).any())
        reason = f"That needs {FEWEST_IN_A_RANGE} labelled samples in a range of the regression."
        self.note("labels", is_done, "(for gross errors)" if is_done else reason)
        is_wrong = store.labels == CONTRADICTED
        is_error = is_wrong & (p_values <= self.rate)
        self.samples["p_label_error"], self.samples["is_label_error"] = p_error * is_wrong, is_error
        flagged = _surest_first(is_error, -p_values)
        for label, places in by_class(store.targets[flagged]):
            rows = flagged[np.sort(places)]
            predicate = (
                f"have labels that lie up to {np.abs(residuals[rows]).max():.3g} from the "
                "prediction, far beyond the model's usual errors. They may be mislabelled."
            )
            yield Lead(MISLABELLED, label, rows, predicate, p_values[rows[0]], p_error[rows].sum())


def _surest_first(is_flagged: np.ndarray, sureness: np.ndarray) -> np.ndarray:
    flagged = np.flatnonzero(is_flagged)
    return flagged[np.argsort(-sureness[flagged], kind="stable")]
