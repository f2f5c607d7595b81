"""Small cases of the suite in benchmarks/shortcuts.py, from the finding to the corrected model."""

import copy

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional
from torchvision.transforms.functional import gaussian_blur

import pcx
from pcx import demo, revise
from pcx.artifacts.filters import Filter, Recolouring
from pcx.revise.checking import Check
from pcx.revise.erasing import Eraser
from pcx.revise.pairs import Pairs

KNOWN, MARKED = torch.tensor([0, 2, 4, 8]), np.arange(60)
ARTIFACTS = {
    "a border": lambda x: functional.pad(x[..., 2:-2, 2:-2], [2] * 4, value=0.6),
    "a shift in colour or contrast": lambda x: 0.7 * x + 0.25,
    "blur": lambda x: gaussian_blur(x, 5, 1.2),
    "noise": lambda x: x + 0.1 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0)),
}


def clothes(split, count):
    """The first class comes first."""
    x, y = demo.load(split)
    rows = torch.cat([(y == label).nonzero()[:count, 0] for label in KNOWN])
    return x[rows], torch.bucketize(y[rows], KNOWN)


def dense_head():
    convolutions = nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
    head = nn.Flatten(), nn.Linear(32 * 49, 32), nn.ReLU(), nn.Linear(32, 4)
    return nn.Sequential(*convolutions, *head)


def attention():
    shape = {"img_size": 28, "patch_size": 7, "in_chans": 1, "embed_dim": 32, "num_heads": 2}
    return timm.models.VisionTransformer(num_classes=4, depth=2, mlp_ratio=2, **shape)


def fitted(make, artifact=None, is_learned=True):
    torch.manual_seed(0)
    (clean, y), model = clothes("train", 150), make()
    x = clean.clone()
    if artifact:
        x[MARKED] = artifact(x[MARKED])
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for rows in torch.randint(len(x), (250, 32)):
        optimiser.zero_grad()
        functional.cross_entropy(model((x if is_learned else clean)[rows]), y[rows]).backward()
        optimiser.step()
    return pcx.PCX(model.eval(), n_prototypes=1, progress=False).fit(x, y)


def true_effect(model, artifact):
    """With the true artifact, on images that pcx has never seen."""
    x, y = clothes("test", 100)
    with torch.no_grad():
        without, with_it = (model(each).argmax(1) for each in (x, artifact(x)))
    pulled = (with_it == 0).float() - (without == 0).float()
    return float(pulled[y != 0].mean()), float((without == y).float().mean())


@pytest.fixture(scope="module")
def bordered():
    return fitted(dense_head, ARTIFACTS["a border"])


@pytest.mark.parametrize("what", ARTIFACTS)
def test_each_kind_is_found_named_and_measured(what):
    run = fitted(dense_head, ARTIFACTS[what])
    finding = run.audit().findings.query("kind in ('shortcut', 'unused artifact')").iloc[0]
    assert len(np.setxor1d(finding["samples"], MARKED)) <= 12
    assert f"have {what}." in finding["sentence"] and finding["p_value"] < 1e-6
    assert finding["effect"] == pytest.approx(true_effect(run.model, ARTIFACTS[what])[0], abs=0.15)


def test_nothing_is_claimed_without_an_artifact_and_an_ignored_one_is_of_the_data():
    assert not {"shortcut", "unused artifact"} & set(fitted(dense_head).audit().findings["kind"])
    run = fitted(dense_head, demo.stamp, is_learned=False)
    findings = run.audit().findings
    assert "shortcut" not in set(findings["kind"])
    finding = findings.query("kind == 'unused artifact'").iloc[0]
    assert sorted(finding["samples"]) == MARKED.tolist() and finding["score"] == 0
    place = run.fit_.search.artifacts[0].places.mean(0)
    assert place[:7, :7].sum() > 0.7 * place.sum()


