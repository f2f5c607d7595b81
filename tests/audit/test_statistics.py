"""The audit's parts against naive formulas, and its p-values where there is nothing to find."""

import numpy as np
import pytest
from scipy.stats import false_discovery_control, fisher_exact
from sklearn.metrics import f1_score
from sklearn.neighbors import NearestNeighbors

from pcx.artifacts.gaps import widest_gap
from pcx.artifacts.patterns import Pattern, Whitening
from pcx.artifacts.screening import accepted
from pcx.audit import neighbours
from pcx.audit.discoveries import adjusted
from pcx.audit.duplicates import duplicate_groups
from pcx.audit.foreign import clearest_group
from pcx.audit.labels import best_flags
from pcx.audit.probe import FOLDS, Probe
from pcx.data.rows import Rows
from pcx.data.table import MemoryTable


def test_neighbours_are_scikit_learns_and_blocks_keep_close_pairs(monkeypatch):
    points = np.random.default_rng(0).normal(size=(600, 10))
    points[300:] = points[:300] + 0.01 * points[300:]
    distances, expected = NearestNeighbors(n_neighbors=5).fit(points).kneighbors()
    found, how_far = neighbours.nearest(points, 5)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_allclose(how_far, distances, atol=1e-5)
    monkeypatch.setattr(neighbours, "_BLOCK", 100)
    found, _ = neighbours.nearest(points, 5)
    assert np.mean(found[:, 0] == expected[:, 0]) > 0.99
    assert all(len(set(row)) == 5 for row in found)


def test_a_probe_equals_discriminants_fitted_without_each_fold():
    rng = np.random.default_rng(0)
    x, labels, folds = (
        rng.normal(size=(90, 4)).astype("f"),
        np.arange(90) % 3,
        rng.integers(FOLDS, size=90),
    )
    columns = {"samples/index": np.arange(90), "samples/target": labels, "depths/a": x}
    scores = Probe(Rows(MemoryTable(columns, ["l"], ["a"])), "a", folds, 3).scores(slice(None))
    x, others = x - x.mean(0), folds != 2
    parts = [x[others & (labels == label)] for label in range(3)]
    within = np.cov(np.vstack([part - part.mean(0) for part in parts]).T, ddof=0)
    within += (0.5 + 4 / others.sum()) * within.diagonal().mean() * np.eye(4)
    means = np.array([part.sum(0) / (len(part) + 1) for part in parts])
    weights = np.linalg.solve(within, means.T)
    expected = x[~others] @ weights - (means * weights.T).sum(1) / 2
    np.testing.assert_allclose(scores[~others], expected, atol=1e-5)


def test_adjusted_p_values_are_benjamini_and_hochbergs():
    p_values = np.random.default_rng(0).random(50) ** 4
    np.testing.assert_allclose(adjusted(p_values, 50), false_discovery_control(p_values))
    assert adjusted(np.array([0.001]), 100) == pytest.approx(0.1)


def test_the_class_test_is_fishers():
    pattern = Pattern(np.ones(1), 0.5, np.arange(40) < 9, np.arange(100) < 2, 1)
    expected = fisher_exact([[9, 31], [2, 98]], alternative="greater").pvalue
    assert pattern.p_class == pytest.approx(expected)


def test_flags_give_the_best_f1_for_true_probabilities():
    rng = np.random.default_rng(0)
    p_error = rng.beta(0.2, 1.5, 20_000)
    is_wrong = rng.random(20_000) < p_error
    best = max(f1_score(is_wrong, p_error > x) for x in np.linspace(0.05, 0.9, 18))
    assert f1_score(is_wrong, best_flags(p_error)) > best - 0.005


@pytest.mark.parametrize("law", ["normal", "exponential", "lognormal", "standard_cauchy"])
def test_one_peak_has_no_gap_and_two_have(law):
    rng = np.random.default_rng(0)
    p_values = [widest_gap(getattr(rng, law)(size=150)).p_value for _ in range(100)]
    assert np.mean(np.array(p_values) < 1e-3) <= 0.03
    threshold, p_value = widest_gap(rng.normal(size=150) + 12 * (np.arange(150) < 25))
    assert p_value < 1e-6 and 3 < threshold < 9


@pytest.mark.parametrize("dimensions", [2, 5, 40])
def test_independent_points_are_seldom_taken_for_copies(dimensions):
    sets = np.random.default_rng(0).standard_t(4, size=(20, 400, dimensions))
    assert sum(len(set(duplicate_groups(x, 0.05)[0])) < 400 for x in sets) <= 3


def test_a_gaussian_class_seldom_has_a_foreign_group():
    rng = np.random.default_rng(0)
    classes = rng.normal(size=(40, 60, 30)) * np.linspace(0.3, 3, 30)
    p_values = [clearest_group(x - x.mean(0), rng.normal(size=30)).p_value for x in classes]
    assert np.mean(np.array(p_values) <= 0.05) <= 0.1


def test_a_pattern_is_found_wherever_it_lies_and_not_under_shuffled_labels():
    rng = np.random.default_rng(0)
    view = rng.standard_t(5, size=(300, 20, 6, 6)).astype("f")
    for sample in view[:25]:
        sample[:, rng.integers(6), rng.integers(6)] += 4 * (-1) ** np.arange(20)
    white = Whitening.of(view).salient(view)

    def groups(order):
        pair = white[order[:100]], white[order[100:]]
        return accepted({"": pair}, lambda _, pattern: np.flatnonzero(pattern.members).tolist())

    assert groups(np.arange(300)) == [list(range(25))]
    assert not any(groups(rng.permutation(300)) for _ in range(10))
