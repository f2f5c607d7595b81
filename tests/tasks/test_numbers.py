"""Regression and embeddings."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestCentroid
from torch import nn
from torch.nn import functional

import pcx
from pcx import PCX, DataError, ModelError


def mlp(outputs, bias=False):
    layers = nn.Linear(6, 24, bias=bias), nn.ReLU(), nn.Linear(24, 16, bias=bias), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(16, outputs, bias=bias))


@pytest.mark.parametrize("reference", [None, [0.1, -0.05]])
@pytest.mark.parametrize("layer", ["0", "3"])
def test_relevance_adds_up_to_the_distance_from_the_reference(layer, reference):
    model, x = mlp(2), torch.randn(300, 6)
    values = model(x).detach()
    run = PCX(model, layer, task=pcx.Regression(reference), n_prototypes=1).fit(x, values)
    distances = values - (values.mean(0) if reference is None else torch.tensor(reference))
    np.testing.assert_allclose(run.store_.totals(), distances.abs().flatten(), 1e-3, 1e-6)
    np.testing.assert_allclose(run.predict(x).value, values.flatten(), atol=1e-6)


def test_a_linear_head_gives_each_concept_its_shapley_value():
    model, x = mlp(1, bias=True), torch.randn(200, 6)
    values, hidden = model(x).detach()[:, 0], model[:4](x).detach()
    run = PCX(model, "3", n_prototypes=1).fit(x, values)
    shapley = (hidden - hidden.mean(0)) * model[4].weight.detach()
    expected = functional.normalize(shapley * (values - values.mean()).sign()[:, None], p=1)
    assert run.task_ == "regression"
    np.testing.assert_allclose(run.transform(x), expected, atol=1e-4)
    by_range = [values[run.store_.predictions == label] for label in range(4)]
    assert all(low.max() < high.min() for low, high in pairwise(by_range))
    for label in (0, 3):  # both lie far from the reference, so most of their relevance leads away
        assert run.factors(label)["share"].sum() > 0.3


@pytest.mark.parametrize("centres_itself", [False, True])
def test_a_column_counts_by_its_distance_from_its_mean(centres_itself):
    x = torch.randn(200, 3) + torch.tensor([0, 2000, 5])

    class Linear(nn.Sequential):
        def forward(self, rows):
            return super().forward(rows - x.mean(0) if centres_itself else rows)

    model = Linear(nn.Linear(3, 4), nn.Linear(4, 1))
    run = PCX(model, task="regression", n_prototypes=1).fit(x)
    row = x[model(x).argmin()]
    shapley = (row - x.mean(0)) * (model[1].weight @ model[0].weight)[0].detach()
    np.testing.assert_allclose(run.heatmaps(row, [{}])[0], -shapley, atol=1e-3)


def test_a_regression_knows_how_often_it_is_off(tmp_path):
    model, x = nn.Sequential(mlp(1, bias=True), nn.Sigmoid()), torch.randn(1200, 6)
    values = model(x).detach()[:, 0]
    labels = values + values.std() * torch.randn(1200) * (values > values.mean())
    task = pcx.Regression(tolerance=values.std().item())
    PCX(model, task=task, n_prototypes=1).fit(x[:800], labels[:800]).save(tmp_path / "run.h5")
    run = PCX.load(tmp_path / "run.h5", model)
    result = run.predict(x[800:])
    np.testing.assert_allclose(result.value, values[800:], atol=1e-6)
    is_noisy = result.label >= 2
    assert result.p_error[is_noisy].mean() == pytest.approx(0.32, abs=0.08)  # beyond one deviation
    assert result.p_error[~is_noisy].mean() < 0.1 and 0.02 < result.is_outlier.mean() < 0.09
    assert run.task.tolerance == task.tolerance
    with pytest.raises(DataError, match="scale"):
        PCX(model).fit(x, 100 * labels)


class Encoder(nn.Sequential):
    def forward(self, x):
        return functional.normalize(super().forward(x))


def blobs(count):
    labels = torch.arange(count) % 3
    return 6 * torch.eye(6)[labels] + torch.randn(count, 6), labels


def test_an_embedding_is_explained_by_its_nearest_centre(tmp_path):
    model, (x, labels), (new, _) = Encoder(*mlp(32)), blobs(120), blobs(600)
    ids = np.array([7, 1005, 3])[labels]
    run = PCX(model, n_prototypes=1).fit(x, ids)
    nearest = NearestCentroid().fit(model(x).detach(), ids)
    result = run.predict(new)
    assert run.task_ == "embedding" and 0.01 < result.is_outlier.mean() < 0.1
    assert (result.label == nearest.predict(model(new).detach())).mean() > 0.99
    biases = run.concept_model_.task.bias[run.store_.targets]
    np.testing.assert_allclose(run.store_.totals(), run.store_.logits - biases, rtol=1e-3)
    run.save(tmp_path / "run.h5")
    np.testing.assert_allclose(
        PCX.load(tmp_path / "run.h5", model).predict(new).p_value, result.p_value
    )


def test_without_labels_the_centres_are_clusters(tmp_path):
    model, (x, labels) = Encoder(*mlp(32)), blobs(150)
    run = PCX(model, store=tmp_path / "store.h5").fit(x)
    assert adjusted_rand_score(labels, run.predict(x).label) > 0.8
    assert PCX(model, store=tmp_path / "store.h5").fit(x).store_.id == run.store_.id
    assert len(PCX(model, task=pcx.Embedding(clusters=5)).fit(x).classes_) == 5
    with pytest.raises(DataError, match="which cluster"):
        PCX(model, class_names=["a", "b", "c"]).fit(x)
    with pytest.raises(DataError, match="unlabelled=True"):
        PCX(model, task=pcx.Embedding(clusters=5)).fit(x, labels)


def test_512_outputs_are_not_silently_taken_for_classes():
    model, (x, labels) = mlp(512), blobs(90)
    with pytest.raises(ModelError, match="task='embedding'"):
        PCX(model).fit(x)
    with pytest.raises(DataError, match="task='embedding'"):
        PCX(model).fit(x, labels)
    assert len(PCX(model, task="embedding").fit(x, labels).classes_) == 3
