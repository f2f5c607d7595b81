import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn

import pcx


def world(seed=0, classes=4):
    """Features around one centre for each class and a spare, and a head that knows the classes."""
    rng = np.random.default_rng(seed)
    centres = 3.0 * (rng.random((classes + 1, 120)) < 0.2)
    head = nn.Linear(120, classes, bias=False)
    head.weight.data = torch.tensor(centres[:classes] - 0.4).float()

    def draw(kinds):
        return np.abs(centres[kinds] + rng.normal(size=(len(kinds), 120))).astype(np.float32)

    return nn.Sequential(nn.Identity(), head), draw, np.repeat(np.arange(classes), 200)


def audited(model, x, labels):
    return pcx.PCX(model, "0", n_prototypes=1).fit((x, labels)).audit().findings


@pytest.mark.parametrize("seed", range(3))
def test_clean_classes_give_no_findings(seed):
    model, draw, labels = world(seed)
    findings = audited(model, draw(labels), labels)
    assert findings.empty
    assert {"kind", "label", "score", "samples"} <= set(findings)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("source", "kind"), [(3, "mislabelled"), (4, "outliers")])
def test_a_small_foreign_group_comes_first(source, kind, seed):
    model, draw, labels = world(seed)
    kinds, planted = labels.copy(), [203, 250, 251, 300, 333, 399]
    kinds[planted] = source
    first = audited(model, draw(kinds), labels).iloc[0]
    assert (first["kind"], first["label"], sorted(first["samples"])) == (kind, 1, planted)
    assert kind == "outliers" or first["other_label"] == source


def test_a_class_that_is_never_recognised_is_a_finding():
    model, draw, labels = world()
    first = audited(model, draw(labels % 3), labels).iloc[0]
    assert first[["kind", "label", "other_label", "size"]].tolist() == ["mislabelled", 3, 0, 200]
    assert "never recognised" in first["sentence"]


def test_classes_that_share_a_strategy():
    model, draw, labels = world()
    x = draw(np.minimum(labels, 2))
    model[1].weight.data[3] = model[1].weight.data[2]
    model[1].weight.data[2:, 0], x[:, 0] = torch.tensor([-2.0, 2.0]), np.where(labels == 3, 1, -1)
    shared = audited(model, x, labels).query("kind == 'shared strategy'")
    assert shared[["label", "other_label"]].values.tolist() == [[2, 3]]


def test_every_label_gets_a_probability_and_a_suggestion():
    model, draw, kinds = world()
    rng = np.random.default_rng(0)
    labels = np.where(rng.random(800) < 0.1, (kinds + rng.integers(1, 4, 800)) % 4, kinds)
    table = pcx.PCX(model, "0", n_prototypes=1).fit(draw(kinds), labels).sample_table()
    is_wrong = labels != kinds
    assert average_precision_score(is_wrong, table["p_label_error"]) > 0.99
    assert table["p_label_error"].sum() == pytest.approx(is_wrong.sum(), rel=0.05)
    assert (table["is_label_error"] == is_wrong).all()
    assert (table["suggested"][is_wrong].astype(str).str[-1] == kinds[is_wrong].astype(str)).all()


def test_a_failure_on_right_labels_is_a_weak_slice_and_not_a_label_error():
    """As with negation: the samples have another class's features, and a sign that turns them."""
    model, draw, labels = world()
    kinds, negated = labels.copy(), np.arange(200, 240)
    kinds[negated] = 2
    x = draw(kinds)
    x[negated, :8] += 6
    model[1].weight.data[:, :8] = 0
    run = pcx.PCX(model, "0", n_prototypes=1).fit(x, labels)
    assert (run.store_.predictions[negated] == 2).all()
    audit = run.audit()
    assert not run.sample_table(audit)["is_label_error"].any()
    weak = audit.findings.query("kind == 'weak slice'").iloc[0]
    assert np.isin(weak["samples"], negated).mean() > 0.9 and weak["p_value"] < 0.001


def test_duplicates_within_and_across_labels_and_in_the_test_set():
    model, draw, labels = world()
    x, new = draw(labels), draw(labels[::8])
    noise = np.random.default_rng(1).normal(0, 0.05, (3, 120))
    x[1], x[2], x[250], new[5] = x[0], x[0] + noise[0], x[10] + noise[1], x[700] + noise[2]
    run = pcx.PCX(model, "0", n_prototypes=1).fit(x, labels)
    audit = run.audit(test=new)
    assert run.sample_table(audit)["duplicate_of"].dropna().to_dict() == {1: 0, 2: 0, 250: 10}
    found = audit.findings.query("kind in ('duplicates', 'test leak')")
    assert {(x.kind, *x.samples) for x in found.itertuples()} == {
        ("duplicates", 0, 1, 2),
        ("duplicates", 10),
        ("duplicates", 250),
        ("test leak", 700),
    }


def test_the_audit_says_what_it_has_not_checked(tmp_path):
    model, draw, labels = world()
    run = pcx.PCX(model, "0", n_prototypes=1, unlabelled=True).fit(draw(labels))
    run.save(tmp_path / "run.h5")
    alone = repr(pcx.PCX.load(tmp_path / "run.h5").audit())
    assert "Not checked: labels" in alone and "Not checked: weak slices" in alone
    assert "their effect. That needs the model" in alone
    run.search_artifacts().save(tmp_path / "run.h5")
    assert "needs the model" not in repr(pcx.PCX.load(tmp_path / "run.h5").audit())
    with pytest.raises(pcx.PCXError, match="between 0 and 1"):
        run.audit(false_discovery_rate=5)
