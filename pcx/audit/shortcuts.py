"""Artifacts as findings: those that the model relies on, and those that it ignores."""

import numpy as np

from pcx.artifacts.patterns import SEEDS, Pattern, Whitening, responses
from pcx.artifacts.screening import (
    FIDELITY_IF_UNTESTED,
    SMALLEST_CLASS,
    TOO_FEW,
    accepted,
    is_artifact,
)
from pcx.audit.features import depths_of, features, in_blocks
from pcx.audit.findings import CONTEXT, DISTINCT, SHORTCUT, UNUSED, Lead, rows_of_finding
from pcx.audit.tasks import is_classifier
from pcx.data.rows import Rows
from pcx.prototypes.matching import by_class
from pcx.run.artifacts import Artifact, Search
from pcx.store.reader import RelevanceStore

_PER_CLASS, _REFERENCE = 500, 600
# Each of these shows reliance alone. The shift does where wide margins leave no prediction to flip.
_FLIPS, _SHIFT = 0.05, 0.3
_FEW_CLOSE_CALLS = 0.95  # training accuracy


def lead_of(store: RelevanceStore, artifact: Artifact, p_value: float, rate: float) -> Lead:
    rows, name = rows_of_finding(store, artifact), store.classes.in_words(artifact.label)
    others = len(store.sample_indices) - len(
        np.unique(store.indices[store.targets == artifact.label])
    )
    if artifact.is_doubtful:
        predicate = (
            f"stand apart from all others in their {artifact.what.removesuffix(' by place')}. "
            "That may be a natural kind, or an artifact that pcx cannot imitate and test."
        )
        return Lead(DISTINCT, artifact.label, rows, predicate, p_value, len(rows) / 2)
    if np.isnan(artifact.flips):
        predicate = (
            "share a pattern that the rest lack, as an artifact would give them. Whether the "
            "model relies on it is not tested."
        )
        return Lead(SHORTCUT, artifact.label, rows, predicate, p_value, len(rows))
    is_regression = store.task_name == "regression"  # there the shift is itself the harm
    has_wide_margins = store.is_correct.mean() >= _FEW_CLOSE_CALLS
    is_felt = artifact.shift >= _SHIFT and (has_wide_margins or is_regression)
    is_used = artifact.p_effect <= rate and (artifact.flips >= _FLIPS or is_felt)
    flips = f"{max(artifact.flips, 0):.0%}"
    if is_regression:
        effect = (
            "Adding it to samples on the other side of the reference moves their output this way "
            f"by {artifact.shift:.1f} standard deviations, and {flips} of them across"
        )
    elif artifact.flips >= _FLIPS or not is_used:
        effect = f"Adding it turns {flips} of other samples into {name}"
        if not is_classifier(store):
            effect = f"Adding it makes the model find {name} in {flips} of the samples without any"
    else:
        effect = (
            f"Adding it to other samples raises the logit of {name} by {artifact.shift:.1f} "
            "standard deviations. Few training samples change their class, but new ones may"
        )
    at_stake = max(artifact.flips, 0) * others if is_used else 0
    if artifact.factor is not None:
        kind, predicate = CONTEXT, f"clearly show {artifact.what}, which is context. {effect}."
    elif is_used:
        kind, predicate = SHORTCUT, f"have {artifact.what}. {effect}."
        at_stake += len(rows)
    else:
        kind, predicate = (
            UNUSED,
            f"have {artifact.what}. The model makes little use of it. {effect}.",
        )
    return Lead(
        kind,
        artifact.label,
        rows,
        predicate,
        p_value,
        at_stake,
        None,
        artifact.flips,
        artifact.factor,
    )


def search_in_store(rows: Rows) -> Search:
    """Search the pooled features, for a run that lacks its model or its samples."""
    rng = np.random.default_rng(0)
    depths = depths_of(rows)[:-1] or depths_of(rows)
    reference = rows[np.sort(rng.permutation(len(rows))[: 2 * _REFERENCE])]
    usual = {depth: features(reference, depth) for depth in depths}
    found, searched = [], 0
    for label, members in by_class(rows.label):
        others = np.flatnonzero(reference.label != label)
        if min(len(members), len(others)) >= SMALLEST_CLASS:
            elsewhere = {depth: x[others] for depth, x in usual.items()}
            found += _in_class(rows[members], label, elsewhere, rng)
            searched += 1
    scope = "in the stored, pooled features" if searched else TOO_FEW
    return Search(found, searched * len(depths) * SEEDS, scope)


def _in_class(
    rows: Rows, label: int, elsewhere: dict[str, np.ndarray], rng: np.random.Generator
) -> list[Artifact]:
    some = rng.permutation(len(rows))[:_PER_CLASS]
    whitenings = {depth: Whitening.of(x) for depth, x in elsewhere.items()}
    views = {
        depth: (whiten(features(rows[some], depth)), whiten(elsewhere[depth]))
        for depth, whiten in whitenings.items()
    }

    def test(depth: str, pattern: Pattern) -> Artifact | None:
        # Without a transplant, a few such samples may as well be of a foreign kind.
        is_common = pattern.members.sum() >= max(SMALLEST_CLASS, 0.05 * len(some))
        if not (is_common and is_artifact(pattern.separation, FIDELITY_IF_UNTESTED)):
            return None
        parts = (whitenings[depth](features(rows[part], depth)) for part in in_blocks(rows))
        scores = np.concatenate([responses(x, pattern.direction)[:, 0] for x in parts])
        scores[some] = pattern.scores
        members = np.argsort(-scores)[: np.sum(scores > pattern.threshold)]
        return Artifact(label, rows.index[members], "a pattern", pattern.p_class)

    return accepted(views, test)
