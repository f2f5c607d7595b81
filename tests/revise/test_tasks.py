"""Corrections of models that are no classifiers, and the tools that refuse them."""

import numpy as np
import pytest
import torch
from torch import nn

from pcx import PCX, ConceptModel, demo, revise
from pcx.errors import ModelError
from pcx.evaluation import ood_benchmark, prototype_quality
from pcx.interpretation import CODE

MARK = torch.tensor([0, 0, 0, 4.0])


def leaning_on_the_mark(*rows):
    model = nn.Sequential(nn.Identity(), nn.Linear(4, len(rows), bias=False))
    model[1].weight.data = torch.tensor(rows)
    return model


def features():
    return torch.randn(300, 4) * torch.tensor([1, 1, 1, 0.02])


def test_an_embedding_stays_one():
    model = leaning_on_the_mark(*[[1.0, 0, 0, 0], [0, 1, 0, 1], [0, 0, 1, 0]] * 2)
    y = torch.arange(300) % 3
    x = 0.1 * features() + torch.eye(4)[y]
    run = PCX(model, "0", task="embedding", n_prototypes=1, progress=False).fit(x, y)
    corrected = run.correct(artifact=lambda x: x + MARK)
    assert corrected.correction.table["effect"]["original"] > 0.9
    torch.testing.assert_close(corrected(x + MARK), model(x), atol=0.2, rtol=0)


@pytest.mark.parametrize("method", ["auto", "fine-tune"])
def test_several_labels_keep_their_accuracy(method):
    model, x = leaning_on_the_mark([4.0, 0, 0, 0], [0, 4, 0, 0], [0, 0, 4, 4]), features()
    x[:, :3] += x[:, :3].sign() / 2
    data, options = (x, (x[:, :3] > 0).float()), {"method": method, "steps": 150, "progress": False}
    corrected = revise.correct(model, None, data, artifact=lambda x: x + MARK, **options)
    assert corrected.correction.passed and "the label class 2" in corrected.correction.sentence
    assert ((corrected(x + MARK) > 0) == data[1]).all(1).float().mean() > 0.97
    with pytest.raises(ModelError, match="the task is multilabel"):
        revise.find_direction(model, "0", data, [0, 1, 2], progress=False)


def test_a_regression_from_its_finding_to_its_correction():
    model, x = leaning_on_the_mark([1.0, 1, 0, -0.5]), features()
    marked = np.flatnonzero(x[:, :2].sum(1) < 0)[::2]
    y = model(x)[:, 0].detach()
    x[marked] += MARK
    run = PCX(model, "0", n_prototypes=1, progress=False).fit(x, y)
    finding = run.audit().findings.query("kind == 'shortcut'").iloc[0]
    assert sorted(finding.samples) == marked.tolist() and "column 3" in finding.sentence
    corrected = run.correct(finding)
    assert "within the tolerance" in corrected.correction.sentence
    assert (corrected(x)[marked, 0] - y[marked]).abs().mean() < 0.3  # it was 2


@pytest.mark.parametrize("task", ["detection", "segmentation"])
def test_dense_models_are_refused_by_name(task):
    scenes = demo.scenes("test", 8)
    model = demo.train_on_scenes(task, scenes, steps=2)
    model = model if task == "detection" else ConceptModel(model, task=task)
    x = scenes.images
    for call in (
        lambda: revise.correct(model, None, x, [0, 1, 2]),
        lambda: revise.find_direction(model, None, x, [0, 1, 2]),
        lambda: ood_benchmark(model, x, x, {"noise": x}),
        lambda: prototype_quality(model, x, x),
        lambda: CODE(model).fit(x),
    ):
        with pytest.raises(ModelError, match=f"(?i)task (is )?{task}"):
            call()


def test_a_bare_feature_extractor_is_not_read_as_a_classifier():
    class Encoder(nn.Sequential):
        def forward(self, x):
            return {"pooler_output": super().forward(x).mean((2, 3))}

    model, x = Encoder(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)), torch.rand(40, 1, 8, 8)
    for data in (x, (x, torch.arange(40) % 2)):
        with pytest.raises(ModelError, match="task Embedding"):
            CODE(model).fit(data)
