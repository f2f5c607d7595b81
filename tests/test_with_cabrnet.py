"""Against CaBRNet itself. `.ci/run` installs it."""

import copy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from pcx import PCXError, Preprocessing
from pcx.casebased import load_checkpoint
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.plan import Epoch
from pcx.casebased.training.projection import project
from pcx.evaluation import explanation_benchmark, perturbation, pointing_game
from pcx.evaluation.explanations.faithfulness import PERTURBATIONS
from pcx.interpretation import Patches

cab = pytest.importorskip("tests.cabrnet_models", exc_type=ImportError)
pytestmark = pytest.mark.filterwarnings("ignore:This ProtoPool")

HEADS = {
    "ProtoPNet": {"num_proto_per_class": 4},
    "ProtoTree": {"depth": 4, "leaves_init_mode": "NORMAL"},
    "ProtoPool": {"num_prototypes": 12, "num_slots_per_class": 2},
    "PIPNet": {"use_bias": True},
}


@pytest.fixture
def data():
    return torch.randn(18, 3, 48, 48), torch.arange(18) % 3


@pytest.fixture
def loader(data):
    return DataLoader(TensorDataset(*data), 6)


@pytest.fixture
def pair(tmp_path):
    def make(name, change=lambda model: None, similarity=None, **head):
        config = cab.architecture(name, 3, "layer2", similarity=similarity, **HEADS[name] | head)
        peer = cab.build(config)
        change(peer)
        return peer, load_checkpoint(cab.save(peer, config, tmp_path, 48))

    return make


def output(peer, x):
    return peer(x)[2 if type(peer).__name__ == "PIPNet" else 0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in HEADS),
        ("ProtoPNet", {"similarity": {"name": "LegacyProtoPNetSimilarity"}}),
        ("ProtoPNet", {"similarity": {"name": "CosineSimilarity"}}),
        ("ProtoTree", {"similarity": {"name": "LegacyProtoTreeSimilarity"}}),
        ("ProtoPool", {"compatibility_mode": True}),
        (
            "ProtoTree",
            {
                "log_probabilities": True,
                "similarity": {
                    "name": "ProtoTreeSimilarity",
                    "params": {"log_probabilities": True},
                },
            },
        ),
    ],
)
def test_checkpoints_give_its_logits(pair, data, name, options, tmp_path):
    peer, model = pair(name, **options)
    model.save(tmp_path / "saved")
    for each in (model, load_checkpoint(tmp_path / "saved")):
        torch.testing.assert_close(each(data[0]), output(peer, data[0]), atol=1e-4, rtol=0)
    assert model.preprocessing == Preprocessing((48, 48), 48)


@pytest.mark.parametrize("variant", ["ProtoPNet", "disabled", "ProtoTree", "ProtoPool"])
def test_projected_and_pruned_checkpoints_too(pair, data, loader, variant):
    def finish(peer):
        if variant == "ProtoPool":
            slots = peer.classifier.proto_slot_map
            slots.data = (slots == slots.amax(1, keepdim=True)).float()
        peer.project(loader, device="cpu")
        if variant == "ProtoTree":
            peer.prune(0.6)
        elif variant == "ProtoPool":
            peer.prune(device="cpu")
        else:
            peer.prune(loader, 3, 6, variant == "disabled", device="cpu")

    name = variant.replace("disabled", "ProtoPNet")
    peer, model = pair(name, finish)
    x = torch.cat([data[0], torch.randn_like(data[0])])
    torch.testing.assert_close(model(x), output(peer, x), atol=1e-4, rtol=0)
    active = [j for j in range(peer.num_prototypes) if peer.prototype_is_active(j)]
    assert model.prototype_table().index.tolist() == active and len(active) < 12
    model.find_sources(data)
    assert model.explain(x[-1]).plot().axes


@pytest.mark.parametrize("name", HEADS)
def test_losses_and_their_gradients_equal_its_own(pair, data, name):
    (peer, model), (x, y) = pair(name), data
    weights = {"cross_entropy": 1, "cluster": 0.8, "separation": -0.08, "l1": 1e-4}
    weights |= {"orthogonality": 1, "alignment": 1, "presence": 1}
    peer._compatibility_mode = name == "PIPNet"  # the published, halved slope of the alignment
    torch.manual_seed(1)
    expected = peer.loss(peer(x, gumbel_scale=5), y[:9] if name == "PIPNet" else y)[0]
    torch.manual_seed(1)
    terms = model.assess(model.extractor(x), y, Epoch("", {}, {}, sharpness=5)).terms
    loss = sum(weights[key] * term for key, term in terms.items())
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    firsts = next(model.parameters()), next(peer.parameters())
    ours, theirs = (torch.autograd.grad(*p)[0] for p in zip((loss, expected), firsts, strict=True))
    torch.testing.assert_close(ours, theirs, atol=1e-3 * theirs.abs().max().item(), rtol=0)


def test_an_epoch_gives_its_leaves(pair, data, loader):
    peer, model = pair("ProtoTree")
    peer.requires_grad_(False).classifier.prototypes.requires_grad_()
    peer.train_epoch({"train_set": loader}, torch.optim.SGD([peer.classifier.prototypes], 0), "cpu")
    with torch.no_grad():
        for number, (x, y) in enumerate(loader):
            model.assess(model.extractor(x), y, None).after_step(number, len(loader))
    leaves = torch.cat([leaf._relative_distribution for leaf in peer.classifier.tree.leaves])
    torch.testing.assert_close(model.head.leaves, leaves, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["ProtoPNet", "ProtoTree", "ProtoPool"])
