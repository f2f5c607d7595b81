"""What revise inherits from a ConceptModel or a fitted run."""

import numpy as np
import pytest
import torch
from torch import nn

from pcx import PCX, ConceptModel, PCXError, revise
from pcx.model import concept_model
from pcx.relevance.bases import Directions
from pcx.relevance.engine import Engine
from pcx.revise import training
from pcx.support.progress import progress_bar
from tests import reference as ref

pytestmark = pytest.mark.filterwarnings(
    "ignore:(The correction is not checked|The check has failed)"
)
CLASSES = [2, 0]
NAMED = [0, 1, 2, 3]


@pytest.fixture
def net():
    layers = nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(24, 3)
    layers[1].running_mean.normal_()
    layers[1].running_var.uniform_(0.1, 4)
    return nn.Sequential(*layers).eval()


@pytest.fixture
def data(net):
    x = 5 * torch.randn(60, 1, 4, 4)
    return x, net(x)[:, CLASSES].argmax(1)


@pytest.mark.parametrize("method", ["oblique", "rr-clarc"])
def test_a_run_passes_on_its_settings(net, data, method, tmp_path, monkeypatch):
    def revised(model, layer, **options):
        direction = revise.find_direction(model, layer, data, NAMED, **options)
        corrected = revise.correct(model, None, data, direction, method=method, steps=3)
        return corrected, revise.compare(direction, corrected, data, data, torch.eye(4)).table

    def spy(what, show, *args, **options):
        shown.append(show)
        return progress_bar(what, show, *args, **options)

    expected, expected_table = revised(net, "2", classes=CLASSES)
    two_heads = ref.Net(lambda n, x: (-n.other(x), n.net(x)), net=net, other=nn.Flatten())
    run = PCX(two_heads, "net.2", output=1, classes=CLASSES, progress=False).fit(data)
    shown = []
    monkeypatch.setattr(concept_model, "progress_bar", spy)
    monkeypatch.setattr(training, "progress_bar", spy)
    corrected, table = revised(run, None)
    assert shown and not any(shown)
    np.testing.assert_allclose(table, expected_table, atol=1e-3)
    torch.save(corrected.state_dict(), tmp_path / "weights.pt")
    loaded = revise.load(run, tmp_path / "weights.pt")
    torch.testing.assert_close(loaded(data[0])[1], expected(data[0]))


@pytest.mark.parametrize("settings", [{}, {"precision": "bfloat16"}, {"concept_axis": 3}])
def test_the_direction_lies_in_the_raw_output_of_the_layer(net, data, settings):
    """Neither a basis nor the BatchNorm that follows plays a part."""
    model = ConceptModel(net, "0", classes=CLASSES, basis=Directions(torch.randn(6, 6)), **settings)
    direction = revise.find_direction(model, None, data, NAMED)
    channels = net[0](data[0]).detach().movedim(settings.get("concept_axis", 1), 1)
    np.testing.assert_allclose(direction.features, channels.mean((2, 3)), atol=1e-5)


def test_a_pass_goes_on_after_running_out_of_memory(net, data, monkeypatch):
    expected = revise.find_direction(net, "2", data, NAMED, classes=CLASSES)
    forward = Engine.forward

    def limited(engine, inputs, *args, **options):
        if len(inputs) > 10:
            raise torch.OutOfMemoryError
        return forward(engine, inputs, *args, **options)

    monkeypatch.setattr(Engine, "forward", limited)
    found = revise.find_direction(net, "2", data, NAMED, classes=CLASSES)
    torch.testing.assert_close(found.activations, expected.activations)


def test_settings_that_cannot_work_are_refused(net, data):
    class OtherTask:
        def targets(self, outputs, labels):
            raise NotImplementedError

    with pytest.raises(PCXError, match="only for classification"):
        revise.correct(ConceptModel(net, task=OtherTask()), None, data, NAMED)
    two_layers = ConceptModel(net, ["0", "2"], classes=CLASSES)
    with pytest.raises(PCXError, match="one layer"):
        revise.correct(two_layers, None, data, NAMED)
    assert revise.find_direction(two_layers, "2", data, NAMED).layer.name == "2"


def test_a_direction_is_refused_once_its_model_has_changed(net, data):
    direction = revise.find_direction(net, "2", data, NAMED, classes=CLASSES)
    nn.init.normal_(net[0].weight)
    with pytest.raises(PCXError, match="Find it again"):
        revise.correct(net, None, data, direction)
    with pytest.raises(PCXError, match="Find it again"):
        revise.compare(direction, net, data, data)
