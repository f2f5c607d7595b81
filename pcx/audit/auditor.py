"""Running every check that a run allows, and ranking what they find."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pcx.audit import foreign, shortcuts, slices, surroundings
from pcx.audit.discoveries import adjusted
from pcx.audit.duplicates import duplicate_groups
from pcx.audit.findings import DUPLICATES, LEAK, OUTLIERS, WEAK, Audit, Lead
from pcx.audit.mislabelled import LabelChecks
from pcx.audit.shared import shared_strategies
from pcx.audit.tasks import is_background, is_classifier, one_of_each_sample, why_not
from pcx.audit.wording import findings_of
from pcx.data.labels import CONTRADICTED, NO_LABEL
from pcx.data.rows import Rows
from pcx.errors import PCXError
from pcx.prototypes.matching import by_class
from pcx.run.artifacts import Artifact
from pcx.run.fit import Fit
from pcx.store.reader import RelevanceStore
from pcx.support.pool import Pool
from pcx.support.progress import progress_bar

FALSE_DISCOVERY_RATE = 0.05
NEEDS_THE_MODEL = (
    "That needs the model and its training samples: PCX.load(path, model, data), or --model and "
    "--data."
)


@dataclass
class Auditor:
    """`fit.search` holds what needed the model. Without it, `why_no_search` may say why."""

    store: RelevanceStore
    fit: Fit
    rate: float = FALSE_DISCOVERY_RATE
    progress: bool = False
    why_no_search: str | None = None
    context: list[Artifact] | None = None
    test: Rows | None = None

    def __post_init__(self) -> None:
        if not 0 < self.rate < 1:
            raise PCXError(f"false_discovery_rate must lie between 0 and 1, not {self.rate!r}.")
        store = self.store
        # A target that the labels merely contradict belongs to no class.
        self._rows = store.rows(self.fit.layers)[store.labels != CONTRADICTED]
        self._classes = dict(by_class(store.targets))
        self._checks: list[tuple[str, bool, str]] = []
        self._groups = np.unique(store.indices, return_inverse=True)[1]
        self._samples = pd.DataFrame(
            {"p_label_error": np.nan, "is_label_error": False}, index=range(len(store))
        ).assign(suggested=pd.NA, duplicate_of=pd.NA)

    def run(self) -> Audit:
        leads = [*self._artifacts(), *self._context(), *self._duplicates()]
        labels = LabelChecks(
            self.store, self.fit, self.rate, self._groups, self._samples, self._note
        )
        leads += labels.leads()
        leads += self._small_groups(leads)
        if reason := why_not(self.store, "shared strategies"):
            self._note("shared strategies", False, reason)
        else:
            leads += shared_strategies(self.store, self.fit)
        findings = findings_of(self.store, self.fit, leads)
        return Audit(
            findings.reset_index(drop=True),
            pd.DataFrame(self._checks, columns=["check", "done", "note"]),
            self._samples.astype({"suggested": "Int64", "duplicate_of": "Int64"}),
        )

    def _note(self, check: str, is_done: bool, note: str = "") -> None:
        self._checks.append((check, is_done, note))

    def _artifacts(self) -> Iterator[Lead]:
        search = self.fit.search
        if search is None:
            reason = self.why_no_search or NEEDS_THE_MODEL
            if not is_classifier(self.store):  # pooled features mix all that a sample shows
                self._note("artifacts", False, reason)
                return
            self._note("artifacts by place, and their effect", False, reason)
            search = shortcuts.search_in_store(self._rows)
        self._note("artifacts", bool(search.hypotheses), search.scope)
        yield from self._leads_of(search.artifacts, search.hypotheses)

    def _context(self) -> Iterator[Lead]:
        if self.store.has("samples/box"):
            labels = surroundings.measured_classes(self.fit)
            scope = f"in {len(labels)} of {len(self._classes)} classes"
            reason = "No class has its factors yet. Call factors(label), then audit again."
            self._note("context factors", bool(labels), scope if labels else reason)
            for label in labels:
                yield from surroundings.context_of(self.store, self.fit, label)
        elif self.context is not None:
            self._note("context factors", True, f"(the {len(self.context)} largest)")
            yield from self._leads_of(self.context, len(self.context))
        elif len(self.store.description["input_shape"]) == 3:  # only images can be named
            note = (
                NEEDS_THE_MODEL if self.fit.naming else "They need names: describe(), or --names."
            )
            self._note("context factors", False, note)

    def _leads_of(self, artifacts: list[Artifact], hypotheses: int) -> Iterator[Lead]:
        p_values = adjusted(np.array([each.p_value for each in artifacts]), hypotheses)
        for artifact, p_value in zip(artifacts, p_values, strict=True):
            if p_value <= self.rate:
                yield shortcuts.lead_of(self.store, artifact, p_value, self.rate)

    def _duplicates(self) -> Iterator[Lead]:
        store = self.store
        if not store.has("samples/sketch"):
            self._note("duplicates", False, "The run is of format version 1. Fit it again.")
            return
        indices, firsts, sample = np.unique(store.indices, return_index=True, return_inverse=True)
        sketches = store.read("samples/sketch", firsts)
        if self.test is not None:
            once = np.unique(self.test.index, return_index=True)[1]
            sketches = np.vstack([sketches, self.test[once].column("sketch")])
        scopes = ["(also of the test set)"] * (self.test is not None)
        scopes += ["(among samples with a target)"] * (len(indices) < len(store.sample_indices))
        self._note("duplicates", True, " ".join(scopes))
        groups, p_values = duplicate_groups(sketches, self.rate)
        self._groups = groups[sample]
        _, first, group, sizes = np.unique(
            groups[: len(indices)], return_index=True, return_inverse=True, return_counts=True
        )
        is_copy = (first[group] != np.arange(len(indices)))[sample]
        self._samples.loc[is_copy, "duplicate_of"] = indices[first[group]][sample][is_copy]
        labels = pd.Series(store.targets[firsts]).groupby(group)
        # The rows of other tasks follow the predictions, and cannot tell whether labels agree.
        is_mixed = (labels.transform("nunique") > 1).to_numpy()[sample] & is_classifier(store)
        is_leaked = np.isin(self._groups, groups[len(indices) :])
        claims = [
            (
                DUPLICATES,
                (sizes[group] > 1)[sample] & ~is_mixed,
                0.5,
                "have a copy with the same label." if is_classifier(store) else "have a copy.",
            ),
            (DUPLICATES, is_mixed, 1, "have a copy with another label."),
            (LEAK, is_leaked, 1, "have a copy in the test set, which flatters its results."),
        ]
        for kind, holds, weight, predicate in claims:
            for label, rows in self._classes.items():
                if len(rows := rows[holds[rows] & (store.numbers[rows] == 0)]):
                    rows = rows[np.argsort(self._groups[rows], kind="stable")]
                    p_value = min(self.rate, p_values[sample[rows]].min())
                    lead = Lead(kind, label, rows, predicate, p_value, weight * len(rows))
                    yield self._with_partner(lead) if holds is is_mixed else lead

    def _with_partner(self, lead: Lead) -> Lead:
        """Name a copy that has another label."""
        store = self.store
        is_copy = (self._groups == self._groups[lead.rows[0]]) & (store.targets != lead.label)
        row = int(is_copy.argmax())
        other = int(store.targets[row])
        name = f"sample {store.indices[row]}" if store.files is None else store.files[row]
        said = f"{lead.predicate[:-1]}, such as {name} in {store.classes.in_words(other)}."
        return lead._replace(predicate=said, other_label=other)

    def _small_groups(self, known: list[Lead]) -> list[Lead]:
        """Foreign groups and weak slices, among samples that no graver finding accounts for."""
        store, rows = self.store, self.store.rows(self.fit.layers)
        no_groups = why_not(store, "foreign groups")
        groups = foreign.ForeignGroups(self._rows) if len(self._rows) and not no_groups else None
        is_free = ~self._samples["is_label_error"].to_numpy(bool)
        if not is_classifier(store):
            is_free &= store.labels != NO_LABEL
        is_distinct = self._samples["duplicate_of"].isna().to_numpy()

        def in_class(label: int) -> tuple[list[Lead] | None, list[Lead] | None]:
            of_class = self._classes[label]
            distinct = of_class[is_distinct[of_class]]
            members = one_of_each_sample(store, distinct[store.labels[distinct] != CONTRADICTED])
            free = one_of_each_sample(store, distinct[is_free[distinct]])
            has_errors = (~store.is_correct[free]).sum() >= slices.FEWEST_ERRORS
            is_large = len(members) >= foreign.SMALLEST_CLASS and not is_background(store, label)
            return (
                list(_foreign(groups, rows[members], label)) if groups and is_large else None,
                list(_weak(rows[free], self._groups[free], label)) if has_errors else None,
            )

        with closing(Pool().map(in_class, self._classes)) as results:
            found = list(progress_bar("Auditing", self.progress, results, total=len(self._classes)))
        reasons = {
            "foreign groups": no_groups or f"No class has {foreign.SMALLEST_CLASS} samples.",
            "weak slices": "The model makes too few errors on its training samples. Fit a run on "
            "held-out samples to find some.",
        }
        leads = []
        for (check, reason), by_label in zip(
            reasons.items(), zip(*found, strict=True), strict=True
        ):
            searched = [each for each in by_label if each is not None]
            scope = (
                ""
                if len(searched) == len(found)
                else f"in {len(searched)} of {len(found)} classes (others have too few cases)"
            )
            self._note(check, bool(searched), scope if searched else reason)
            tested = [lead for each in searched for lead in each]
            p_values = adjusted(np.array([lead.p_value for lead in tested]), len(searched))
            leads += [x._replace(p_value=p) for x, p in zip(tested, p_values, strict=True)]
        return [x for x in leads if x.p_value <= self.rate and not _is_known(x, known)]


def _foreign(groups: foreign.ForeignGroups, rows: Rows, label: int) -> Iterator[Lead]:
    predicate = (
        "resemble one another but not the rest of their class. They may be a rare kind, or show "
        "something else."
    )
    for members, p_value in groups.of_class(rows):
        yield Lead(OUTLIERS, label, rows.positions[members], predicate, p_value, len(members) / 4)


def _weak(rows: Rows, groups: np.ndarray, label: int) -> Iterator[Lead]:
    if (found := slices.weakest_slice(rows, groups)) is not None:
        predicate = (
            f"are of a kind on which the model errs in {found.error_rate:.0%}, against "
            f"{found.usual_rate:.0%} on the rest."
        )
        at_stake = len(found.members) * (found.error_rate - found.usual_rate) / 2
        yield Lead(WEAK, label, rows.positions[found.members], predicate, found.p_value, at_stake)


def _is_known(lead: Lead, known: list[Lead]) -> bool:
    """Whether most of a group of outliers is in a finding that says more about it."""
    same_class = (x for x in known if x.label == lead.label and lead.kind == OUTLIERS)
    return any(np.isin(lead.rows, other.rows).mean() > 0.7 for other in same_class)
