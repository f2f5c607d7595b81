import copy

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torch import nn

from pcx import PCXError
from pcx.casebased import ProtoPNet
from pcx.casebased.inspection.localise import LOCALISATIONS
from pcx.data.preprocessing import Preprocessing


def test_points_add_up(trained, kind, test):
    model, x = trained(kind), test[0][3]
    for label in (None, "bag"):
        explanation = model.explain(x, label)
        output, points = model(x[None])[0], explanation.prototypes["points"].sum()
        assert explanation.score == pytest.approx(output[explanation.label].item(), abs=1e-3)
        if kind == "ProtoTree":
            arrivals = model.head.arrivals(model.score(model.extractor(x[None])))[0]
            gains = arrivals.exp() * model.head.leaves.softmax(1)[:, explanation.label]
            best = arrivals[gains.argmax()]
            assert points == pytest.approx(best.item(), abs=1e-3)
        else:
            assert points + explanation.bias == pytest.approx(explanation.score, abs=1e-3)


@pytest.mark.parametrize("localisation", LOCALISATIONS)
def test_every_localisation_gives_maps_and_a_figure(trained, kind, localisation, test):
    explanation = trained(kind).explain(test[0][3], top=2, localisation=localisation)
    assert explanation.maps.shape == (len(explanation.shown), 28, 28)
    assert (explanation.maps.min((1, 2)) == 0).all() and (explanation.maps.max((1, 2)) == 1).all()
    view = ["box", "crop", "heatmap"][len(localisation) % 3]
    assert len(explanation.plot(view).axes[0].images) == 2 * len(explanation.shown)


def finished(values):
    values = gaussian_filter(values.abs().mean(0).detach().numpy(), 5 * 28 / 224)
    return (values - values.min()) / np.ptp(values)


def test_backprop_is_the_gradient_of_the_score(trained, test):
    model, x = trained("ProtoPNet"), test[0][3:4].clone().requires_grad_()
    explanation = model.explain(x.detach(), top=2, localisation="backprop")
    for j, found in zip(explanation.shown, explanation.maps, strict=True):
        (gradient,) = torch.autograd.grad(model.score(model.extractor(x))[0, j], x)
        np.testing.assert_allclose(found, finished(gradient[0]), atol=2e-3)


def test_prp_follows_its_definition():
    first, second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 5, 3)
    model = ProtoPNet(nn.Sequential(first, nn.ReLU(), second), 2, add_on=["Sigmoid"]).double()
    model.preprocessing = Preprocessing(28, mean=(0.5,) * 3, std=(0.5,) * 3)
    first, second, x = first.double(), second.double(), torch.rand(1, 3, 28, 28).double() * 2 - 1
    explanation = model.explain(x, top=1, localisation="prp")

    def divide(relevance, terms):
        inputs = [value.detach().requires_grad_() for value, _ in terms]
        total = sum(torch.conv2d(a, w) for a, (_, w) in zip(inputs, terms, strict=True))
        parts = torch.autograd.grad(total, inputs, (relevance / total).nan_to_num().detach())
        return sum(a * part for a, part in zip(inputs, parts, strict=True))

    hidden = first(x).relu()
    squares = (
        second(hidden).sigmoid()[0]
        - model.similarity.prototypes[explanation.shown[0], :, None, None]
    ) ** 2
    relevance = (1 / squares) / (1 / squares).sum(0) * (squares.sum(0) == squares.sum(0).min())
    relevance = divide(relevance[None], [(hidden, second.weight.relu())])
    relevance = divide(
        relevance, [(x + 1, first.weight.relu()), (x - 1, first.weight.clamp(max=0))]
    )
    np.testing.assert_allclose(explanation.maps[0], finished(relevance[0]), atol=1e-4)


def test_global_figures_and_report(trained, kind, tmp_path):
    model = trained(kind)
    assert any(ax.images for ax in model.plot_prototypes("bag", view="heatmap").axes)
    page = model.report(tmp_path / "r.html").read_text()
    assert page.count("From image ") == len(model.prototype_table())
    if kind == "ProtoTree":
        assert len(model.plot_tree(depth=7).axes[0].images) == model.n_prototypes
        assert page.count('{"caption":') == len(model.head.leaves)


def test_class_names_stay_text(untrained, few, tmp_path):
    model = untrained("ProtoPNet")
    with pytest.raises(PCXError, match="source patches"):
        model.report(tmp_path)
    model.find_sources(few).class_names[0] = "<script>$_^$"
    assert "<script>" not in model.report(tmp_path).read_text()
    model.explain(few[0][0], 0).plot().savefig(tmp_path / "x.png")


def test_linear_activation_and_hard_trees_are_explained(trained, model, few):
    linear = ProtoPNet(model, 10, prototypes_per_class=2, activation="linear")
    assert set(linear.explain(few[0][0], 2).shown) == {4, 5}
    tree = copy.deepcopy(trained("ProtoTree"))
    tree.inference = "greedy"
    assert tree.explain(few[0][0], localisation="backprop").maps.max() == 1
