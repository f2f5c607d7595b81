"""Finding planted faults, beside the published recipe, SpRAy and "prediction differs from label".

The audit's settings were fixed on other seeds. It is judged by its first finding for the
class, whatever its score. The two clusterings are judged by their best cluster, picked with the
truth in hand, which flatters them.
"""

import time

import numpy as np
import pandas as pd
import torch
from common import arguments
from planted import Cases, head_only

import pcx
from pcx.audit.findings import MIN_SCORE
from pcx.demo.fashion import MARK_SIZE

KINDS = ["other_class", "unknown_class", "clean_imagenette", "similar_class", "clean_birds",
         "learned_group", "memorised_group", "watermark", "clean_fashion"]  # fmt: skip


def f1(found, planted):
    return 2 * np.isin(found, planted).sum() / (len(found) + len(planted))


def best_cluster(rows, clusters, planted):
    return max(f1(rows[clusters == cluster], planted) for cluster in np.unique(clusters))


def judge(case):
    layer = "0" if isinstance(case.model, torch.nn.Sequential) else None
    run = pcx.PCX(case.model, layer, progress=False).fit(case.data)
    store, findings = run.store_, run.audit(min_score=0).findings
    if case.label is None:
        return {"score": findings["score"].max(), "listed": (findings["score"] >= MIN_SCORE).sum()}
    first = next(findings[findings["label"] == case.label].itertuples())
    rows = np.flatnonzero(store.labels == case.label)
    correct = rows[store.predictions[rows] == case.label]
    published = pcx.PrototypeMixture(8, "full", 1e-6, 0).fit_predict(store.vectors(rows=correct))
    result = {
        "audit": f1(first.samples, case.planted),
        "published": best_cluster(correct, published, case.planted),
        "SpRAy": best_cluster(
            rows, run.strategies.spray(case.label, n_clusters=8).clusters, case.planted
        ),
        "differs": f1(np.setdiff1d(rows, correct), case.planted),
        "learned": (store.predictions[case.planted] == case.label).mean(),
        "score": first.score,
        "rank": first.Index + 1,
        "listed": first.score >= MIN_SCORE,
    }
    if first.kind == "shortcut" and layer is None:
        maps = [
            run.heatmaps(case.data[0][i], first.concepts[:1], case.label)[0]
            for i in first.samples[:10]
        ]
        mass = np.sum(maps, 0).clip(0)
        result["on mark"] = mass[: MARK_SIZE + 1, : MARK_SIZE + 1].sum() / mass.sum()
    return result


def speed():
    rng = np.random.default_rng(0)
    centres, labels = rng.normal(size=(10, 512)), np.repeat(np.arange(10), 1000)
    x = np.maximum(centres[labels] + 2 * rng.normal(size=(10_000, 512)), 0)
    run = pcx.PCX(head_only(centres, np.zeros(10)), "0", progress=False).fit((x, labels))
    start = time.perf_counter()
    run.audit()
    print(f"audit() on 10 classes of 1,000 vectors: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    options = arguments(__doc__, kinds=KINDS)
    cases = Cases(options)
    for kind in options.kinds:
        table = pd.DataFrame(judge(getattr(cases, kind)(seed)) for seed in range(5, 10))
        print(kind, table.astype(float).agg(["mean", "min", "max"]).round(2), sep="\n", flush=True)
    speed()
