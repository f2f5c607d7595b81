"""Multi-label, detection and segmentation, from fit to explanation."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torchvision.ops import batched_nms, box_iou

import pcx
from pcx import PCX, ConceptModel, DataError, MismatchError, ModelError
from pcx.model.extractor import Extractor
from tests.dense_models import GridDetector, QueryDetector
from tests.tasks.conftest import LABELS


def naive_scores(task, model, x):
    """The score of each target of one image, in the order of its rows."""
    output = model(x)
    if task == "multilabel":
        return [z for z in output[0].sort(descending=True).values if z > 0] or [-output.max()]
    if task == "segmentation":
        regions = [(output[0].argmax(0) == label, label) for label in range(output.shape[1])]
        regions.sort(key=lambda each: -each[0].sum())
        return [output[0, label][r].mean() for r, label in regions if r.float().mean() >= 0.005]
    cell, label = (output.logits[0] > 0).nonzero().T
    scores = output.logits[0, cell, label]
    return list(scores[batched_nms(output.boxes[0, cell], scores, label, 0.7)])


@pytest.mark.parametrize("task", LABELS)
def test_relevance_adds_up_to_each_score(task, fitted, new_scenes):
    run, images = fitted(task), new_scenes.images[:20]
    expected = [z.item() for x in images for z in naive_scores(task, run.model, x[None])]
    (rows,) = run.concept_model_.rows(images)
    assert run.task_ == task and len(expected) > 20
    np.testing.assert_allclose(rows.evidence, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("task", LABELS)
def test_a_conditional_heatmap_of_one_target_equals_a_naive_one(task, fitted, new_scenes):
    run = fitted(task)
    result = run.predict(new_scenes.images[:20])
    row = result[int(np.flatnonzero(result.target == 1)[0])]
    concepts = np.argsort(-row.relevance)[:3]
    model, x = copy.deepcopy(run.model), new_scenes.images[[row.index]].requires_grad_()
    kept = torch.zeros(32, 1, 1).index_fill(0, torch.from_numpy(concepts), 1)

    def keep_concepts(module, inputs, output):
        output.register_hook(kept.mul)

    model.get_submodule(run.layer_).register_forward_hook(keep_concepts)
    naive_scores(task, model, x)[1].backward()
    plain = PCX(run, heatmap_composite="epsilon").fit(run.store_)
    for found in (
        plain.heatmaps(row, [concepts]),
        plain.heatmaps(x.detach(), [concepts], target=1),
    ):
        np.testing.assert_allclose(found[0], (x * x.grad)[0, 0].detach(), atol=1e-5)
    assert run.explain(row).p_value == pytest.approx(row.p_value, abs=0.01)


@pytest.mark.parametrize("task", LABELS)
def test_verdicts_are_calibrated_and_survive_a_file(task, fitted, new_scenes, tmp_path):
    run = fitted(task)
    result = run.predict(new_scenes.images)
    assert 0.01 < result.is_outlier.mean() < 0.11
    strange = run.predict(new_scenes.images[:30] + torch.rand(30, 1, 48, 48))
    assert strange.is_outlier.mean() > 0.9
    run.save(tmp_path / "run.h5")
    loaded = PCX.load(tmp_path / "run.h5", run.model)
    np.testing.assert_allclose(loaded.predict(new_scenes.images).p_error, result.p_error)
    loaded.calibrate(new_scenes.images, getattr(new_scenes, LABELS[task]))
    assert loaded.risk_coverage()["coverage"].iloc[-1] == 1
    with pytest.raises(MismatchError, match="task"):
        PCX.load(tmp_path / "run.h5", run.model, task="classification")


def test_a_sample_without_a_label_is_judged_and_gets_no_class(fitted, new_scenes):
    run = fitted("multilabel")
    result = run.predict(new_scenes.images)
    is_empty = (run.model(new_scenes.images) <= 0).all(1).numpy()
    none = result[result.label == -1]
    assert none.index.tolist() == np.flatnonzero(is_empty).tolist() and len(none) > 10
    assert set(none.class_name) == {""} and (none.p_value > 0).all()
    assert run.classes_.tolist() == [0, 1, 2]
    assert "predicts no label" in repr(run.explain(none[0]))


def test_a_class_without_prototypes_is_judged_by_the_other_tests(fitted, scenes, new_scenes):
    has_some = scenes.present.any(1)
    run = PCX(fitted("multilabel").model).fit(scenes.images[has_some], scenes.present[has_some])
    result = run.predict(new_scenes.images)
    none = result[result.label == -1]
    assert set(none.prototype) == {-1} and (none.p_value > 0).all()
    assert "no prototypes" in repr(run.explain(none[0]))


def test_columns_of_labels_go_by_their_headings(fitted, scenes, new_scenes):
    whole = fitted("multilabel")
    known, new = (pd.DataFrame(x.present, columns=["t", "s", "b"]) for x in (scenes, new_scenes))
    run = PCX(whole.model, class_names=["t", "s", "b"], n_prototypes=1)
    run.fit(scenes.images, known[["b", "s", "t"]])
    assert run.class_names_ == ["b", "s", "t"]
    assert run.store_.is_correct.mean() == whole.store_.is_correct.mean()
    with pytest.raises(DataError, match="in that order"):
        run.calibrate(new_scenes.images, new)
    with pytest.raises(DataError, match="-1 means unknown"):
        run.calibrate(new_scenes.images, 2 * new_scenes.present - 1)


def test_boxes_are_in_the_pixels_of_each_file(fitted, new_scenes, tmp_path):
    run = copy.copy(fitted("detection"))
    in_memory = run.predict(new_scenes.images[:8])
    for number, x in enumerate(new_scenes.images[:8]):
        image = Image.fromarray((255 * x[0]).round().byte().numpy())
        image.resize((144, 96), Image.Resampling.NEAREST).save(tmp_path / f"{number}.png")
    squash = pcx.Preprocessing(48, (48, 48), (0.0,), (1.0,), "nearest")
    result = PCX(run, preprocessing=squash).fit(run.store_).predict(tmp_path)
    np.testing.assert_allclose(result.box, in_memory.box * [3, 2, 3, 2], atol=1e-3)
    assert sorted({*result.index, *result.without_target}) == list(range(8))
    assert {"x1", "y2", "target"} <= set(result.to_frame())


def test_an_image_without_a_box_has_no_verdict(fitted):
    run, blank = fitted("detection"), torch.zeros(2, 1, 48, 48)
    result = run.predict(blank)
    assert len(result) == len(result.to_frame()) == 0 and "2 sample(s)" in repr(result)
    with pytest.raises(DataError, match="nothing to explain"):
        run.explain(blank[0])


def test_one_image_with_many_false_boxes_does_not_discredit_the_labels(fitted, scenes):
    crowd = torch.cat([scenes.images[k] for k in range(32) if scenes.present[k, 2]], 2)
    nothing = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.long)}
    others = [k for k in range(200) if scenes.present[k].tolist() == [1, 0, 0]]
    samples = [(crowd, nothing), *((scenes.images[k], scenes.boxes[k]) for k in others)]
    store = PCX(fitted("detection").model, n_prototypes=1).fit(samples).store_
    assert (store.labels[store.predictions == 2] == -2).sum() >= 10


def test_detection_resumes(fitted, scenes, tmp_path, monkeypatch):
    whole, columns, seen = fitted("detection"), Extractor.columns, []

    def interrupted(self, batch, target):
        seen.extend(batch.indices)
        if len(seen) == 120:
            raise KeyboardInterrupt
        return columns(self, batch, target)

    monkeypatch.setattr(Extractor, "columns", interrupted)
    samples = list(zip(scenes.images, scenes.boxes, strict=True))
    loader = torch.utils.data.DataLoader(
        samples, 40, collate_fn=lambda b: tuple(zip(*b, strict=True))
    )
    run = PCX(whole.model, n_prototypes=1, store=tmp_path / "run.h5")
    with pytest.raises(KeyboardInterrupt):
        run.fit(loader)
    run.fit(loader)
    assert len(seen) == 240 and run.store_.labels.tolist() == whole.store_.labels.tolist()
    np.testing.assert_allclose(run.store_.vectors(), whole.store_.vectors(), atol=1e-5)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10_000))
def test_boxes_are_matched_one_to_one_by_confidence(seed):
    generator = torch.Generator().manual_seed(seed)
    corners = torch.rand(14, 2, generator=generator) * 0.3
    boxes, true_boxes = torch.cat([corners, corners + 0.5], 1).split([8, 6])
    logits = torch.randn(1, 8, 2, generator=generator)
    true = torch.randint(2, (6,), generator=generator)
    labels = torch.column_stack([true_boxes, true, torch.zeros(6)])[None]
    task = pcx.Detection(label_outputs=np.arange(2))
    found = task.targets(pcx.Candidates(boxes[None], logits, logits.sigmoid()), labels)
    free, expected = set(range(6)), []
    for overlaps, label in zip(box_iou(found.box, true_boxes), found.label, strict=True):
        fitting = [k for k in free if true[k] == label and overlaps[k] >= 0.5]
        expected.append(bool(fitting))
        free -= {max(fitting, key=overlaps.__getitem__, default=None)}
    assert (found.truth.label == found.label).tolist() == expected
    assert (found.score.diff() <= 0).all()


@pytest.mark.parametrize("kind", [GridDetector, QueryDetector])
def test_pyramids_and_queries_have_factors_with_maps(kind):
    x, model = torch.randn(12, 3, 24, 32), kind().eval()
    output = model(x)
    threshold = output.logits.sigmoid().flatten().topk(40).values[-1].item()
    run = PCX(model, task=pcx.Detection(threshold), n_prototypes=1).fit(x)
    np.testing.assert_allclose(run.store_.totals(), run.store_.logits, rtol=1e-3)
    row = run.predict(x)[0]
    assert run.factor_maps(row).shape == (len(run.factors(row.label)), 24, 32)


class Bystander(nn.Module):
    """Finds a box in the middle: by its red channel, and by the blue of the image's top edge."""

    def __init__(self):
        super().__init__()
        self.look, self.head = nn.Conv2d(3, 3, 1, bias=False), nn.Linear(3, 1, bias=False)
        self.look.weight.data, self.head.weight.data = (
            torch.eye(3)[..., None, None],
            torch.ones(1, 3),
        )

    def forward(self, x):
        maps = self.look(x).relu()
        logits = self.head(maps.mean((2, 3)))[:, None]
        return pcx.Candidates(x.new_tensor([8, 8, 24, 24]).expand(len(x), 1, 4), logits)


