"""Each metric on a network whose right explanation is known."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import jaccard_score
from torch import nn

from pcx import PCXError, Preprocessing, evaluation
from pcx.data.maps import random_maps
from pcx.evaluation import coverage, explanation_benchmark, pointing_game
from pcx.interpretation import Attribution, Concepts, Method

SIDE, PATCH = 64, 8


class Spotter(nn.Module):
    """Class 0 is the reddest 8 x 8 cell, class 1 the greenest. `leak` adds the whole image's."""

    preprocessing = Preprocessing(SIDE, mean=(0.0,) * 3, std=(1.0,) * 3)

    def __init__(self, leak=0.0):
        super().__init__()
        self.cells, self.features = nn.Conv2d(3, 2, PATCH, PATCH, bias=False), nn.Identity()
        self.head, self.leak = nn.Linear(2, 2, bias=False), leak
        self.cells.weight.data = torch.eye(2, 3)[..., None, None].repeat(1, 1, PATCH, PATCH) / 64
        self.head.weight.data = 5 * torch.eye(2)

    def forward(self, x):
        z = self.cells(x)
        return self.head(self.features(z + self.leak * z.mean((2, 3), True)).amax((2, 3)))


class Oracle(Method):
    """Marks exactly the best cell, or with `wrong` the opposite one."""

    def __init__(self, model, wrong=False):
        super().__init__(model, "features")
        self.wrong = wrong

    def weights(self, x, response, labels):
        return nn.functional.one_hot(labels, 2).float()

    def maps(self, x, response, targets):
        cells = nn.functional.one_hot(63 - targets.cells if self.wrong else targets.cells, 64)
        return torch.kron(cells.float().unflatten(2, (8, 8)), torch.ones(PATCH, PATCH))


@pytest.fixture
def squares():
    x, labels = torch.full((12, 3, SIDE, SIDE), 0.2), torch.arange(12) % 2
    masks = np.zeros((12, SIDE, SIDE), bool)
    for i, label in enumerate(labels):
        masks[i, 8 * (i % 3) : 8 * (i % 3) + 8, 8 * (i % 4) : 8 * (i % 4) + 8] = True
        x[i, label, masks[i]] = 1.0
    return x, labels, masks


def test_pointing_games_on_known_maps():
    heat, mask = np.arange(100.0).reshape(10, 10), np.zeros((10, 10), bool)
    mask[9, 5:] = True
    scores = {
        k: pointing_game([heat, 0 * heat], [mask, mask], k) for k in ("energy", "mask", "peak")
    }
    assert np.array(list(scores.values())).tolist() == [[485 / 4950, 0], [5 / 9, 0], [1, 0]]
    for maps, masks, message in [
        (-heat, mask, "negative"),
        (heat, mask[:5], "shape"),
        (heat, mask + 1, "trimap"),
        (heat * np.nan, mask, "NaN"),
    ]:
        with pytest.raises(PCXError, match=message):
            pointing_game(maps, masks)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 9999))
def test_coverage_is_the_jaccard_index_above_each_threshold(seed):
    rng = np.random.default_rng(seed)
    heat, mask = np.r_[0, 255, rng.integers(256, size=98)].astype(float), rng.random(100) < 0.3
    within = [
        heat[heat <= t].var() * (heat <= t).sum() + heat[heat > t].var() * (heat > t).sum()
        for t in range(255)
    ]
    levels = {
        "otsu": np.argmin(within),
        "mean": heat.mean(),
        "quantile": np.quantile(heat, 0.9) - 1e-6,
        0.3: 76.5,
    }
    for threshold, level in levels.items():
        found = coverage(heat.reshape(10, 10), mask.reshape(10, 10), threshold)[0]
        assert found == pytest.approx(jaccard_score(mask, heat > level))


def test_perturbation_and_deletion_have_the_known_values(squares):
    right, wrong = (Oracle(Spotter(), flag).explain(squares[0]) for flag in (False, True))
    drops = evaluation.perturbation(right)
    np.testing.assert_allclose(drops["brightness"], 0.7, atol=0.005)
    grey = np.where(squares[1] == 0, 0.2 + 0.8 * 0.299, 0.2 + 0.8 * 0.587)
    np.testing.assert_allclose(drops["saturation"], 0.7 * (1 - grey), atol=0.005)
    assert (drops[["contrast", "blur", "distortion"]] > 0.1).all(axis=None)
    assert (drops.filter(like="dual").abs() < 1e-6).all(axis=None)
    np.testing.assert_allclose(
        evaluation.perturbation(wrong).iloc[:, 6:], drops.iloc[:, :6], atol=1e-6
    )
    whole_patch = {"most": 1 / 64, "fill": torch.zeros(3)}  # the score falls evenly to zero
    np.testing.assert_allclose(evaluation.deletion(right, **whole_patch), 0.5, atol=0.005)
    np.testing.assert_allclose(evaluation.deletion(wrong, **whole_patch), 1, atol=1e-6)


