import numpy as np
import pytest
from sklearn.manifold import spectral_embedding
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph

import pcx


def test_separability_does_not_favour_small_classes():
    rng = np.random.default_rng(0)
    planted = rng.random((200, 16)) + 3 * np.eye(16)[np.arange(200) % 3]
    noise = [pcx.spray(rng.random((count, 16))).separability for count in (20, 40, 200)]
    assert max(noise) < pcx.spray(planted).separability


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
