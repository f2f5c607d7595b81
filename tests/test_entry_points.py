"""Every entry point, on a model that needs `output=`, `concept_axis=` and `classes=`."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import pcx
from pcx import PCX, ConceptModel, PCXError, evaluation, interpretation, revise
from pcx.support import progress

CLASSES = [4, 0, 2]
SETTINGS = {"output": "fine", "concept_axis": 2, "classes": CLASSES}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.maps, self.head = nn.Conv2d(3, 6, 3), nn.Identity(), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.maps(self.conv(x).relu()).mean((2, 3)))


class Awkward(nn.Module):
    """The same network, with two heads, more outputs, and channels that cannot be traced."""

    def __init__(self, plain):
        super().__init__()
        self.conv, self.maps = plain.conv, nn.Identity()
        self.fine, self.coarse = nn.Linear(6, 5), nn.Linear(6, 2)
        self.fine.weight.data[CLASSES] = plain.head.weight.data
        self.fine.bias.data[:] = 100  # a wrong choice of outputs would show
        self.fine.bias.data[CLASSES] = plain.head.bias.data

    def forward(self, x):
        flat = self.conv(x).relu().transpose(1, 2).reshape(len(x), -1)[:, torch.arange(600)]
        pooled = self.maps(flat.view(len(x), 10, 6, 10)).mean((1, 3))
        return {"coarse": self.coarse(pooled), "fine": self.fine(pooled)}


@pytest.fixture(scope="module")
def data():
    torch.manual_seed(0)
    x, y = torch.rand(90, 3, 12, 12) / 2, torch.arange(90) % 3
    x[:, :, 2:8, 2:8] += nn.functional.one_hot(y, 3)[:, :, None, None] / 2
    x[:18:3, :, -3:, -3:] = 1  # an artifact on some of class 0
    return x, y


@pytest.fixture(scope="module")
def plain(data):
    torch.manual_seed(0)
    model = Plain()
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(60):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(data[0]), data[1]).backward()
        optimiser.step()
    return model.eval()


@pytest.fixture(scope="module", params=["ConceptModel", "fitted run", "loaded run"])
def awkward(request, plain, data, tmp_path_factory):
    module = Awkward(plain).eval()
    if request.param == "ConceptModel":
        return ConceptModel(module, "maps", progress=False, **SETTINGS)
    run = PCX(module, "maps", progress=False, **SETTINGS).fit(data)
    if request.param == "fitted run":
        return run
    run.save(path := tmp_path_factory.mktemp("matrix") / "run.h5")
    return PCX.load(path, module)


def corrected_logits(model, data, outputs, method):
    corrected = revise.correct(model, None, data, range(0, 18, 3), method=method, steps=3)
    result = corrected(data[0])
    return (result["fine"][:, outputs] if isinstance(result, dict) else result).detach()


def comparison(model, data, outputs):
    direction = revise.find_direction(model, None, data, range(0, 18, 3))
    direction.plot(2)
    corrected = revise.correct(model, None, data, direction)
    return revise.compare(direction, corrected, data, data, torch.ones(12, 12)).table


def explained(kind, model, data, outputs):
    return kind(model).fit(data).explain(data[0][:3], 2).maps


def whole_run(model, data, outputs):
    run = PCX(model, n_prototypes=2).fit(data)
    run.audit(), run.explain(data[0][0]).plot(), run.strategies.shift(data)
    return np.r_[run.predict(data).p_value, run.heatmaps(data[0][0], [1]).ravel()]


def detectors(model, data, outputs):
    ood = {"noise": torch.linspace(-2, 2, 20 * 432).view(20, 3, 12, 12)}
    names = ["pcx", "MSP", "Mahalanobis", "ReAct"]
    return evaluation.ood_benchmark(model, data, data, ood, detectors=names).table["auroc"]


def explanation_scores(model, data, outputs):
    methods = {"PCX": interpretation.Concepts(model)}
    results = evaluation.explanation_benchmark(methods, data, metrics=["deletion"], test_samples=3)
    return results.samples["deletion"]


def quality(model, data, outputs):
    table = evaluation.prototype_quality(model, data, data, composites=["epsilon"])
    return table[["faithfulness", "stability", "sparseness"]]


ENTRY_POINTS = {
    "PCX": whole_run,
    "extract": lambda model, data, _: pcx.extract(model, data).vectors(),
    "rows": lambda model, data, _: next(ConceptModel.of(model).rows(data)).relevance,
    "CRP": lambda model, data, outputs: pcx.CRP(model).heatmaps(
        data[0][:1], {"y": [outputs[1]], "maps": [2, 3]}
    ),
    "check": lambda model, data, _: (
        pcx.check(model, data).set_index("layer").loc["maps", ["concepts"]]
    ),
    "correct": partial(corrected_logits, method="oblique"),
    "compare": comparison,
    "ood_benchmark": detectors,
    "prototype_quality": quality,
    "explanation_benchmark": explanation_scores,
    "Concepts": partial(explained, interpretation.Concepts),
    "VEBI": partial(explained, partial(interpretation.VEBI, layers=["maps"])),
    "Topics": partial(explained, partial(interpretation.Topics, n_topics=4, steps=3)),
    "Particul": partial(explained, partial(interpretation.Particul, steps=3)),
    "CODE": partial(explained, partial(interpretation.CODE, steps=3)),
    "Attribution": partial(explained, partial(interpretation.Attribution, kind="saliency")),
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_settings_are_inherited_in_silence(name, awkward, plain, data, monkeypatch, capfd):
    expected = ENTRY_POINTS[name](ConceptModel(plain, "maps"), data, [0, 1, 2])
    shown, tqdm = [], progress.tqdm

    def watched(*arguments, disable, **options):
        shown.extend([] if disable else [arguments])
        return tqdm(*arguments, disable=disable, **options)

    monkeypatch.setattr(progress, "tqdm", watched)
    capfd.readouterr()
    found = ENTRY_POINTS[name](awkward, data, CLASSES)
    np.testing.assert_allclose(np.asarray(found, float), np.asarray(expected, float), atol=2e-3)
    assert not shown and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("missing", SETTINGS)
def test_the_model_needs_each_setting(missing, plain, data):
    settings = {name: value for name, value in SETTINGS.items() if name != missing}
    with pytest.raises(PCXError, match=f"{missing}="):
        PCX(Awkward(plain), "maps", **settings).fit(data)