def test_a_factor_outside_the_box_is_context():
    x = torch.zeros(30, 3, 32, 32)
    x[:, 0, 8:24, 8:24], x[:, 2, :4] = 1 + torch.rand(30, 1, 1), 1 + torch.rand(30, 1, 1)
    run = PCX(Bystander(), "look", n_prototypes=1).fit(x)
    table, maps = run.factors(0), run.factor_maps(x[0])
    is_outside = maps[:, :4].sum((1, 2)) > maps[:, 4:].sum((1, 2))
    is_large = table["share"] > 0.05
    assert table["is_context"][is_large].tolist() == is_outside[is_large].tolist()
    assert table["context_share"].max() > 0.8 and table["context_share"].min() < 0.05


def test_what_is_unclear_or_does_not_fit_is_refused(fitted, scenes):
    segmenter, tagger, x = fitted("segmentation").model, fitted("multilabel").model, scenes.images
    with pytest.raises(ModelError, match="task='segmentation'"):
        PCX(nn.Sequential(*copy.deepcopy(segmenter).children())).fit(x)
    with pytest.raises(ModelError, match="Candidates"):
        PCX(tagger, task="detection").fit(x)
    with pytest.raises(DataError, match="3 values of 0 or 1"):
        PCX(tagger).fit(x, scenes.present[:, :2])
    with pytest.raises(DataError, match="do not seem to match"):
        PCX(tagger).fit(x, scenes.present.roll(1, 1))
    with pytest.raises(DataError, match="do not seem to match"):
        PCX(segmenter).fit(x, (scenes.masks + 1) % 4)
    with pytest.raises(DataError, match="It finds 0: "):
        fitted("segmentation").explain(x[0], target=9)
    assert len(next(ConceptModel(segmenter, task="segmentation").rows(x[:3]))) >= 3
