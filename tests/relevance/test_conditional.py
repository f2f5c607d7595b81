import numpy as np
import pytest
import timm
import torch
import transformers as hf
from torch import nn

from pcx import CRP
from pcx.errors import DataError, ModelError
from tests import reference as ref


@pytest.fixture
def x():
    return torch.randn(1, 3, 6, 6)


def residual():
    return ref.small(lambda n, x: (x.relu() + n.branch(x.relu())).relu(), branch=ref.conv())


@pytest.mark.parametrize("composite", [None, "epsilon", "signed_gamma"])
def test_the_heatmaps_of_all_concepts_add_up(composite, x):
    crp = CRP(residual(), composite)
    whole, *parts = crp.heatmaps(x, [{"y": 1}, *({"y": [1], "last": [c]} for c in range(5))])
    np.testing.assert_allclose(sum(parts), whole, atol=1e-5 * np.abs(whole).max())


def test_a_heatmap_sums_to_its_concepts_relevance_whatever_the_sign(x):
    model = residual()
    store = ref.extract(model, x, ["branch", "last"], composite="epsilon_plus_flat")
    y = int(store.predictions[0])
    for layer in store.layers:
        shares = store.vectors(layer)[0]
        maps = CRP(model).heatmaps(x, [{"y": y, layer: c} for c in range(len(shares))])
        expected = shares / shares.sum() * store.totals(layer)[0]
        np.testing.assert_allclose(maps.sum((1, 2)), expected, atol=1e-3 * np.abs(expected).max())
    assert (store.vectors("last") < 0).any()


def test_a_branch_channel_shows_only_its_own_flow_and_a_dead_one_nothing(x):
    model = residual()
    model.branch.weight.data[2] = 0
    dead = {"y": 0, "branch": 2}
    assert not CRP(model).heatmaps(x, dead).any()
    assert CRP(model).heatmaps(x, dead, exclude_parallel=False).any()


def test_zero_pixels_and_preprocessing_in_the_model_keep_their_relevance(x):
    inner, x = ref.small(), x.relu()
    model = ref.Net(lambda n, x: n.inner((x - 0.5) / 0.25), inner=inner)
    for net, same in ((inner, x), (model, (x - 0.5) / 0.25)):
        heatmap = CRP(net).heatmaps(x, {"y": 0})
        assert heatmap.sum() == pytest.approx(inner(same)[0, 0].item(), rel=1e-2)
    np.testing.assert_allclose(heatmap, CRP(inner).heatmaps(same, {"y": 0}), atol=1e-7)


def test_local_relevance_is_the_masked_heatmap(x):
    crp, mask = CRP(residual()), np.tril(np.ones((6, 6), bool))
    maps = crp.heatmaps(x, [{"y": 2, "last": c} for c in range(5)])
    table = crp.local_relevance(x, mask, "last", 2).sort_values("concept")
    np.testing.assert_allclose(table["relevance"], (maps * mask).sum((1, 2)), atol=1e-7)
    with pytest.raises(DataError, match="shape"):
        crp.local_relevance(x, mask[:3], "last", 2)


def test_the_graph_of_a_dense_network_follows_the_weights():
    model = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 2))
    x = torch.randn(1, 3)
    concept = int(model[:4](x).argmax())
    parts = (model[:2](x)[0] * model[2].weight[concept] * model[4].weight[1, concept]).detach()
    shares, ids = (parts / parts.abs().sum()).topk(1)
    edge = CRP(model).graph(x, "2", concept, y=1, widths=(1, 1))
    assert edge[["lower_layer", "lower_concept"]].values.tolist() == [["0", ids.item()]]
    assert edge["share"][0] == pytest.approx(shares.item(), rel=1e-4)


def test_transformer_heatmaps_conserve_relevance():
    vit = timm.create_model("vit_tiny_patch16_224", img_size=32, embed_dim=24, depth=2)
    config = hf.BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    cases = [
        (vit, torch.randn(1, 3, 32, 32), (1, 32, 32)),
        (hf.BertForSequenceClassification(config), torch.randint(1, 9, (1, 7)), (1, 7)),
    ]
    for model, x, shape in cases:
        output = ref.without_constants(model)(x)
        heatmap = CRP(model).heatmaps(x, {"y": 1})
        assert heatmap.shape == shape
        assert heatmap.sum() == pytest.approx(
            getattr(output, "logits", output)[0, 1].item(), rel=1e-2
        )


def test_signed_gamma_follows_its_formula():
    layer, x = nn.Linear(6, 2), torch.randn(1, 6)
    model = nn.Sequential(layer)
    for sign in (1, -1):
        layer.weight.data *= sign
        layer.bias.data *= sign
        z, parts = (
            layer(x)[0, 0].detach(),
            torch.cat([x[0] * layer.weight[0], layer.bias[:1]]).detach(),
        )
        parts = parts * torch.where(parts * z > 0, 1.25, 1)
        heatmap = CRP(model, "signed_gamma").heatmaps(x, {"y": 0})[0]
        np.testing.assert_allclose(heatmap, z * parts[:6] / parts.sum(), rtol=1e-4)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ({"y": 3}, "0 to 2"),
        ({"y": 0, "last": -1}, "0 to 4"),
        ({}, "needs a class"),
        ({"y": 0, "a": 0, "b": 0}, "parallel"),
    ],
)
def test_bad_conditions_are_explained(condition, message, x):
    model = ref.small(lambda n, x: n.a(x) + n.b(x), a=ref.conv(), b=ref.conv())
    with pytest.raises(ModelError, match=message):
        CRP(model).heatmaps(x, condition)
