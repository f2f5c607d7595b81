"""Methods inherit the settings of a ConceptModel or a fitted run, or refuse them."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from pcx import PCX, ConceptModel, Preprocessing, evaluation
from pcx.casebased import ProtoPNet, ProtoTree
from pcx.data.display import smooth
from pcx.data.maps import unit_range
from pcx.errors import DataError, MismatchError, ModelError
from pcx.interpretation import CODE, VEBI, Attribution, Concepts, Method, Particul, Patches, Topics
from pcx.model.tasks import Classification
from pcx.relevance.bases import Directions
from pcx.support import progress

LEARNERS = {
    "vebi": lambda model, **options: VEBI(model, filters=3, **options),
    "topics": lambda model, **options: Topics(model, n_topics=3, steps=3, **options),
    "particul": lambda model, **options: Particul(model, steps=3, **options),
    "code": lambda model, **options: CODE(model, steps=3, **options),
}
METHODS = LEARNERS | {
    "concepts": Concepts,
    "gradcam": lambda model, **options: Attribution(model, "gradcam", **options),
}


@pytest.fixture
def net():
    features = nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 5, 3), nn.ReLU()
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 4)).eval()


@pytest.fixture
def x():
    return torch.rand(12, 3, 12, 12)


class TwoHeads(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        logits = self.net(x)
        return {"first": -logits, "second": logits.clone()}


def assert_same(found, expected):
    for name in ("labels", "weights", "all_scores", "combined"):
        torch.testing.assert_close(
            getattr(found, name), getattr(expected, name), atol=1e-4, rtol=1e-3
        )


@pytest.mark.parametrize("name", METHODS)
def test_output_layer_and_classes_are_inherited(name, net, x):
    wrapped = TwoHeads(net)
    settings = ConceptModel(wrapped, "net.1", output="second", classes=[3, 1])
    method = METHODS[name](settings).fit(x)
    alone = copy.deepcopy(net)
    alone[6].weight.data, alone[6].bias.data = net[6].weight.data[[3, 1]], net[6].bias.data[[3, 1]]
    alone[6].out_features = 2
    layer = {"layers": ["1"]} if name == "vebi" else {"layer": "1"}
    assert_same(method.explain(x[:3]), METHODS[name](alone, **layer).fit(x).explain(x[:3]))
    assert method.model is wrapped and settings.class_map is None


def test_concepts_follow_the_composites_and_basis_of_a_run(net, x):
    basis = Directions(torch.randn(3, 6))
    settings = ConceptModel(
        net, "1", basis=basis, composite="epsilon_plus", heatmap_composite="epsilon"
    )
    run = PCX(settings, n_prototypes=1).fit(torch.rand(60, 3, 12, 12))
    explained = Concepts(run).explain(x[:3], top=4)
    expected = torch.from_numpy(run.transform(x[:3])).clamp_min(0)
    torch.testing.assert_close(explained.weights, expected.gather(1, explained.units))
    codes = basis.encode(net[:2](x[:3]).detach().movedim(1, -1))
    torch.testing.assert_close(explained.all_scores[:, :3], codes.amax((1, 2)))
    condition = {"y": [int(explained.labels[0])], "1": [int(explained.units[0, 0])]}
    heatmap = smooth(settings.heatmaps(x[:1], condition)[0].clip(0), 5 / 224)
    torch.testing.assert_close(explained.maps[0, 0], unit_range(torch.from_numpy(heatmap)))

    tracked = x[:1].clone().requires_grad_()
    basis.encode(net[:2](tracked).movedim(1, -1))[..., 0].sum().backward()
    slope = explained.method.gradient(x[:1], lambda response: response.fields[0][:, 0].sum())
    torch.testing.assert_close(slope, tracked.grad)


def test_other_methods_read_channels_in_full_precision(net, x):
    settings = ConceptModel(net, basis=Directions(torch.randn(2, 5)), precision="bfloat16")
    assert_same(VEBI(settings).fit(x).explain(x), VEBI(net).fit(x).explain(x))


def test_concept_axis_is_inherited(net, x):
    explained = Concepts(ConceptModel(net, "1", concept_axis=-1)).explain(x[:2])
    torch.testing.assert_close(explained.all_scores, net[:2](x[:2]).detach().amax((1, 2)))


def test_settings_that_cannot_work_are_refused(net, x):
    class RunnerUp(Classification):
        def targets(self, outputs, labels):
            return super().targets(outputs.scatter(1, outputs.argmax(1, True), -1e9), labels)

    with pytest.raises(ModelError, match="task='classification'"):
        Concepts(ConceptModel(net, task=RunnerUp()))
    several = ConceptModel(net, ["1", "3"])
    for name in ("concepts", "topics", "particul", "gradcam"):
        with pytest.raises(ModelError, match="Name one with layer="):
            METHODS[name](several).fit(x).explain(x)
    assert Concepts(several, "3").explain(x).all_scores.shape == (12, 5)
    assert VEBI(several).fit(x).explain(x).all_scores.shape == (12, 11)
    assert Attribution(several, "edges").explain(x).maps.shape == (12, 1, 12, 12)


@pytest.mark.parametrize("name", LEARNERS)
def test_a_fit_belongs_to_the_weights(name, net, x):
    method = LEARNERS[name](net).fit(x)
    before = method.explain(x[:2])
    with torch.no_grad():
        net[2].weight.mul_(2)
    for stale in (lambda: method.explain(x), lambda: evaluation.jpeg_stability(before)):
        with pytest.raises(MismatchError, match="fit again"):
            stale()
    assert not torch.allclose(method.on(net).explain(x[:2]).all_scores, before.all_scores)
    assert_same(method.fit(x).explain(x[:2]), LEARNERS[name](net).fit(x).explain(x[:2]))


def test_progress_is_inherited_and_overridden(net, x, monkeypatch):
    shown = []
    tqdm = progress.tqdm

    def recording(items, title, disable, **options):
        if not disable:
            shown.append(title)
        return tqdm(items, disable=True)

    def bars(of_model, of_benchmark):
        shown.clear()
        settings = ConceptModel(net, progress=of_model)
        methods = {name: make(settings) for name, make in LEARNERS.items()}
        evaluation.explanation_benchmark(
            methods, x[:2], train=x, metrics="deletion", progress=of_benchmark
        )
        assert all(method.concept_model.progress == of_model for method in methods.values())
        return set(shown)

    monkeypatch.setattr(progress, "tqdm", recording)
    assert bars(False, None) == bars(True, False) == set()
    assert bars(True, None) == bars(False, True) >= {"Learning topics", "CODE", "vebi"}


def test_files_get_the_inherited_preprocessing_and_folders_must_match(net, tmp_path):
    for name in ("all/a", "all/b", "some/b"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGB", (20, 20), (51, 102, 153)).save(tmp_path / name / "image.png")
    preprocessing = Preprocessing(12, mean=(0.5,) * 3, std=(0.25,) * 3)
    method = Concepts(ConceptModel(net, preprocessing=preprocessing, classes={"b": 0, "a": 2}))
    explained = method.explain(tmp_path / "all")
    np.testing.assert_allclose(explained.inputs[0, :, 0, 0], [-1.2, -0.4, 0.4], atol=1e-5)
    assert method.class_map(explained.inputs).outputs == [2, 0]
    pixels = method.explain(explained.inputs[0]).display.to_pixels(explained.inputs)
    assert pixels[0, :, 0, 0].tolist() == [51, 102, 153]
    with pytest.raises(DataError, match="same class folders"):
        evaluation.explanation_benchmark({"pcx": method}, tmp_path / "some")


def test_batches_shrink_when_memory_runs_out(net, x):
    class Brightest(Method):
        most = 100

        def weights(self, x, response, labels):
            if len(x) > self.most:
                raise torch.OutOfMemoryError
            return response.peaks()[0]

    ample, scarce = Brightest(net), Brightest(net)
    scarce.most = 4
    assert_same(scarce.explain(x), ample.explain(x))


@pytest.mark.filterwarnings("ignore:All prototypes")
def test_patches_follow_classes_and_device(model, train):
    few = train[0][:100], train[1][:100]
    recipe = {"warm_up_epochs": 1, "joint_epochs": 0, "head_epochs": 0}
    network = ProtoPNet(model, 10, prototypes_per_class=2).fit(few, **recipe)
    backwards = Patches(ConceptModel(network, classes=list(range(9, -1, -1)), device="cpu"))
    found, expected = backwards.explain(few[0][:4], 2), Patches(network).explain(few[0][:4], 2)
    assert torch.equal(found.labels, 9 - expected.labels)
    assert torch.equal(found.units, expected.units)
    assert torch.equal(backwards.members(), network.members.flip(1))
    with pytest.raises(ModelError, match="all its classes"):
        Patches(ConceptModel(ProtoTree(model, 10, depth=2), classes=[0, 1])).explain(few[0][:2])
