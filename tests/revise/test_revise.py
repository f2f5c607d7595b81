import copy

import numpy as np
import pytest
import timm
import torch
from torch import nn

from pcx import PCX, CorrectionError, PCXError, demo, load_model, revise
from pcx.relevance.shift import pooled
from pcx.revise import corrections
from pcx.revise import direction as directions
from pcx.revise.clarc import METHODS

pytestmark = pytest.mark.filterwarnings(
    "ignore:(The correction is not checked|The check has failed)"
)


@pytest.fixture(scope="module")
def planted():
    images, labels = (part[:3000] for part in demo.load("train"))
    images, marked = demo.watermarked(images, labels, share=0.3)
    model = demo.train(images, labels, progress=False)
    run = PCX(model, n_prototypes=1).fit((images, labels))
    return (
        run,
        (images, labels),
        marked,
        revise.find_direction(model, None, (images, labels), marked),
    )


def test_direction_is_the_difference_of_means_and_finds_the_rest(planted):
    run, (images, labels), marked, _ = planted
    direction = revise.find_direction(run.model, "features", (images, labels), marked[::2])
    with torch.no_grad():
        z = run.model.features(images[labels == 6]).mean((2, 3))
    named = np.isin(np.flatnonzero(labels == 6), marked[::2])
    expected = nn.functional.normalize(z[named].mean(0) - z[~named].mean(0), dim=0)
    np.testing.assert_allclose(direction.vector, expected, atol=1e-4)
    shirts = direction.ranking.query("label == 6")["index"]
    assert np.isin(shirts[: len(marked)], marked).mean() > 0.95
    heat = direction.heatmap(images[marked[1]])
    assert heat[:8, :8].sum() > 0.4 * heat.sum()
    assert sum(bool(ax.images) for ax in direction.plot(3).axes) == 12


