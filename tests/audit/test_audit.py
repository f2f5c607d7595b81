import numpy as np
import pytest
import torch
from sklearn.manifold import spectral_embedding
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph
from torch import nn

import pcx
from pcx import demo
from pcx.audit import groups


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


def test_separability_does_not_favour_small_classes():
    rng = np.random.default_rng(0)
    planted = rng.random((200, 16)) + 3 * np.eye(16)[np.arange(200) % 3]
    noise = [pcx.spray(rng.random((count, 16))).separability for count in (20, 40, 200)]
    assert max(noise) < pcx.spray(planted).separability


def test_classes_that_share_a_strategy():
    model, draw, labels = world()
    x = draw(np.minimum(labels, 2))
    model[1].weight.data[3] = model[1].weight.data[2]
    model[1].weight.data[2:, 0], x[:, 0] = torch.tensor([-2.0, 2.0]), np.where(labels == 3, 1, -1)
    shared = audited(model, x, labels).query("kind == 'shared strategy'")
    assert shared[["label", "other_label"]].values.tolist() == [[2, 3]]


def test_a_learned_watermark_is_found_marked_and_reported(train, test, tmp_path):
    x, y = (part[:3000] for part in demo.load("train"))
    x, marked = demo.watermarked(x, y)
    model = demo.train(x, y, progress=False)
    run = pcx.PCX(model).fit((x, y))
    finding = run.audit().findings.iloc[0]
    assert (finding["kind"], finding["class_name"]) == ("shortcut", "shirt")
    assert len(np.setxor1d(finding["samples"], marked)) <= 0.1 * len(marked)
    heatmap = run.heatmaps(x[marked[0]], finding["concepts"][:1])[0]
    assert max(np.unravel_index(heatmap.argmax(), heatmap.shape)) < 7

    for prototype in finding["prototypes"]:
        run.mark("shirt", prototype, "spurious", "watermark").name_concept(5, "corner")
    run.save(tmp_path / "run.h5")
    run, shirts = pcx.PCX.load(tmp_path / "run.h5", model), test[0][test[1] == 6]
    assert (run.predict(demo.stamp(shirts)).mark == "spurious").mean() > 0.85
    assert (run.predict(shirts).mark == "spurious").mean() < 0.05
    assert run.fit_.notes.concept(5) == "concept 5 (corner)"
    table = run.sample_table().set_index("index")
    assert set(table.index[table["finding"] == "shortcut"]) >= set(finding["samples"])
    shift = run.strategies.shift(demo.stamp(test[0])).iloc[0]
    assert shift["class_name"] == "shirt"
    assert shift["prototype"] in finding["prototypes"]


def test_projections_equal_a_naive_leave_one_out():
    points = np.random.default_rng(0).normal(size=(12, 5))
    points, mask, expected = points - points.mean(0), np.arange(12) < 4, []
    for i, point in enumerate(points):
        others = np.arange(12) != i
        expected.append(point @ (points[mask & others].mean(0) - points[~mask & others].mean(0)))
    np.testing.assert_allclose(groups._project(points, (points**2).sum(1), mask), expected)


def test_spray_finds_separate_clusters_and_scikit_learns_embedding():
    rng, truth = np.random.default_rng(0), np.arange(90) % 3
    apart = pcx.spray(rng.random((3, 40))[truth] + 0.05 * rng.random((90, 40)))
    assert (apart.n_clusters, adjusted_rand_score(truth, apart.clusters)) == (3, 1)
    blob = rng.dirichlet(np.ones(20), 90)
    graph = kneighbors_graph(blob, 10)
    expected = spectral_embedding(
        (graph + graph.T).toarray() / 2, n_components=32, drop_first=False
    )
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(np.abs(pcx.spray(blob).embedding), np.abs(expected), atol=1e-5)
    assert apart.separability > pcx.spray(blob).separability


def test_strategies(run):
    store, strategies = run.store_, run.strategies
    correct = store.labels == store.predictions
    first, second = (store.vectors()[correct & (store.labels == c)].mean(0) for c in (0, 6))
    cosine = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    assert strategies.class_similarity().loc["T-shirt", "shirt"] == pytest.approx(cosine, abs=1e-5)
    assert strategies.prototype_similarity([0, "bag"]).shape == (4, 4)
    own = correct & (store.labels == 8) & (run.fit_.prototype == 1)
    compared = strategies.compare(("bag", 1), (0, 0))
    np.testing.assert_allclose(
        compared["first"].sort_index(), store.vectors()[own].mean(0), atol=1e-6
    )
    assert compared["difference"].abs().is_monotonic_decreasing
    levels = strategies.hierarchy("bag", 4)
    assert levels.groups.nunique().tolist() == [1, 2, 3, 4]
    assert set(levels.flows.groupby("level")["samples"].sum()) == {len(levels.groups)}
    assert strategies.shift(store)["change"].abs().max() < 1e-9
    assert len(strategies.spray_ranking()) == 10
    assert len(strategies.spray("bag", "heatmaps").clusters) == (store.labels == 8).sum()
    assert len(run.plot.hierarchy("bag", 3).patches) == 6
    assert run.plot.similarity().images[0].get_array().shape == (10, 10)
