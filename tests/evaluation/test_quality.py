import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.profiler import profile

from pcx import ConceptModel, PCXError
from pcx.evaluation import prototype_metrics as metrics
from pcx.evaluation import prototype_quality
from pcx.relevance.bases import Directions
from pcx.relevance.engine import Engine
from pcx.relevance.replay import Replay
from tests import reference as ref


def test_known_values():
    assert metrics.sparseness(np.array([[0.5, -0.5, 0, 0]])) == pytest.approx(29.2893, abs=1e-4)
    assert metrics.stability(np.eye(10), 1, 0) == pytest.approx(0)  # self-pairs would give 18
    labels = np.repeat(np.arange(4), 40)
    apart = np.eye(4)[labels] + 0.01 * np.random.default_rng(0).normal(size=(160, 4))
    assert metrics.stability(apart[:80], 2, 0) > 99
    assert metrics.coverage_and_outliers(apart, labels, [2, 0, 1], [3], 0) == (100, 100)


def logits_without(model, x, layer, keep):
    with model.get_submodule(layer).register_forward_hook(
        lambda m, i, out: out * keep[..., None, None]
    ):
        return model(x).detach()


def skip_in_place(net, x):
    x += net.branch(x).relu()
    return x


@pytest.mark.parametrize("layer", ["first", "branch", "last"])
def test_replay_equals_a_whole_pass(layer):
    model, x = ref.small(skip_in_place, branch=ref.conv()), torch.randn(3, 3, 6, 6)
    engine = Engine(model, x)
    replay = Replay(engine, x, found := engine.select([layer])[0])
    for _ in range(3):
        keep = torch.rand(3, found.concepts) > 0.5
        with profile() as calls:
            logits = replay.logits(keep)
        torch.testing.assert_close(logits, logits_without(model, x, layer, keep))
    assert any("conv" in event.name for event in calls.events()) == (layer != "last")


def test_faithfulness_equals_the_naive_recipe(model, run, train, test):
    x, y = test[0][:40], test[1][:40]
    table = prototype_quality(model, train, (x, y), composites=["epsilon"])
    correct, store = model(x).argmax(1) == y, run.store_
    x, y, used = x[correct], y[correct], store.labels == store.predictions
    means = np.array(
        [store.vectors()[used & (store.labels == label)].mean(0) for label in y.tolist()]
    )
    ranks, counts = torch.tensor((-means).argsort(1).argsort(1)), np.linspace(0, 96, 30).round()
    curves = np.array(
        [logits_without(model, x, "features", ranks >= n)[range(len(y)), y] for n in counts]
    )
    areas = ((curves[0] - (curves[1:] + curves[:-1]) / 2) * np.diff(counts)[:, None] / 96).sum(0)
    assert table["faithfulness"][0] == pytest.approx(
        np.mean([areas[y == c].mean() for c in y.unique()]), rel=1e-3
    )


def test_coverage_does_not_read_the_label():
    """The features say almost nothing, so only a leak could tell the classes apart."""
    labels = torch.arange(400) // 100
    x = 1 + torch.rand(400, 40) + 0.1 * torch.eye(40)[labels]
    x[:, 36:] = 1 + 0.01 * torch.eye(4)[labels]
    head = nn.Linear(40, 4)
    head.weight.data[:, :36] *= 1e-4
    head.weight.data[:, 36:], head.bias.data = torch.eye(4), torch.zeros(4)
    arguments = nn.Sequential(nn.Identity(), head), (x, labels), (x[::9], labels[::9]), ["0"]
    options = {"composites": ["epsilon", "mean_activation"]}
    leaked = prototype_quality(*arguments, label_leak=True, **options)["coverage"]
    honest = prototype_quality(*arguments, **options)["coverage"]
    assert leaked[0] == 100
    assert leaked[1] == honest[1] < 60


def test_the_whole_table(model, train, test):
    table = prototype_quality(
        model, train, test, ["features.4", "features"], train_samples=300, test_samples=8
    )
    assert table.shape == (12, 7)
    assert table.notna().all().all()
    by_score = table.set_index(["composite", "layer"])["sparseness"]
    assert by_score["epsilon", "features"] > by_score["max_activation", "features"]


def test_a_shared_target_is_one_output_the_mean_of_the_logits():
    model, x = ref.small(), torch.randn(4, 3, 6, 6)
    engine = Engine(model, x, "input_x_gradient")
    layers = engine.select(["first"])
    found = engine.concepts(engine.forward(x, layers), layers, torch.full((4, 3), 1 / 3))[0]
    averaged = ref.Net(lambda n, x: n.inner(x).mean(1, keepdim=True), inner=model)
    relevance = ref.gradient_times_activation(averaged, x, "inner.first")
    assert ref.l1(found.vectors, ref.shares(relevance * averaged(x)[..., None, None])) < 1e-4


def test_settings_are_inherited():
    inner = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    x = 5 * torch.randn(90, 4)
    data = x, inner(x)[:, [2, 0]].argmax(1)
    two_heads = ref.Net(lambda n, x: (n.other(x), n.inner(x)), inner=inner, other=nn.Linear(4, 3))
    model = ConceptModel(two_heads, "inner.1", output=1, classes=[2, 0])
    found = prototype_quality(model, data, data, composites=["epsilon"])
    expected = prototype_quality(inner, data, data, "1", composites=["epsilon"], classes=[2, 0])
    assert found["layer"].tolist() == ["inner.1"]
    pd.testing.assert_frame_equal(found.drop(columns="layer"), expected.drop(columns="layer"))


def test_settings_that_would_give_wrong_numbers_are_refused(run, train):
    class OtherTask:
        def targets(self, outputs, labels):
            raise NotImplementedError

    for settings, message in [
        ({"basis": Directions(torch.randn(96, 96))}, "without basis="),
        ({"task": OtherTask()}, "only for classification"),
    ]:
        with pytest.raises(PCXError, match=message):
            prototype_quality(ConceptModel.of(run, **settings), train, train)