def test_only_a_unit_that_sees_beyond_its_patch_is_misaligned(squares):
    x, labels, _ = squares
    local = evaluation.misalignment(Oracle(Spotter()).explain(x), labels)
    assert (local.abs() < 1e-6).all(axis=None)
    leaky = evaluation.misalignment(Oracle(Spotter(leak=1.0)).explain(x[:1]), steps=80)
    free = 1 - 11**2 / SIDE**2  # the corner cell and 3 pixels of padding are protected
    assert leaky["score_drop"][0] == pytest.approx(free * 0.4 / 4.425 / (1.2 + 0.8 / 64), rel=1e-3)


def test_jpeg_spares_flat_colour_and_ruins_fine_colour():
    x = torch.full((2, 3, SIDE, SIDE), 0.5)
    x[0, 0] = 0.8
    x[1, 0, ::2, ::2] = 0.6
    fine = Spotter()
    fine.cells.weight.data[0, 0] = -1
    fine.cells.weight.data[0, 0, ::2, ::2] = 3
    fine.cells.weight.data[1] *= 0.5
    flat = evaluation.jpeg_stability(Oracle(Spotter()).explain(x[:1]), [0]).iloc[0]
    assert flat["score_change"] < 0.03 and flat[
        ["kept", "rank_change", "accuracy_drop"]
    ].tolist() == [1, 0, 0]
    lost = evaluation.jpeg_stability(Oracle(fine).explain(x[1:]), [0]).iloc[0]
    assert lost["score_change"] > 0.95 and lost[["rank_change", "accuracy_drop"]].tolist() == [1, 1]


def test_random_maps_score_at_chance_and_edges_fail_randomisation(model, test):
    x, masks = test[0][:200], np.zeros((200, 28, 28), bool)
    masks[:, 7:21, 7:21] = True
    methods = {k: Attribution(model, k) for k in ("random", "edges")} | {"pcx": Concepts(model)}
    table = explanation_benchmark(
        methods, x, masks, metrics=["pointing", "randomisation"], test_samples=200, top=1
    ).table
    assert table.loc["random", ["pointing_energy", "pointing_mask"]].tolist() == pytest.approx(
        [0.25] * 2, abs=0.03
    )
    peaks = pointing_game(
        random_maps((1000, 112, 112)), np.kron(masks[:1], np.ones((1000, 4, 4))), "peak"
    )
    assert peaks.mean() == pytest.approx(0.25, abs=0.04)
    assert abs(table.loc["random", "randomised_all"]) < 0.03
    assert table.loc["edges"].filter(like="randomised").tolist() == pytest.approx([1] * 4)
    assert table.loc["pcx", "randomised_all"] < 0.6


@pytest.mark.parametrize(
    "kind",
    ["pcx", "saliency", "smoothgrad", "integrated_gradients", "gradcam", "lime", "shap", "rise"],
)
def test_methods_find_the_square(kind, squares):
    x, labels, masks = (part[:4] for part in squares)
    model = Spotter()
    method = (
        Concepts(model, "features")
        if kind == "pcx"
        else Attribution(model, kind, "features", samples=1000)
    )
    table = explanation_benchmark({kind: method}, (x, labels), masks, metrics="pointing").table
    assert table.loc[kind, "pointing_peak"] >= (0.5 if kind in ("lime", "shap", "rise") else 1)


def test_benchmark_maps_once_and_says_what_does_not_apply(squares, monkeypatch, tmp_path):
    x, labels, masks = squares
    oracle, calls = Oracle(Spotter()), []
    monkeypatch.setattr(
        oracle, "maps", lambda x, *rest: calls.append(len(x)) or Oracle.maps(oracle, x, *rest)
    )
    shared = ["pointing", "coverage", "perturbation", "deletion", "jpeg"]
    results = explanation_benchmark({"$oracle": oracle}, (x, labels), masks, metrics=shared)
    assert sum(calls) == len(x)
    assert (
        results.table.loc["$oracle", ["pointing_energy", "object_iou", "accuracy"]].tolist()
        == [1] * 3
    )
    results.save_plots(tmp_path)
    results = explanation_benchmark({"noise": Attribution(Spotter(), "random")}, x[:2])
    assert {metric for _, metric in results.not_applicable} == {
        "pointing",
        "coverage",
        "misalignment",
    }
    assert "pointing does not apply to noise: no annotations" in repr(results)


def test_inputs_beyond_the_models_own_range_are_not_clipped(squares):
    explained = Oracle(Spotter()).explain(255 * squares[0])
    np.testing.assert_allclose(evaluation.deletion(explained, most=1e-9), 1, atol=1e-5)
