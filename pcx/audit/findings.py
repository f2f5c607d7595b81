"""Findings over all classes, ranked, each with its samples, its concepts and a sentence."""

import html
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.preprocessing import normalize

from pcx.audit import faults
from pcx.audit.faults import Fault, Samples
from pcx.data.labels import CONTRADICTED
from pcx.prototypes.calibration import UNSCORED, measures_of
from pcx.prototypes.matching import by_class, compress
from pcx.run.fit import Fit
from pcx.run.members import group_key, members_of
from pcx.store.reader import RelevanceStore
from pcx.support.pool import Pool
from pcx.support.progress import progress_bar

MIN_SCORE = 3.0
_SHARED_FROM = 0.8  # the cosine of two prototypes
_CLEARLY_NEARER = 0.7


class Finding(NamedTuple):
    """One row of `Audit.findings`."""

    kind: str
    label: int
    class_name: str
    score: float
    size: int
    samples: np.ndarray
    concepts: list[int]
    prototypes: list[int]
    other_label: int | None
    sentence: str
    name: str = ""


@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """The findings of an audit.

    Attributes
    ----------
    findings : DataFrame
        A row for each, the most suspicious first: `kind` ("mislabelled", "shortcut", "outliers"
        or "shared strategy"), `label`, `class_name`, `score`, `size`, `samples` (data set indices,
        the most typical first), `concepts` (those that set the group apart), `prototypes` (those
        that it makes up most of), `other_label` (the likely right class, or the one that shares
        the strategy), `sentence`, and after `PCX.describe` a machine's `name` for what they show.
    """

    findings: pd.DataFrame

    def __len__(self) -> int:
        return len(self.findings)

    def _lines(self) -> list[str]:
        top = self.findings.head(10)
        lines = [
            f"{i + 1}. [{row.kind}, {row.score:.1f}] {row.sentence}" for i, row in top.iterrows()
        ]
        more = [f"... and {len(self) - 10:,} more in .findings"] if len(self) > 10 else []
        return lines + more or ["No findings: no group of samples stands out."]

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        return "".join(f"<p>{html.escape(line)}</p>" for line in self._lines())


def audit(store: RelevanceStore, fit: Fit, min_score: float, progress: bool) -> Audit:
    """All findings with at least `min_score`."""
    # A target that the labels merely contradict belongs to no class.
    classes = dict(by_class(np.where(store.labels == CONTRADICTED, CONTRADICTED, store.targets)))
    classes.pop(CONTRADICTED, None)
    centres = _Centres(store, fit, classes)
    found = list(_shared_strategies(store, fit))
    found += [
        _never_predicted(store, fit, c, r)
        for c, r in classes.items()
        if c not in fit.prototypes.mixtures_
    ]
    labels = [label for label in classes if label in fit.prototypes.mixtures_]
    jobs = ((label, *_samples(store, fit, label, classes[label])) for label in labels)
    results = Pool().map(lambda job: (*job, faults.find_faults(job[1], min_score)), jobs)
    with closing(results):
        bar = progress_bar("Auditing", progress, results, total=len(labels))
        for label, _, vectors, prototypes, class_faults in bar:
            rows = classes[label]
            for fault in class_faults:
                if fault.kind == faults.OUTLIERS:
                    fault = centres.with_likely_class(fault, label, rows)
                found.append(_describe(store, fit, label, rows, vectors, prototypes, fault))
    ranked = sorted((f for f in found if f.score >= min_score), key=lambda f: -f.score)
    ranked = [_named(finding, fit.naming.get("findings", {})) for finding in ranked]
    return Audit(pd.DataFrame(ranked, columns=Finding._fields).astype({"other_label": "Int64"}))


def _named(finding: Finding, names: dict[str, str]) -> Finding:
    name = names.get(group_key(finding.label, finding.samples), "")
    guess = f" By a machine's guess, what sets them apart is “{name}”." if name else ""
    return finding._replace(name=name, sentence=finding.sentence + guess)


def rows_of_finding(store: RelevanceStore, finding: Any) -> np.ndarray:
    """The stored rows of a finding's samples, in their order."""
    candidates = np.flatnonzero(store.targets == finding.label)
    return candidates[store.indices[candidates].searchsorted(finding.samples)]


def _samples(
    store: RelevanceStore, fit: Fit, label: int, rows: np.ndarray
) -> tuple[Samples, np.ndarray, np.ndarray]:
    vectors = store.vectors(fit.layers, rows)
    prototypes, predictions = fit.prototypes, store.predictions[rows]
    totals = store.totals(fit.layers, rows)
    labels = np.full(len(rows), label)
    match = prototypes.match(labels, vectors)
    # Misclassified samples were not fitted, so their own score is already a held-out one.
    as_labelled = prototypes.scores_at(labels, match.distance, totals)
    as_predicted = prototypes.held_out_scores_[rows]
    held_out = (predictions == label) & (as_predicted < UNSCORED)
    evidence = prototypes.scale_.standardise(labels, measures_of(match.distance, totals))[:, 1]
    strangeness = np.where(held_out, as_predicted, as_labelled)
    samples = Samples(
        label,
        compress(vectors, prototypes.power),
        _activations(store, fit.layers, rows),
        predictions,
        strangeness,
        as_predicted,
        evidence,
    )
    return samples, vectors, match.prototype


def _activations(store: RelevanceStore, layer: list[str], rows: np.ndarray) -> np.ndarray:
    return compress(normalize(store.activations(layer, rows), "l1"), 0.5)


