"""Finding planted artifacts, and removing them from the audit's own finding.

All effects here are measured with the true artifact on test images, which pcx never sees: the rise
in the share of other classes' images that are predicted as the affected class.
"""

import time

import numpy as np
import pandas as pd
import torch
from common import arguments
from suite.shortcuts import HALVES

import pcx

HARMFUL = 0.1


def measured(model, case, samples):
    """The accuracy on clean test images, and the artifact's effect on them."""
    with torch.no_grad():
        predicted, is_other = model(samples.new_x).argmax(1), samples.new_y != case.label
        accuracy = float((predicted == samples.new_y).float().mean())
        if case.artifact is None:
            return accuracy, 0.0
        with_it = model(case.stamped(samples.new_x[is_other])).argmax(1)
    rates = [float((x == case.label).float().mean()) for x in (predicted[is_other], with_it)]
    return accuracy, rates[1] - rates[0]


def judged(name, case, options):
    samples, x, planted, model = case.built(options.data, options.cache / f"shortcuts/{name}.pt")
    accuracy, effect = measured(model, case, samples)
    run = pcx.PCX(model, n_prototypes=1, progress=False).fit((x, samples.y))
    findings = run.audit().findings
    artifacts = findings[findings["kind"].isin(["shortcut", "unused artifact"])]
    f1 = artifacts["samples"].map(
        lambda found: 2 * np.isin(found, planted).sum() / (len(found) + len(planted))
    )
    result = {"case": name, "planted": len(planted) > 0, "effect": effect}
    result |= {"false": int((f1 < 0.3).sum()), "listed": len(findings), "f1": f1.max()}
    if not result["f1"] >= 0.3:
        groups = findings.loc[findings["kind"] == "distinct group", "samples"]
        return result | {"as a group": any(np.isin(x, planted).mean() > 0.8 for x in groups)}
    finding = findings.loc[f1.idxmax()]
    result |= {"rank": finding.name + 1, "kind": finding.kind, "reported": finding.effect}
    if effect >= HARMFUL and options.correct:
        start = time.perf_counter()
        try:
            corrected = run.correct(finding)
        except pcx.CorrectionError as error:
            return result | {"method": "refused", "why": str(error)}
        after = measured(corrected, case, samples)
        result |= {"removed": 1 - after[1] / effect, "accuracy": 100 * (after[0] - accuracy)}
        result |= {"claimed": corrected.correction.removed, "method": corrected.correction.method}
        if options.correct > 1:
            print(corrected.correction.table.round(2).T.to_string())
        result["seconds"] = time.perf_counter() - start
    return result


def summary(table):
    table = table.reindex(columns=[*{*table, "rank", "kind", "removed", "accuracy", "method"}])
    harmful, clean = table[table["effect"] >= HARMFUL], table[~table["planted"]]
    found = (harmful["f1"] >= 0.8) & (harmful["rank"] <= 3) & (harmful["kind"] == "shortcut")
    tried = harmful[harmful["method"].notna()]
    good = (tried["removed"] >= 0.8) & (tried["accuracy"] >= -1)
    return (
        f"Harmful artifacts in the top 3 with F1 of 0.8: {found.sum()} of {len(harmful)}\n"
        f"Clean cases with no artifact claimed: {(clean['false'] == 0).sum()} of {len(clean)}\n"
        f"Corrected: {good.sum()} of {len(tried)}; refused: {sum(tried['method'] == 'refused')}"
    )


if __name__ == "__main__":
    options = arguments(__doc__, half="fresh", only=[""], correct=1)
    results = []
    for name, case in HALVES[options.half].items():
        if any(part in name for part in options.only):
            results.append(judged(name, case, options))
            shown = {k: round(v, 2) if isinstance(v, float) else v for k, v in results[-1].items()}
            print(*(f"{k} {v}" for k, v in shown.items() if k != "planted"), sep="; ", flush=True)
    print(summary(pd.DataFrame(results)))
