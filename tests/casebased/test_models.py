import copy
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pcx import PCX, PCXError
from pcx.casebased import Backbone, ProtoPNet, ProtoPShare, ProtoTree, load_checkpoint
from pcx.casebased.parts.tree import END, TreeHead
from pcx.casebased.training.feed import Feed
from pcx.evaluation import ood_benchmark


def test_every_model_learns_and_predicts_as_it_is_called(trained, kind, test):
    model = trained(kind)
    result = model.predict(test)
    assert (result.label == test[1].numpy()).mean() > 0.5
    with torch.no_grad():
        np.testing.assert_allclose(result.class_scores[:50], model(test[0][:50]), atol=2e-3)


def test_checkpoint_gives_the_same_model_and_holds_no_pickle(trained, kind, model, test, tmp_path):
    trained(kind).save(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes()[8:9] == b"{"
    with pytest.raises(PCXError, match="backbone=module"):
        load_checkpoint(tmp_path)
    loaded = load_checkpoint(tmp_path, backbone=model)
    assert torch.equal(loaded(test[0][:9]), trained(kind)(test[0][:9]))
    assert loaded.prototype_table().equals(trained(kind).prototype_table())
    assert loaded.class_names == trained(kind).class_names


@pytest.mark.parametrize("kind", ["ProtoPNet", "ProtoPool", "ProtoTree", "ProtoPShare"])
def test_prototypes_are_patches_of_training_images_of_their_classes(trained, kind, few):
    model = trained(kind)
    sources, ids = model.sources, torch.arange(model.n_prototypes)
    z = model.extractor(few[0][sources.index]).flatten(2)
    torch.testing.assert_close(
        z[ids, :, sources.cell], model.similarity.prototypes, atol=1e-4, rtol=0
    )
    assert model.members[ids, few[1][sources.index]].all()
    torch.testing.assert_close(sources.inputs(ids), few[0][sources.index])


def test_the_distance_to_a_source_patch_is_exact(trained, few):
    model = trained("ProtoPNet")
    scores = model.predict(few[0][model.sources.index]).prototype_scores.diagonal()
    np.testing.assert_allclose(scores, np.log(1e4), atol=1e-4)


def recursive(head, scores, leaves, level=0):
    if len(leaves) == 1:
        return head.leaves[leaves[0]].softmax(0)
    edges = head.paths[leaves, level]
    assert len((edges // 2).unique()) == 1
    absent, present = (recursive(head, scores, leaves[edges % 2 == s], level + 1) for s in (0, 1))
    return (1 - scores[edges[0] // 2]) * absent + scores[edges[0] // 2] * present


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 6), st.integers(0, 999))
def test_tree_equals_a_recursion_before_and_after_pruning(depth, seed):
    torch.manual_seed(seed)
    head, scores = TreeHead(3, depth), torch.rand(2**depth - 1)
    head.leaves = torch.randn(2**depth, 3) * (torch.rand(2**depth, 1) < 0.5)
    head.leaves[[0, -1], 0] = 9
    for _ in range(2):
        expected = recursive(head, scores, torch.arange(len(head.leaves)))
        torch.testing.assert_close(head(scores[None])[0].exp(), expected)
        kept = head.prune(0.34)
        head.keep(kept)
        scores = scores[kept]
        assert len(kept) == len(head.leaves) - 1


def test_hard_inference_of_a_tree():
    tree = ProtoTree(nn.Conv2d(1, 2, 1), 4, depth=2)
    scores = torch.tensor([[0.55, 0.99, 0.45]])  # the root, its absent and its present child
    tree.head.leaves = 9 * torch.eye(4)
    for inference, label in (("greedy", 2), ("sample_max", 1)):
        tree.inference = inference
        assert tree.decide(scores)[0].tolist() == pytest.approx(tree.head.leaves[label].softmax(0))


def test_tesnet_terms_equal_their_formulas(untrained, few):
    model, (x, y) = untrained("TesNet"), (part[:8] for part in few)
    z = model.extractor(x)
    terms, bases = model.assess(z, y, None).terms, model.similarity.prototypes.view(10, 3, -1)
    pairs = itertools.combinations(bases, 2)
    cosines = torch.einsum("ndhw,ckd->nckhw", nn.functional.normalize(z), bases).flatten(2).amax(2)
    expected = {
        "orthogonality": sum((b @ b.T - torch.eye(3)).abs().sum() for b in bases),
        "subspaces": sum((a.T @ a - b.T @ b).norm() for a, b in pairs) / 2**0.5,
        "cluster": -cosines[range(8), y].mean(),
        "separation": -cosines.scatter(1, y[:, None], -1).amax(1).mean(),
    }
    for name, value in expected.items():
        assert terms[name].item() == pytest.approx(value.item(), rel=1e-4)


def test_merging_twins_changes_no_output(model, few):
    shared = ProtoPShare(model, 10, prototypes_per_class=2)
    shared.similarity.prototypes.data[7] = shared.similarity.prototypes.data[2]
    before = shared(few[0][:5])
    shared.merge(Feed(shared, few), rank=2)
    assert shared.n_prototypes == 19
    assert shared.members[2].nonzero().flatten().tolist() == [1, 3]
    torch.testing.assert_close(shared(few[0][:5]), before)


def test_collapsed_prototypes_are_reported_and_can_be_kept_distinct(model, few):
    net = ProtoPNet(model, 10, prototypes_per_class=3)
    net.similarity.prototypes.data[:] = 0.5
    recipe = {
        "warm_up_epochs": 0,
        "joint_epochs": 0,
        "head_epochs": 0,
        "prune": False,
        "start": "random",
    }
    with pytest.warns(UserWarning, match="one patch.*distinct=True"):
        copy.deepcopy(net).fit(few, **recipe)
    table = net.fit(few, **recipe, distinct=True).prototype_table()
    assert not table.duplicated(["source_index", "source_cell"]).any()


@pytest.mark.parametrize(
    ("name", "layer", "shape"),
    [
        ("resnet18", None, (512, 7, 7)),
        ("densenet121", "features.denseblock1", (256, 56, 56)),
        ("timm/test_resnet", "layer2", (48, 20, 20)),
        ("timm/test_convnext", None, (64, 5, 5)),
        ("timm/test_efficientnet", None, (256, 5, 5)),
        ("timm/test_vit", "blocks.2", (64, 10, 10)),
        ("swin_t", "features.3", (192, 28, 28)),
    ],
)
def test_any_backbone_cut_anywhere(name, layer, shape, tmp_path):
    model = ProtoPNet(Backbone(name, layer, pretrained=False), 2, prototypes_per_class=2)
    x = torch.randn(2, 3, *model.preprocessing.size)
    assert model.extractor.backbone(x).shape[1:] == shape
    model.save(tmp_path / "m.safetensors")
    loaded = load_checkpoint(tmp_path / "m.safetensors")
    np.testing.assert_allclose(loaded.predict(x).class_scores, model(x).detach(), atol=1e-4)
    assert torch.equal(copy.deepcopy(model)(x), model(x))
    assert loaded.explain(x[0], top=1, localisation="backprop").maps.max() == 1


def test_pcx_takes_prototype_scores_as_concepts(trained, kind, few, test):
    model, x = trained(kind), test[0][:20]
    run = PCX(model, n_prototypes=1).fit(few)
    decision = model.predict(x)
    x, scores = (
        x[decision.label >= 0],
        torch.from_numpy(decision.prototype_scores[decision.label >= 0]),
    )
    result = run.predict(x)
    assert (run.layer_, list(result.label)) == ("scores", list(decision.label[decision.label >= 0]))
    if kind == "ProtoTree":
        expected = torch.zeros_like(scores)
        for row, leaf in enumerate(model.leaf_taken(scores)):
            for edge in model.head.paths[leaf][model.head.paths[leaf] != END]:
                present = scores[row, edge // 2]
                expected[row, edge // 2] = -(present if edge % 2 else 1 - present).log()
    else:
        expected = scores * model.head.weights()[result.label].detach()
    np.testing.assert_allclose(result.relevance, nn.functional.normalize(expected, 1), atol=1e-3)
    assert np.abs(run.heatmaps(x[0], [int(result.relevance[0].argmax())])).sum() > 0
    assert {"kind", "samples"} <= set(run.audit().findings)


@pytest.mark.parametrize("kind", ["ProtoPNet", "ProtoTree"])
def test_ood_benchmark_takes_a_case_based_model(trained, kind, few, test):
    noise = {"noise": torch.rand(50, 1, 28, 28)}
    table = ood_benchmark(trained(kind), few, test[0][:100], noise, resamples=20).table
    assert table.query("detector == 'pcx'")["auroc"].min() > 60
