"""Leads as findings: ranked, in a sentence, and with the concepts and prototypes behind them."""

import numpy as np
import pandas as pd

from pcx.audit.findings import DISTINCT, DUPLICATES, LEAK, SHORTCUT, UNUSED, Finding, Lead
from pcx.run.fit import Fit
from pcx.run.members import group_key
from pcx.run.wording import words_for
from pcx.store.reader import RelevanceStore

_READ = 500  # rows of a group, and of the rest of its class
_OF_WHOLE_SAMPLES = SHORTCUT, UNUSED, DISTINCT, DUPLICATES, LEAK


def findings_of(store: RelevanceStore, fit: Fit, leads: list[Lead]) -> pd.DataFrame:
    """The most harmful first, and among equals the surest."""
    ranked = sorted(leads, key=lambda lead: (-lead.at_stake, np.nan_to_num(lead.p_value, nan=1)))
    table = pd.DataFrame([_finding(store, fit, x) for x in ranked], columns=Finding._fields)
    return table.astype({"other_label": "Int64", "factor": "Int64", "score": float})


def _finding(store: RelevanceStore, fit: Fit, lead: Lead) -> Finding:
    of_class = np.flatnonzero(store.targets == lead.label)
    is_member, samples = np.isin(of_class, lead.rows), pd.unique(store.indices[lead.rows])
    class_name = store.classes.names[lead.label]
    name = fit.naming.get("findings", {}).get(group_key(lead.label, samples), "")
    guess = f" By a machine's guess, what sets them apart is “{name}”." if name else ""
    is_fitted = store.is_correct[of_class]
    prototypes, in_group = fit.prototype[of_class][is_fitted], is_member[is_fitted]
    return Finding(
        lead.kind,
        lead.label,
        class_name,
        100 * lead.at_stake / len(store),
        len(samples),
        samples,
        _concepts(store, fit, np.sort(lead.rows), of_class[~is_member]),
        [k for k in np.unique(prototypes).tolist() if in_group[prototypes == k].mean() > 0.5],
        lead.other_label,
        f"{_who(store, lead)} {lead.predicate}{guess}",
        name,
        float(lead.p_value),
        float(lead.effect),
        lead.factor,
        lead.rows,
    )


def _who(store: RelevanceStore, lead: Lead) -> str:
    labels = np.unique(store.targets[lead.rows])  # several only for the ranges of a regression
    everyone = store.indices[np.isin(store.targets, labels)]
    noun = words_for(store).many if store.has("samples/box") else "samples"
    if lead.kind in _OF_WHOLE_SAMPLES and noun != "samples":
        everyone, noun = np.unique(everyone), f"images with {noun}"
    share = len(lead.rows) / len(everyone)
    names = " or ".join(map(store.classes.in_words, labels.tolist()))
    percent = f"{share:.0%}" if share > 0.005 else "under 1%"
    return f"{len(lead.rows):,} of {len(everyone):,} {noun} of {names} ({percent})"


def _concepts(store: RelevanceStore, fit: Fit, group: np.ndarray, rest: np.ndarray) -> list[int]:
    """Those that speak for the class in the group, and are nearly absent from the rest."""
    inside = store.vectors(fit.layers, group[:_READ]).mean(0)
    outside = np.abs(store.vectors(fit.layers, rest[:_READ]).mean(0)) if len(rest) else 0
    contrast = (inside - outside).clip(0) ** 3 / (np.abs(inside) + outside + 1e-12) ** 2
    return np.argsort(-contrast, kind="stable")[:3].tolist()