class _Centres:
    """Each class's mean activations. Unlike relevance, they can be compared across classes."""

    def __init__(self, store: RelevanceStore, fit: Fit, classes: dict[int, np.ndarray]) -> None:
        self._store, self._layer, self._classes = store, fit.layers, classes

    @cached_property
    def _centres(self) -> np.ndarray:
        """A pass over the store, which only a group of outliers calls for."""
        return np.array([self._centre(rows) for rows in self._classes.values()])

    def _centre(self, rows: np.ndarray) -> np.ndarray:
        return _activations(self._store, self._layer, rows).mean(0)

    def with_likely_class(self, fault: Fault, label: int, rows: np.ndarray) -> Fault:
        """A group that lies clearly nearest to one other class looks mislabelled."""
        distances = np.linalg.norm(self._centres - self._centre(rows[fault.members]), axis=1)
        nearest, *others = np.argsort(distances)
        clear = others and distances[nearest] < _CLEARLY_NEARER * distances[others[0]]
        other = list(self._classes)[nearest]
        if clear and other != label:
            return fault._replace(kind=faults.MISLABELLED, other=other)
        return fault


def _describe(
    store: RelevanceStore,
    fit: Fit,
    label: int,
    rows: np.ndarray,
    vectors: np.ndarray,
    prototypes: np.ndarray,
    fault: Fault,
) -> Finding:
    members, names = fault.members, store.classes.names
    group, rest = vectors[members].mean(0), vectors[~members].mean(0)
    # Concepts that are large here and nearly absent elsewhere come first.
    contrast = (np.abs(group) - np.abs(rest)).clip(0) ** 3 / (
        np.abs(group) + np.abs(rest) + 1e-12
    ) ** 2
    if fault.kind == faults.SHORTCUT:
        contrast *= group > 0
    concepts = np.argsort(-contrast, kind="stable")[:3].tolist()
    typical = np.argsort(np.linalg.norm(vectors[members] - group, axis=1), kind="stable")
    dominated = [k for k in np.unique(prototypes).tolist() if members[prototypes == k].mean() > 0.5]
    who = f"{members.sum():,} samples of {names[label]} ({members.mean():.0%})"
    if fault.other is not None:
        sentence = f"{who} look like {names[fault.other]}, and may be mislabelled."
    elif fault.kind == faults.SHORTCUT:
        sentence = (
            f"{who} rest on {fit.notes.concept_list(concepts)}, which carry "
            f"{group[concepts].sum():.1%} of their relevance and {rest[concepts].sum():.1%} of the "
            "others'. This may be a shortcut."
        )
    else:
        sentence = (
            f"{who} resemble one another but not the rest of their class. They may be a rare "
            "kind, or show something else."
        )
    return Finding(
        fault.kind,
        label,
        names[label],
        fault.score,
        int(members.sum()),
        store.indices[rows[members][typical]],
        concepts,
        dominated,
        fault.other,
        sentence,
    )


def _never_predicted(store: RelevanceStore, fit: Fit, label: int, rows: np.ndarray) -> Finding:
    """A class without prototypes, which leaves nothing to compare its samples with."""
    names, votes = store.classes.names, np.bincount(store.predictions[rows])
    concepts = np.argsort(-np.abs(store.vectors(fit.layers, rows).mean(0)))[:3].tolist()
    sentence = (
        f"None of the {len(rows):,} samples of {names[label]} is recognised as that. The model "
        f"calls {votes.max():,} of them {names[votes.argmax()]}; they may be mislabelled."
    )
    return Finding(
        faults.MISLABELLED,
        label,
        names[label],
        6 * len(rows) / (len(rows) + 2),
        len(rows),
        store.indices[rows],
        concepts,
        [],
        int(votes.argmax()),
        sentence,
    )


def _shared_strategies(store: RelevanceStore, fit: Fit) -> Iterator[Finding]:
    """For each class, its prototype that is most like one of a later class, if very much so."""
    mixtures, names = fit.prototypes.mixtures_, store.classes.names
    each = {
        c: compress(mixtures.means(c), 1 / fit.prototypes.power).astype(np.float32)
        for c in mixtures
    }
    owners = np.array([(c, k) for c, means in each.items() for k in range(len(means))])
    means = normalize(np.vstack(list(each.values())))
    for label in mixtures:
        cosines = means[owners[:, 0] == label] @ means.T * (owners[:, 0] > label)
        prototype, place = np.unravel_index(cosines.argmax(), cosines.shape)
        cosine = float(cosines.max())
        if cosine < _SHARED_FROM:
            continue
        (other, theirs), members = owners[place].tolist(), members_of(store, fit, label)
        concepts = np.argsort(-members.means[prototype] * means[place])[:3].tolist()
        rows = members.typical(int(prototype), len(members.rows))
        sentence = (
            f"Prototype {prototype} of {names[label]} and prototype {theirs} of {names[other]} "
            f"rest on the same concepts (cosine {cosine:.2f}), mainly "
            f"{fit.notes.concept_list(concepts)}."
        )
        score = MIN_SCORE + 2 * (cosine - _SHARED_FROM)  # worth a look, but seldom a fault
        yield Finding(
            faults.SHARED,
            label,
            names[label],
            score,
            len(rows),
            store.indices[rows],
            concepts,
            [int(prototype)],
            other,
            sentence,
        )
