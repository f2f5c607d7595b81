"""The audit of several labels, numbers, boxes and regions."""

import numpy as np
import pytest
import torch
from torch import nn

from pcx import PCX, demo
from pcx.artifacts.margins import _of_regions
from pcx.audit.auditor import Auditor
from pcx.audit.findings import rows_of_finding
from pcx.audit.missing import _p_value
from pcx.audit.residuals import gross_errors
from pcx.audit.surroundings import context_of

TROUSER, SNEAKER, BAG = range(3)


def of_kind(audit, kind):
    return list(audit.findings[audit.findings["kind"] == kind].itertuples())


def left_out(audit):
    return {x.check: x.note for x in audit.checks.itertuples() if not x.done}


def test_multilabel_has_a_shortcut_and_missing_labels():
    data = demo.scenes("train")
    marked = np.flatnonzero(data.present[:, BAG] == 0)[:110]
    data.images[marked, :, :5, :5] = torch.tensor([1.0, 0, 1, 0, 1])
    data.present[marked, BAG] = 1
    model = demo.train_on_scenes("multilabel", data)
    missing = np.flatnonzero(data.present[:, TROUSER])[:25]
    data.present[missing, TROUSER] = 0
    run = PCX(model, n_prototypes=1, progress=False).fit(data.images, data.present)
    assert "artifacts" in left_out(Auditor(run.store_, run.fit_).run())

    audit = run.audit()
    (shortcut,), (lacking,) = of_kind(audit, "shortcut"), of_kind(audit, "missing labels")
    assert shortcut.label == BAG and shortcut.effect > 0.8
    assert np.isin(shortcut.samples, marked).mean() > 0.95 and shortcut.size > 100
    assert lacking.label == TROUSER and np.isin(lacking.samples, missing).sum() >= 18
    assert not of_kind(audit, "mislabelled") and not of_kind(audit, "distinct group")
    assert "multi-label" in left_out(audit)["foreign groups"]
    flagged = run.sample_table(audit).query("is_label_error")
    assert set(flagged["index"]) == set(lacking.samples) and set(flagged["suggested"]) == {
        "trouser"
    }


def test_detection_tells_missing_annotations_from_wrong_classes():
    model, data = demo.train_on_scenes("detection", demo.scenes("train")), demo.scenes("test")
    missing, wrong = (np.flatnonzero(data.present[:, c])[:20] for c in (TROUSER, SNEAKER))
    for index in wrong:
        labels = data.boxes[index]["labels"]
        labels[labels == SNEAKER] = BAG
    for index in missing:
        is_kept = data.boxes[index]["labels"] != TROUSER
        data.boxes[index] = {key: x[is_kept] for key, x in data.boxes[index].items()}
    run = PCX(model, n_prototypes=1, progress=False).fit(data.images, data.boxes)
    audit, store = run.audit(), run.store_
    (lacking,), (mislabelled,) = of_kind(audit, "missing labels"), of_kind(audit, "mislabelled")
    assert np.isin(lacking.samples, missing).sum() >= 15 >= 0.7 * lacking.size
    assert "boxes of trouser" in lacking.sentence
    assert (store.labels[rows_of_finding(store, lacking)] == -2).all()
    assert (mislabelled.label, mislabelled.other_label) == (BAG, SNEAKER)
    assert np.isin(mislabelled.samples, wrong).sum() >= 15
    assert not of_kind(audit, "shortcut") and not of_kind(audit, "unused artifact")
    for finding in audit.findings.itertuples():
        assert sorted(finding.samples) == sorted(set(store.indices[finding.rows]))
    for finding in of_kind(audit, "outliers") + of_kind(audit, "weak slice"):
        assert len(finding.rows) == finding.size  # an image counts once

    run.factors(BAG)
    assert not list(context_of(store, run.fit_, BAG))
    run.fit_.factors[BAG].context_shares[:] = 1
    largest = next(context_of(store, run.fit_, BAG))
    assert largest.factor == 0 and (store.targets[largest.rows] == BAG).all()


def test_a_region_has_a_margin_if_it_is_large_enough():
    maps = torch.zeros(1, 3, 10, 10)
    maps[:, 0], maps[:, 1, 0, :5], maps[:, 2, 1, :4] = 1, 3, 9
    assert _of_regions(maps, 0.05).tolist() == [[1, 2, -1]]


def test_regression_has_gross_errors_and_no_shared_strategy(tmp_path):
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1))
    x = torch.randn(400, 6)
    y = model(x)[:, 0].detach()
    y += 0.2 * y.std() * torch.randn(400)
    y[:5] += 6 * y.std()
    run = PCX(model, n_prototypes=1, progress=False).fit(x, y)
    assert "labels" in left_out(Auditor(run.store_, run.fit_).run())
    run.search_artifacts().save(tmp_path / "run.h5")
    audit = PCX.load(tmp_path / "run.h5").audit()
    assert set(audit.findings["kind"]) == {"mislabelled"}
    assert sorted(np.concatenate(audit.findings["samples"])) == [0, 1, 2, 3, 4]
    assert audit.samples["p_label_error"][:5].min() > 0.9
    assert "regression" in left_out(audit)["shared strategies"]


@pytest.mark.parametrize("steepness", [3, 10])
def test_false_alarms_are_not_taken_for_missing_labels(steepness):
    rng = np.random.default_rng(0)
    p_values = [_p_value(rng.beta(1, steepness, 60), np.arange(60)) for _ in range(200)]
    assert np.mean(np.less(p_values, 0.05)) <= 0.07
    sure = np.full(30, 0.9)
    assert _p_value(sure, np.arange(30)) < 1e-6 < 0.05 < _p_value(sure, np.zeros(30))


def test_a_spread_that_grows_with_the_output_is_no_gross_error():
    rng = np.random.default_rng(0)
    values = np.linspace(1, 10, 2000)
    residuals = values * rng.standard_t(10, 2000) / 10
    p_values, _ = gross_errors(residuals, values, np.arange(2000) // 500, 0.05)
    assert p_values.min() > 0.05
