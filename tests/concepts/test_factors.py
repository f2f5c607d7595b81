import gc
import pickle

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import nnls
from sklearn.preprocessing import normalize
from torch import nn

import pcx
from pcx.concepts.factors import fitting
from pcx.concepts.factors.dictionary import Dictionary
from pcx.errors import DataError, MismatchError
from pcx.model.grid import Grid, grid_of
from tests.stand_ins import scenes


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 12), st.sampled_from([0, 1, 10]))
def test_codes_equal_scipys_least_squares(seed, count, alike):
    rng = np.random.default_rng(seed)
    directions, emphasis, x = (rng.normal(size=(n, 40)) for n in (count, 2, 5))
    directions, x = normalize(directions + alike), normalize(x + alike)
    codes = Dictionary(directions, emphasis).encode(torch.tensor(x))
    metric = np.vstack([np.eye(40), emphasis])
    system = np.vstack([metric @ directions.T, 0.1 * np.eye(count)])
    expected = [nnls(system, np.r_[metric @ row, np.zeros(count)])[0] for row in x]
    np.testing.assert_allclose(codes, expected, atol=5e-3)


def test_the_table_is_the_mean_of_explanations_where_directions_are_alike():
    layers = nn.Conv1d(1, 16, 5), nn.ReLU(), nn.Conv1d(16, 32, 5), nn.Softplus()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 1))
    run = pcx.PCX(model, "3", n_prototypes=1).fit(torch.randn(20, 1, 40))
    members = run.concepts.members(run.predict(torch.zeros(1, 40)).label[0])
    shares = [run.explain(index).factors["share"] for index in members.rows]
    np.testing.assert_allclose(np.mean(shares, 0), run.factors(members.label)["share"], atol=2e-3)


def test_shares_equal_the_formula_with_plain_gradients():
    body = nn.Sequential(nn.Conv2d(2, 16, 3, padding=1), nn.ReLU())
    head = nn.Sequential(nn.Flatten(), nn.Linear(16 * 36, 8), nn.ReLU(), nn.Linear(8, 2))
    x = torch.rand(60, 2, 6, 6)
    run = pcx.PCX(nn.Sequential(body, head), "0").fit(x)
    explanation = run.explain(x[0])
    kept = run.concepts.factors.of(explanation.label)
    activation = body(x[:1])
    (gradient,) = torch.autograd.grad(head(activation)[0, explanation.label], activation)
    a, g = (each[0].flatten(1).T.detach().numpy() for each in (activation, gradient))
    codes = Dictionary(kept.directions, kept.emphasis).encode(torch.tensor(a)).numpy()
    relevance = codes * (g @ kept.directions.T)
    scale = np.abs(relevance.sum(0)).sum() + abs((a * g).sum() - relevance.sum())
    np.testing.assert_allclose(explanation.factors["share"], relevance.sum(0) / scale, atol=1e-4)
    maps = run.factor_maps(x[0])
    np.testing.assert_allclose(maps.reshape(len(maps), -1), relevance.T / scale, atol=1e-4)


def test_the_parts_of_a_scene_are_found_with_their_true_shares():
    model, x, y, on_grass = scenes()
    run = pcx.PCX(model, class_names=["tench", "pug"]).fit(x, y)
    table, directions = run.factors("tench"), run.concepts.factors.of(0).directions
    grass = table[directions.argmax(1) == 1]
    assert table["share"].is_monotonic_decreasing
    assert table["is_context"].isna().all()
    assert table.attrs["remainder"] < 0.02
    assert grass["share"].sum() == pytest.approx(0.5 * 4 / 16, abs=0.01)  # in half of the scenes
    grassy = run.predict(x[on_grass]).prototype
    assert len(set(grassy)) == 1
    assert grass[f"prototype_{grassy[0]}"].sum() == pytest.approx(4 / 16, abs=0.01)
    assert f"more factor {grass.index[0]} " in run.prototypes(0)["description"][grassy[0]]
    where = run.factor_maps(x[0])[grass.index].sum(0)
    assert where[10:].sum() > 0.99 * where.sum() > 0.2


def test_held_out_relevance_is_carried(run, test):
    rows = (run.explain(x).factors["share"] for x in test[0][:12])
    assert np.mean([1 - share.abs().sum() for share in rows]) < 0.15


