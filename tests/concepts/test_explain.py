import numpy as np
import pytest
import torch
from matplotlib import pyplot as plt
from scipy.spatial.distance import mahalanobis
from torch import nn

import pcx
from pcx.concepts import ranking
from pcx.concepts.crops import crop_to_concept
from pcx.data.display import Display
from pcx.errors import DataError


def test_explain_agrees_with_predict_and_splits_the_distance(model, run, test):
    run = pcx.PCX(model, n_prototypes=1, reg_covar=1e-5, power=1).fit(run.store_)
    x = test[0][5]
    result, explanation = run.predict(x)[0], run.explain(x)
    assert (explanation.label, explanation.p_value) == (result.label, result.p_value)
    store = run.store_
    own = store.vectors()[(store.labels == result.label) & (store.predictions == result.label)]
    inverse = np.linalg.inv(np.cov(own.T, bias=True) + 1e-5 * np.eye(96))
    delta = result.relevance - own.mean(0, dtype=float)
    assert explanation.distance == pytest.approx(mahalanobis(delta, 0 * delta, inverse) ** 2)
    assert explanation.single_concept == pytest.approx(delta**2 @ inverse.diagonal())
    assert explanation.single_concept + explanation.combination == pytest.approx(
        explanation.distance
    )
    np.testing.assert_allclose(explanation.concepts["difference"], delta, atol=1e-6)
    assert (delta[explanation.over_used] > 0).all()
    assert (delta[explanation.under_used] < 0).all()


def test_why_not_another_class(run, test):
    x = test[0][test[1] == 1][0]
    own, other = run.explain(x), run.explain(x, "bag", 1)
    assert (other.predicted, other.class_name, other.prototype) == ("trouser", "bag", 1)
    assert other.is_outlier
    assert other.distance > own.distance
    assert "is unusual" in repr(other)
    for bad in ({"prototype": 2}, {"label": "hat"}):
        with pytest.raises(DataError):
            run.explain(x, **bad)
    with pytest.raises(DataError, match="one input"):
        run.explain(test[0][:2])


@pytest.mark.parametrize("by", ["relevance", "activation"])
def test_references_and_inverse_search_equal_a_plain_sort(by, run, monkeypatch):
    monkeypatch.setattr(ranking, "_VALUES_AT_ONCE", 96 * 100)
    store = run.store_
    values = (store.vectors() if by == "relevance" else store.activations())[:, 7]
    assert run.concepts.references(7, by)["index"].tolist() == np.argsort(-values)[:8].tolist()
    within = np.argsort(np.where(store.labels == 3, -values, np.inf))[:8]
    assert run.concepts.references(7, by, "dress")["index"].tolist() == within.tolist()
    means = [np.sort(values[store.labels == label])[-10:].mean() for label in range(10)]
    assert run.concepts.classes_using(7, by)["label"].tolist() == np.argsort(means)[::-1].tolist()


def test_a_crop_holds_the_concept():
    picture, heatmap = np.zeros((64, 64, 3)), np.zeros((64, 64))
    picture[40:50, 5:15], heatmap[40:50, 5:15] = 1, 1
    crop = crop_to_concept(picture, heatmap)
    assert crop.shape[0] == crop.shape[1] < 24
    assert crop.sum() == pytest.approx(picture.sum())


@pytest.mark.parametrize(
    ("mean", "std"),
    [([0.4, 0.5, 0.3], [0.2, 0.3, 0.25]), ([0] * 3, [1] * 3), ([0] * 3, [1 / 255] * 3)],
)
def test_true_colours_come_back_without_being_told(mean, std):
    images = torch.randint(256, (8, 3, 32, 32)) / 255
    inputs = (images - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    for display in (Display.estimated(inputs), Display.known(mean, std)):
        np.testing.assert_allclose(display(inputs[0]), images[0].permute(1, 2, 0), atol=1e-5)


def test_every_figure_draws_with_its_text_inside(run, test, monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: pytest.fail("show was called"))
    x, ax = test[0][0], plt.subplots(layout="constrained")[1]
    assert run.plot.map("bag", x, ax) is ax
    figures = [
        ax.figure,
        run.plot.likelihoods(1, x).figure,
        run.plot.prototypes("ankle boot"),
        run.plot.concepts(0, references=2),
        run.plot.references([1, 2], "activation", samples=2),
        run.plot.classes_using(3, classes=2, samples=2),
        run.plot.heatmaps(x, [1, 2]),
        run.explain(x).plot(references=2),
    ]
    for figure in figures:
        figure.canvas.draw()
        box, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
        assert min(box.x0, box.y0, width - box.x1, height - box.y1) > -0.01


def test_a_loaded_run_explains_without_its_training_data(run, model, test, tmp_path):
    run.save(tmp_path / "run.h5")
    explanation = pcx.PCX.load(tmp_path / "run.h5", model).explain(test[0][0])
    assert repr(explanation) == repr(run.explain(test[0][0]))
    assert explanation.plot().axes


@pytest.mark.parametrize("shape", [(1, 8, 8, 8), (12, 30), (6,)])
def test_volumes_signals_and_tables_are_drawn(shape, tmp_path):
    x, dimensions = torch.randn(30, *shape), len(shape) - 1
    first = getattr(nn, f"Conv{dimensions}d")(shape[0], 4, 3) if dimensions else nn.Linear(6, 4)
    model = nn.Sequential(first, nn.ReLU(), nn.Flatten(), nn.Linear(first(x)[0].numel(), 2))
    run = pcx.PCX(model, n_prototypes=1).fit(x)
    explanation = run.explain(x[0])
    assert explanation.heatmaps[None].shape == (shape[1:] or shape)
    drawn = explanation.plot(references=1).axes[0]
    assert len(drawn.lines) == {1: 0, 12: 12, 6: 1}[shape[0]]
    assert len(run.plot.heatmaps(x[0], [1, [2, 3]]).axes) == 3
    assert ('"src":"data:' if dimensions == 3 else '"lines":[[') in run.report(tmp_path).read_text()
