"""Against the real zennit-crp, which the extra `crp` installs."""

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.utils.data import TensorDataset

import pcx
from pcx.errors import MismatchError
from tests import reference as ref

pytest.importorskip("crp.attribution")
from crp.attribution import CondAttribution
from crp.concepts import ChannelConcept
from crp.helper import load_maximization, load_statistics
from crp.visualization import FeatureVisualization


def vgg():
    features = torchvision.models.vgg.make_layers([8, "M", 8, 8, "M"])
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(2048, 5)).eval()


def branches():
    def body(net, x):
        x = net.act(x)
        return net.join(torch.cat([net.left(x), net.right(x)], 1))

    model = ref.small(
        body, left=ref.conv(4, 2), right=ref.conv(4, 2), act=nn.ReLU(), join=nn.ReLU()
    )
    model.function = lambda n, x: n.head(n.pool(n.last(body(n, n.first(x)))).flatten(1))
    model.pool = nn.AdaptiveAvgPool2d(1)
    return model


CASES = {
    "vgg": (vgg, [{"y": [1], "5": [2]}, {"y": [1, 3], "5": [0, 7], "3": [1, 2, 3]}, {"y": [4]}]),
    "resnet": (
        lambda: ref.with_statistics(torchvision.models.resnet18()),
        [
            {"y": [7], "layer4": [5, 9, 11, 40]},
            {"y": [7], "layer4.0.conv1": [3, 4, 5], "layer2": [1, 2]},
        ],
    ),
    "branches": (branches, [{"y": [0], "left": [1]}, {"y": [2], "last": [1], "right": [0]}]),
}


@pytest.mark.parametrize("exclude_parallel", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_heatmaps_are_the_same(name, exclude_parallel):
    build, conditions = CASES[name]
    model, x = build(), torch.randn(1, 3, 64, 64)
    ours, peer = (
        pcx.CRP(model).heatmaps(x, conditions, exclude_parallel),
        CondAttribution(ref.folded(model)),
    )
    for heatmap, condition in zip(ours, conditions, strict=True):
        composite = ref.zennit_composite("epsilon_plus_flat")
        theirs = peer(
            x.clone().requires_grad_(), [condition], composite, exclude_parallel=exclude_parallel
        )
        assert theirs.heatmap.any()
        np.testing.assert_allclose(
            heatmap, theirs.heatmap[0], atol=1e-4 * theirs.heatmap.abs().max().item()
        )


def test_exported_references_are_the_ones_that_zennit_crp_finds(tmp_path):
    model, x = ref.folded(vgg()), torch.randn(90, 3, 64, 64)
    model[5].bias.data += 0.5  # a dead channel would leave only ties
    dataset = TensorDataset(x, torch.arange(90) % 2)
    with pytest.warns(UserWarning, match="labels"):
        pcx.export_crp(pcx.extract(model, dataset, "5"), tmp_path / "ours")
    ours, theirs = (
        FeatureVisualization(
            CondAttribution(model), dataset, {"5": ChannelConcept()}, path=str(tmp_path / name)
        )
        for name in ("ours", "theirs")
    )
    theirs.run(ref.zennit_composite("epsilon"), 0, 90)
    for kind in ("RelMax", "ActMax", "RelStats", "ActStats"):
        load = load_maximization if "Max" in kind else lambda *where: load_statistics(*where, 1)
        found, expected = (load(getattr(side, kind).PATH, "5") for side in (ours, theirs))
        np.testing.assert_array_equal(found[0], expected[0])
        np.testing.assert_allclose(found[1], expected[1], atol=1e-5)
        np.testing.assert_array_equal(found[2], expected[2])
    images = ours.get_max_reference([3], "5", r_range=(0, 2), plot_fn=None)[3]
    assert torch.equal(images, x[load_maximization(theirs.RelMax.PATH, "5")[0][:2, 3].copy()])


class Pairs(ChannelConcept):
    """Each concept is two neighbouring channels."""

    def attribute(self, relevance, mask=None, layer_name=None, abs_norm=True):
        return super().attribute(relevance, abs_norm=False).unflatten(1, (-1, 2)).sum(2)

    def mask(self, batch_id, concept_ids, layer_name=None):
        return super().mask(batch_id, [2 * c + i for c in concept_ids for i in (0, 1)])


def test_concept_objects_define_the_concepts(model, run, train, tmp_path):
    some, x = (train[0][:200], train[1][:200]), train[0][0]
    paired = pcx.PCX(model, concept=Pairs(), n_prototypes=1).fit(some)
    sums = run.transform(x).reshape(1, -1, 2).sum(2)
    np.testing.assert_allclose(paired.transform(x), sums / np.abs(sums).sum(), atol=1e-6)
    np.testing.assert_allclose(paired.heatmaps(x, [4]), run.heatmaps(x, [[8, 9]]), atol=1e-7)
    assert paired.explain(x).plot().axes
    paired.save(tmp_path / "run.h5")
    with pytest.raises(MismatchError, match="concept="):
        pcx.PCX.load(tmp_path / "run.h5", model)
    plain = pcx.PCX(model, concept=ChannelConcept(), n_prototypes=1).fit(some)
    np.testing.assert_allclose(plain.transform(x), run.transform(x), atol=1e-6)