def test_direction_from_a_marked_prototype(planted):
    run, data, marked, _ = planted
    run = PCX(run.model, n_prototypes=4).fit(run.store_)
    with pytest.raises(PCXError, match="at least one sample"):
        revise.find_direction(run.model, None, data, run)
    run.mark("shirt", int(np.bincount(run.fit_.prototype[marked]).argmax()), "spurious")
    direction = revise.find_direction(run.model, None, data, run, cav="svm")
    assert np.isin(np.flatnonzero(direction.given), marked).mean() > 0.9
    assert direction.artifact_level > direction.clean_level


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_p_clarc_puts_every_input_at_the_clean_level(planted, pooling, test):
    run, data, marked, _ = planted
    direction = revise.find_direction(run.model, "features", data, marked, pooling=pooling)
    corrected = revise.correct(run.model, "features", data, direction, method="P-ClArC")
    levels = pooled(corrected.features(test[0][:50]), pooling).detach().numpy() @ direction.vector
    np.testing.assert_allclose(levels, direction.clean_level, atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_recovers_leaves_the_original_and_can_be_saved(planted, method, test, tmp_path):
    run, data, _, direction = planted
    before, stamped = copy.deepcopy(run.model.state_dict()), (demo.stamp(test[0]), test[1])
    with torch.inference_mode():
        corrected = revise.correct(run.model, None, data, direction, method=method)
    torch.testing.assert_close(run.model.state_dict(), before, atol=0, rtol=0)
    assert not any(module._forward_hooks for module in run.model.modules())
    old, new = revise.compare(direction, corrected, test, stamped).table.itertuples()
    assert new.artifact_accuracy == pytest.approx(
        100 * (corrected(stamped[0]).argmax(1) == test[1]).double().mean()
    )
    assert (
        new.artifact_accuracy - old.artifact_accuracy
        > 0.6 * (old.clean_accuracy - old.artifact_accuracy)
        > 6
    )
    is_other = test[1] != 6
    rates = [(corrected(x[is_other]).argmax(1) == 6).double().mean() for x in (test[0], stamped[0])]
    assert new.effect == pytest.approx(100 * (rates[1] - rates[0]))
    assert new.effect_removed == pytest.approx(100 * (1 - new.effect / old.effect))
    assert old.tcav == 100 and abs(new.logit_effect) < 0.3 * old.logit_effect
    torch.save(corrected, tmp_path / "whole.pt")
    torch.save(corrected.state_dict(), tmp_path / "weights.pt")
    (tmp_path / "net.py").write_text("from pcx.demo import SmallCNN\n")
    for again in (
        torch.load(tmp_path / "whole.pt", weights_only=False),
        revise.load(demo.SmallCNN(), tmp_path / "weights.pt"),
        load_model(f"{tmp_path}/net.py:SmallCNN", tmp_path / "weights.pt"),
    ):
        torch.testing.assert_close(
            again(stamped[0][:9]), corrected(stamped[0][:9]), atol=1e-4, rtol=0
        )


def test_the_default_takes_relevance_off_the_mark(planted, test):
    run, data, _, direction = planted
    corrected = revise.correct(run.model, None, data, direction)
    mask = demo.stamp(torch.full((28, 28), -1.0)) >= 0
    comparison = revise.compare(direction, corrected, test, (demo.stamp(test[0]), test[1]), mask)
    old, new = comparison.table.itertuples()
    assert new.clean_accuracy >= old.clean_accuracy - 1.5
    assert new.artifact_relevance < 0.5 * old.artifact_relevance
    assert len(comparison.plot().axes) == 7


def without_a_check(*_):
    raise CorrectionError("")


def test_frozen_layers_run_once_and_the_cache_changes_nothing(planted, monkeypatch):
    run, (images, labels), marked, _ = planted
    data, marked, seen = (images[:600], labels[:600]), marked[marked < 600], []
    model = copy.deepcopy(run.model)
    model.features[0].register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    monkeypatch.setattr(corrections, "Pairs", without_a_check)
    options = {"method": "rr-clarc", "steps": 20, "rate": 0.01}
    cached = revise.correct(model, "features.4", data, marked, **options)
    assert sum(seen) < 700
    monkeypatch.setattr(directions, "CACHE_BYTES", 0)
    direct = revise.correct(model, "features.4", data, marked, **options)
    torch.testing.assert_close(cached(images[:20]), direct(images[:20]), atol=0.02, rtol=0)
    changed = {
        k for k, v in cached.state_dict().items() if not torch.equal(v, model.state_dict()[k])
    }
    assert changed == {"features.5.0.weight", "head.weight", "head.bias"}


@pytest.mark.parametrize("method", ["oblique", "rr-clarc"])
@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
def test_other_layouts(name, method):
    model, x = timm.create_model(name, num_classes=2).eval(), torch.randn(24, 3, 160, 160)
    x[:6] += 1
    labels = model(x).argmax(1)
    samples = np.flatnonzero(labels[:6] == labels[6:].mode().values)[:3].tolist() or [6]
    corrected = revise.correct(model, None, x, samples, method=method, steps=2)
    assert type(corrected) is type(model) and not torch.equal(corrected(x[:2]), model(x[:2]))


def test_bad_arguments_are_named(planted):
    run, (images, labels), *_ = planted
    data = images[:100], labels[:100]
    for samples, options, message in [
        ([], {}, "at least one"),
        ([5000], {}, "no sample 5000"),
        ([1], {"method": "x"}, "one of"),
        (np.flatnonzero(labels[:100] == 2), {"method": "oblique"}, "All samples of a class"),
        (np.flatnonzero(labels[:100] == 2), {}, "must lack it"),
    ]:
        with pytest.raises(PCXError, match=message):
            revise.correct(run.model, None, data, samples, **options)


@pytest.mark.parametrize("method", ["oblique", "rr-clarc"])
def test_wrapped_parts_and_double_precision(planted, method):
    run, (images, labels), marked, _ = planted
    model, data = copy.deepcopy(run.model).double(), (images[:600].double(), labels[:600])
    model.features, model.head = nn.DataParallel(model.features), nn.DataParallel(model.head)
    corrected = revise.correct(model, None, data, marked[marked < 600], method=method, steps=30)
    x = demo.stamp(data[0][:50])
    assert (model(x) - corrected(x))[:, 6].mean() > 1