def test_projection_and_pruning_equal_its_own(pair, data, loader, name):
    peer, model = pair(name)
    if name == "ProtoPool":
        peer.classifier.proto_slot_map.data = model.head.hard_choice()
    found = peer.project(loader, device="cpu")
    project(model, feed := Feed(model, data))
    ours = zip(model.sources.index.tolist(), model.sources.cell.tolist(), found, strict=True)
    for index, cell, row in ours:
        assert index == row["img_idx"] and (index < 0 or cell == 6 * row["h"] + row["w"])
    if name == "ProtoPNet":
        peer.prune(loader, 2, 6, device="cpu")
        model.prune(feed, 6, 2)
    elif name == "ProtoTree":
        peer.prune(0.6)
        torch.testing.assert_close(
            copy.deepcopy(model).prune(0.6)(data[0] + 1), peer(data[0] + 1)[0], atol=1e-4, rtol=0
        )
    torch.testing.assert_close(
        model.similarity.prototypes, peer.classifier.prototypes[..., 0, 0], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("ours", "theirs"), [("upsampling", "cubic_upsampling"), ("backprop", "saliency")]
)
def test_maps_equal_its_own(pair, ours, theirs):
    from cabrnet.core.visualization.visualizer import SUPPORTED_ATTRIBUTION_FUNCTIONS

    (peer, model), x = pair("ProtoPNet"), torch.randn(1, 3, 224, 224)
    explanation = model.explain(x, top=1, localisation=ours)
    expected = SUPPORTED_ATTRIBUTION_FUNCTIONS[theirs](
        model=peer,
        img=Image.new("RGB", (224, 224)),
        img_tensor=x,
        proto_idx=explanation.shown[0],
        device="cpu",
        location="max" if ours == "backprop" else None,
        normalize=True,
    )
    np.testing.assert_allclose(explanation.maps[0], expected, atol=2e-3)


def test_mixed_slots_are_not_explained_until_hardened(pair, data):
    model = pair("ProtoPool")[1]
    with pytest.raises(PCXError, match="harden"):
        model.explain(data[0][0])
    explanation = model.harden().explain(data[0][0])
    assert explanation.prototypes["points"].sum() == pytest.approx(explanation.score, abs=1e-4)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 300), st.floats(0.01, 0.9))
def test_pointing_games_equal_its_own(seed, levels, share):
    from cabrnet.core.evaluation.relevance_analysis import pg_energy_relevance, pg_mask_relevance

    rng = np.random.default_rng(seed)
    heat, mask = rng.integers(levels, size=(13, 17)) / levels, rng.random((13, 17)) < 0.4
    assert pointing_game(heat, mask)[0] == pytest.approx(pg_energy_relevance(heat, mask[..., None]))
    expected = pg_mask_relevance(heat, mask[..., None], share)
    assert pointing_game(heat, mask, "mask", share)[0] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["ProtoPNet", "ProtoTree"])
def test_perturbation_and_pointing_equal_its_own_on_a_checkpoint(pair, name):
    from cabrnet.core.evaluation import local_perturbation_analysis, relevance_analysis
    from sklearn.datasets import load_sample_image

    def draw_near(peer):  # so that the tree finds its prototypes present
        peer.extractor.add_on[-2].weight.data *= 0.3
        z = peer.extractor(Preprocessing(48)(image)[None])[0].flatten(1).T
        peer.classifier.prototypes.data = z[: peer.num_prototypes, :, None, None] + 0.01
        peer.classifier.prototypes.data[4:] += 0.01
        if name == "ProtoPNet":
            peer.classifier.last_layer.weight.data.relu_()

    image = Image.fromarray(load_sample_image("flower.jpg")).resize((48, 48))
    peer, model = pair(name, draw_near)
    explained = Patches(model).explain(image)
    used = explained.weights[0] > 0
    maps = dict(
        zip(explained.units[0, used].tolist(), explained.maps[0, used].numpy(), strict=True)
    )
    viewer = SimpleNamespace(get_attribution=lambda proto_idx, **_: maps[proto_idx])
    shared = {"img_id": 0, "preprocess": model.preprocessing, "visualizer": viewer, "device": "cpu"}
    changes = {change: {"type": change} for change in PERTURBATIONS}
    rows = pd.DataFrame(
        local_perturbation_analysis.analyze(
            peer, image, **shared, perturbations=changes, num_prototypes=10
        )
    )
    assert set(rows["proto_idx"]) == set(maps) and len(maps) == 4
    ours = perturbation(explained).iloc[0]
    for suffix, column in (("", "score"), ("_dual", "dual_score")):
        drops = 1 - rows[f"{column}_after_perturbation"] / rows["original_score"]
        expected = drops.groupby(rows["perturbation"] + suffix).mean()
        np.testing.assert_allclose(ours[expected.index], expected, atol=1e-3)
        assert expected.max() > 0.05

    mask = np.tri(48, dtype=bool)
    seg = Image.fromarray(mask).convert("RGB")
    theirs = pd.DataFrame(
        relevance_analysis.analyze(peer, image, seg=seg, **shared, num_prototypes=10)
    )
    table = explanation_benchmark({"m": Patches(model)}, [image], [mask], metrics="pointing").table
    for kind in ("mask", "energy"):
        assert table.loc["m", f"pointing_{kind}"] == pytest.approx(
            theirs[f"{kind}_relevance"].mean(), abs=1e-5
        )