@pytest.mark.parametrize("make", [dense_head, attention])
def test_the_first_finding_is_removed(make, tmp_path):
    artifact = ARTIFACTS["a border"]
    run = fitted(make, artifact)
    weights = copy.deepcopy(run.model.state_dict())
    corrected = run.correct(run.audit().findings.iloc[0])
    (before, accuracy), (after, kept) = (true_effect(x, artifact) for x in (run.model, corrected))
    assert before > 0.3 and after < 0.2 * before and kept > accuracy - 0.02
    x, y = clothes("test", 100)
    recalls = [(corrected(each[y == 0]).argmax(1) == 0).float().mean() for each in (x, artifact(x))]
    assert recalls[1] > recalls[0] - 0.25  # the artifact must not speak against its class now
    assert corrected.correction.passed and "Corrected by" in repr(corrected.correction)
    torch.testing.assert_close(run.model.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize("method", ["last-layer", "balanced", "positions", "gated", "fine-tune"])
@pytest.mark.filterwarnings("ignore:The check has failed")
def test_each_method_from_a_function_can_be_saved_and_explained(bordered, method, tmp_path):
    artifact, (x, y) = ARTIFACTS["a border"], clothes("test", 100)
    corrected = bordered.correct(artifact=artifact, method=method, steps=100, validation=(x, y))
    table, (effect, accuracy) = corrected.correction.table, true_effect(corrected, artifact)
    assert table.loc[method, ["effect", "accuracy"]].tolist() == pytest.approx([effect, accuracy])
    assert effect < 0.3 * table.loc["original", "effect"]
    torch.save(corrected.state_dict(), tmp_path / "weights.pt")
    torch.testing.assert_close(revise.load(dense_head(), tmp_path / "weights.pt")(x), corrected(x))
    vectors = pcx.PCX(corrected, n_prototypes=1).fit(x, y).transform(x)
    np.testing.assert_allclose(np.abs(vectors).sum(1), 1, atol=1e-4)


def test_a_failure_is_never_returned_as_a_success(bordered):
    shirts = clothes("train", 150)[0][60:150]

    def replaced(x):  # nothing tells the result from a true T-shirt
        return shirts[torch.randint(90, (len(x),))]

    options = {"artifact": replaced, "validation": clothes("test", 50)}
    with pytest.raises(pcx.CorrectionError, match="The check has failed"):
        bordered.correct(**options, steps=30)
    with pytest.warns(UserWarning, match="The check has failed"):
        assert not bordered.correct(**options, method="last-layer").correction.passed
    with pytest.raises(pcx.CorrectionError, match="nothing to remove"):
        bordered.correct(artifact=lambda x: x)
    with pytest.raises(pcx.DataError, match="must return the batch"):
        bordered.correct(artifact=lambda x: x[0])
    with pytest.raises(pcx.DataError, match="no artifact to remove"):
        bordered.correct(bordered.audit().findings.assign(kind="duplicates").iloc[0])


def test_an_inverted_shortcut_fails_the_check(bordered):
    class Inverted(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = bordered.correct(artifact=ARTIFACTS["a border"], method="gated")

        def forward(self, x):
            return self.model(x) - 99 * (x[:, 0, 0, :1] == 0.6) * torch.eye(4)[0]

    source, model = bordered.concepts.training.source, pcx.ConceptModel.of(bordered)
    check = Check(Pairs(model, None, source, None, ARTIFACTS["a border"], None, 0), None)
    assert check("fair", Inverted().model).passes
    assert check("inverted", Inverted()).removed < 0.5


def test_a_run_file_alone_shows_a_plain_artifact_as_untested(tmp_path):
    fitted(dense_head, ARTIFACTS["a border"]).save(tmp_path / "run.h5")
    finding = pcx.PCX.load(tmp_path / "run.h5").audit().findings.iloc[0]
    assert finding["kind"] == "shortcut" and sorted(finding["samples"]) == MARKED.tolist()
    assert np.isnan(finding["effect"]) and "not tested" in finding["sentence"]


def test_filters_recover_a_known_cast_and_blur():
    x, rng = gaussian_blur(torch.randn(200, 3, 32, 32), 3, 0.5), np.random.default_rng(0)
    cast = torch.tensor([1.3, 1.0, 0.6])[:, None, None]
    for kind, change in ((Recolouring, lambda x: cast * x + 0.2), (Filter, ARTIFACTS["blur"])):
        imitated, true = kind.between(change(x[:100]), x[100:])(x, rng), change(x)
        assert (imitated - true).square().mean() < 0.05 * (x - true).square().mean()


def test_the_eraser_takes_out_a_direction_and_leaves_the_rest():
    clean = torch.randn(500, 6, 4) * torch.tensor([0.01, 1, 1, 1, 1, 1])[:, None]
    marked, eraser = clean.clone(), Eraser()
    marked[:, :2, 1] += 5
    eraser.add(clean, marked)
    matrix, offset, explained = eraser.solve()
    restored = (marked.transpose(1, 2) @ matrix.T + offset).transpose(1, 2)
    torch.testing.assert_close(restored, clean, atol=0.1, rtol=0)
    assert explained > 0.99