def test_a_class_token_model_is_read_where_patches_have_the_relevance():
    sizes = {"img_size": (16, 24), "patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2}
    model = timm.models.VisionTransformer(num_classes=2, reg_tokens=2, **sizes).eval()
    x = torch.randn(40, 3, 16, 24)
    run = pcx.PCX(model).fit(x)
    label = run.predict(x[0]).label[0]
    assert run.factors(label).attrs["layer"] not in (run.layer_, "blocks.2", "blocks")
    assert run.concepts.factors.of(label).presence.shape[2:] == (4, 6)
    assert run.factor_maps(x[0]).shape[1:] == (16, 24)


@pytest.mark.parametrize(
    ("tokens", "image", "grid"),
    [(197, (224, 224), Grid(1, (14, 14))), (24, (64, 96), Grid(0, (4, 6))), (77, (8, 8), None)],
)
def test_tokens_are_laid_over_the_image(tokens, image, grid):
    assert grid_of((tokens,), image) == grid


@pytest.mark.parametrize("move", [lambda x: x.transpose(2, 3), lambda x: x.flip(2)])
def test_maps_stay_in_place_if_the_model_moves_its_input(move):
    model, x, y, _ = scenes()
    model.register_forward_pre_hook(lambda _, inputs: move(inputs[0]))
    run = pcx.PCX(model).fit(x, y)
    grass = run.concepts.factors.of(0).directions.argmax(1) == 1
    where = run.factor_maps(x[0])[grass].sum(0)
    assert where[12:].sum() == pytest.approx(where.sum(), rel=0.05)
    assert where.sum() > 0


def test_the_other_branch_of_an_ensemble_is_stated_as_remainder():
    class Ensemble(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = scenes()[0], scenes()[0]

        def forward(self, x):
            return self.first(x) + self.second(x)

    table = pcx.PCX(Ensemble()).fit(*scenes()[1:3]).factors(0)
    assert table.attrs["remainder"] == pytest.approx(0.5, abs=0.01)


def test_a_users_directions_are_the_factors():
    model, x, y, _ = scenes()
    table = pcx.PCX(model, "1", basis=pcx.Directions(torch.eye(3))).fit(x, y).factors(0)
    assert table["concept"].tolist() == [0, 1]
    assert table["share"].tolist() == pytest.approx([7 / 8, 1 / 8], abs=0.01)


def test_only_a_bounded_sample_is_read_and_twice_gives_the_same(model, train, monkeypatch):
    read = []

    class Counting(torch.utils.data.Dataset):
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            read.append(index)
            return train[0][index], train[1][index]

    first, second = (pcx.PCX(model).fit(Counting()) for _ in range(2))
    first.factors(0)
    read.clear()
    expected = first.factors(1)
    assert len(set(read)) < 60
    monkeypatch.setattr(fitting, "_KEPT_VALUES", 0)
    np.testing.assert_allclose(second.factors(1)["share"], expected["share"], atol=1e-5)


def test_a_file_keeps_factors_and_names_through_other_writers(tmp_path):
    (model, x, y, _), path = scenes(), tmp_path / "run.h5"
    run = pcx.PCX(model).fit(x, y)
    run.save(path)
    alone = pcx.PCX.load(path)
    pd.testing.assert_frame_equal(alone.factors(0), run.factors(0))
    alone.name_factor(0, 0, "red").save(path)
    run.name_factor(1, 0, "blue").save(path)
    pcx.PCX(model).fit(x, y).save(path)
    names = [pcx.PCX.load(path).factors(label).iloc[0] for label in (0, 1)]
    assert [(row["name"], row["named_by"]) for row in names] == [("red", "user"), ("blue", "user")]
    with pytest.raises(MismatchError, match="'red' on factor 0"):
        pcx.PCX(model).fit(x[:60], y[:60]).save(path)
    with pytest.raises(DataError, match="has the factors 0 to"):
        run.name_factor(0, 12, "none")


def test_update_keeps_the_names_of_unchanged_classes():
    model, x, y, _ = scenes()
    run = pcx.PCX(model).fit(x, y).name_factor(0, 0, "red").name_factor(1, 0, "blue")
    with pytest.warns(UserWarning, match="factors are dropped: red"):
        run.update((torch.cat([x, 0.9 * x[:40:4]]), torch.cat([y, y[:40:4]])))
    assert [run.factors(label)["name"][0] for label in (0, 1)] == ["", "blue"]


def test_a_run_without_samples_still_explains_and_says_what_factors_need(run, model, test):
    stored = pcx.PCX(model).fit(run.store_)
    assert "concept" in repr(stored.explain(test[0][0]))
    with pytest.raises(DataError, match="needs the training samples"):
        stored.factors(0)


def test_a_model_without_a_rule_for_epsilon_is_still_shown():
    class Wavy(nn.Module):
        def forward(self, x):
            return torch.special.i0(x)

    model, x, _, _ = scenes()
    model.insert(2, Wavy())
    run = pcx.PCX(model, "1", composite="mean_activation").fit(x)
    with pytest.warns(UserWarning, match="without factors"):
        assert "concept" in repr(run.explain(x[0]))


def test_a_run_is_saved_even_if_its_model_has_changed(tmp_path):
    model, x, y, _ = scenes()
    run = pcx.PCX(model).fit(x, y)
    model[4].weight.data += 1
    with pytest.warns(UserWarning, match="saved without some factors"):
        run.save(tmp_path / "run.h5")
    assert len(pcx.PCX.load(tmp_path / "run.h5").store_) == len(x)


def test_explain_says_what_counts_more_than_usual():
    model, x, y, _ = scenes()
    run = pcx.PCX(model, n_prototypes=1).fit(x, y)
    grass = np.flatnonzero(run.concepts.factors.of(0).directions.argmax(1) == 1)
    for factor in grass:
        run.name_factor(0, factor, "grass")
    meadow = torch.zeros(3, 16, 16)
    meadow[1] = 0.9
    headline, verdict, usage, *_ = run.explain(meadow).sentences()
    assert headline.startswith("The model predicts 0, mainly from grass (")
    assert "is unusual" in verdict
    assert "than usual" in usage
    assert (run.explain(meadow).factors["usage"][grass] == "more than usual").any()


def test_explain_says_when_the_best_output_is_no_class_of_the_run():
    model, x, y, _ = scenes()
    model[4] = nn.Linear(3, 3, bias=False)
    model[4].weight.data, model.class_names = torch.eye(3), ["tench", "lawn", "pug"]
    run = pcx.PCX(model, classes=[0, 2]).fit(x, y)
    assert "best output" not in repr(run.explain(x[1]))
    x[1, 1] = 1
    assert "The model's best output is lawn (1)" in repr(run.explain(x[1]))


def test_a_tables_explanation_names_its_columns():
    model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
    model[0].weight.data[:, [0, 2]] = 0
    model[0].weight.data.abs_(), model[2].weight.data.abs_()
    frame = pd.DataFrame(1 + torch.rand(40, 3).numpy(), columns=["age", "size", "dose"])
    assert "comes most from 'size'." in repr(pcx.PCX(model).fit(frame).explain(0))


def test_explain_takes_an_index_a_row_or_a_file_name(model, folder, test):
    run = pcx.PCX(model, preprocessing=pcx.Preprocessing(28, mean=(0.0,), std=(1.0,))).fit(folder)
    table = run.sample_table()
    file = table["file"][70]
    expected = repr(run.explain(folder / file))
    result = run.predict(folder)
    for sample in (
        70,
        np.int64(70),
        file,
        file.split("/")[1],
        table.iloc[70],
        result[70],
        result.to_frame().iloc[70],
    ):
        assert repr(run.explain(sample)) == expected
    assert repr(run.explain(pickle.loads(pickle.dumps(result))[70])) == expected

    x = test[0][:5].clone()
    result = run.predict(x)
    assert repr(run.explain(result[3])) == repr(run.explain(x[3]))
    of_a_slice = run.predict(x[2:])
    assert repr(run.explain(of_a_slice[1])) == repr(run.explain(result[3]))
    run.predict(x[0])
    gc.collect()
    assert of_a_slice.origin.data() is None  # a log of results holds no inputs
    x[3] = x[1]
    problems = {
        "has changed": result[3],
        "the result has 5": result,
        "does not hold its input": result.to_frame().iloc[2],
        "no longer has": pickle.loads(pickle.dumps(result[2])),
        "No training sample": 200,
    }
    for message, sample in problems.items():
        with pytest.raises(DataError, match=message):
            run.explain(sample)
