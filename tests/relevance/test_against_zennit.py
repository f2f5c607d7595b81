import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from zennit import composites, rules, types
from zennit.core import BasicHook, Hook
from zennit.torchvision import ResNetCanonizer

from pcx.errors import ModelError
from pcx.relevance.composites import describe
from tests import reference as ref

STAGES = ["layer1", "layer2", "layer3", "layer4"]


@pytest.mark.parametrize("name", ["epsilon", "epsilon_plus_flat"])
def test_resnet_stages_equal_zennit_in_both_forms(name):
    model, x = ref.with_statistics(torchvision.models.resnet18()), torch.randn(3, 3, 64, 64)
    other = timm.create_model("resnet18")
    other.load_state_dict(model.state_dict())
    expected = ref.zennit_relevance(ref.folded(model), ref.zennit_composite(name), x, STAGES)
    for form in (model, other):
        store = ref.extract(form, x, STAGES, composite=name)
        for stage, relevance in zip(STAGES, expected, strict=True):
            assert ref.l1(store.vectors(stage), ref.shares(relevance)) < 1e-4


class Halve(Hook):
    def backward(self, module, grad_input, grad_output):
        return tuple(gradient / 2 for gradient in grad_input)


class Cubed(BasicHook):
    def __init__(self):
        super().__init__(param_modifiers=[lambda value, _: value.abs() ** 3], input_modifiers=[abs])


def with_convolutions(rule, *others):
    layer_map = [*others, *ref.BASE, (types.Convolution, rule), (nn.Linear, rules.Epsilon())]
    return composites.LayerMapComposite(layer_map)


COMPOSITES = {name: kind for name, kind in composites.COMPOSITES.items() if "box" not in name} | {
    "box": lambda: composites.EpsilonGammaBox(torch.tensor(-3.0), torch.tensor(3.0)),
    "flat everywhere": lambda: with_convolutions(rules.Flat()),
    "w square": lambda: with_convolutions(rules.WSquare()),
    "large epsilon": lambda: with_convolutions(rules.Epsilon(0.5)),
    "own basic hook": lambda: with_convolutions(Cubed()),
    "own hook": lambda: composites.LayerMapComposite([(nn.ReLU, Halve())]),
    "rule for pooling": lambda: with_convolutions(rules.ZPlus(), (nn.MaxPool2d, rules.Norm())),
}


def vgg_like():
    return nn.Sequential(
        ref.conv(3, 6, True), nn.ReLU(), ref.conv(6, 6, True), nn.ReLU(), nn.MaxPool2d(2),
        ref.conv(6, 8, True), nn.ReLU(), nn.Flatten(),
        nn.Linear(128, 9), nn.ReLU(), nn.Linear(9, 3),
    ).eval()  # fmt: skip


@pytest.mark.parametrize("name", COMPOSITES)
def test_every_composite_equals_zennit(name):
    model, x, layers = vgg_like(), torch.randn(4, 3, 8, 8), ["0", "1", "4", "5", "8"]
    expected = ref.zennit_relevance(model, COMPOSITES[name](), x, layers)
    store = ref.extract(model, x, layers, composite=COMPOSITES[name]())
    for layer, relevance in zip(layers, expected, strict=True):
        assert ref.l1(store.vectors(layer), np.nan_to_num(ref.shares(relevance))) < 2e-3, layer


def test_six_scores_follow_their_formulas():
    model, x = vgg_like(), torch.randn(4, 3, 8, 8)
    activation, logit = model[:3](x).detach(), model(x).max(1).values.detach()
    relevance = ref.gradient_times_activation(model, x, "2")
    expected = {
        "epsilon": ref.shares(relevance),
        "input_x_gradient": ref.shares(relevance * logit[:, None, None, None]),
        "max_activation": activation.amax((2, 3)),
        "mean_activation": activation.mean((2, 3)),
    }
    for name in ("guided_backprop", "epsilon_plus_flat"):
        expected[name] = ref.shares(ref.zennit_relevance(model, COMPOSITES[name](), x, ["2"])[0])
    for name, values in expected.items():
        assert ref.l1(ref.vectors(model, x, "2", composite=name), values) < 1e-4, name


@pytest.mark.parametrize("name", ["epsilon_plus_flat", "guided_backprop"])
def test_functional_calls_get_the_rules_of_their_modules(name):
    def functional(net, x):
        x = nn.functional.conv2d(x.relu(), net.middle.weight, padding=1)
        return torch.relu_(x)

    modules = ref.small(lambda n, x: n.act(n.middle(n.act(x))))
    modules.middle, modules.act = ref.conv(), nn.ReLU()
    other, x = ref.small(functional), torch.randn(2, 3, 6, 6)
    other.first, other.middle, other.last, other.head = (
        modules.first, modules.middle, modules.last, modules.head,
    )  # fmt: skip
    first, second = (ref.vectors(m, x, "first", composite=name) for m in (modules, other))
    assert ref.l1(first, second) < 1e-5


def test_first_layer_is_the_one_that_runs_first():
    ordered = ref.small()
    shuffled = ref.Net(ordered.function, last=ordered.last, head=ordered.head, first=ordered.first)
    x = torch.randn(2, 3, 6, 6)
    first, second = (
        ref.vectors(m, x, "first", composite="epsilon_plus_flat") for m in (ordered, shuffled)
    )
    assert ref.l1(first, second) < 1e-6


def test_composites_are_told_apart_by_their_settings():
    assert describe(composites.EpsilonPlusFlat()) == "epsilon_plus_flat"
    assert describe(composites.EpsilonPlus(canonizers=[ResNetCanonizer()])) == "epsilon_plus"
    names = [describe(with_convolutions(rules.Gamma(gamma))) for gamma in (0.1, 0.1, 0.2)]
    assert names[0] == names[1] != names[2]


@pytest.mark.parametrize(("name", "message"), [("eps", "one of"), ("epsilon_gamma_box", "low=")])
def test_unusable_composite_names_are_explained(name, message):
    with pytest.raises(ModelError, match=message):
        ref.vectors(vgg_like(), torch.randn(2, 3, 8, 8), composite=name)
