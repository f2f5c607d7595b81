import copy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from sklearn.mixture import GaussianMixture
from torch import nn
from torchvision import datasets
from torchvision import transforms as T
from zennit.composites import EpsilonGammaBox

import pcx
from pcx import PCX, demo
from pcx.errors import DataError, MismatchError, ModelError, NotFittedError


@pytest.mark.parametrize("count", ["auto", 1, 8])
def test_false_alarms_and_detection(count, model, run, test):
    fitted = PCX(model, n_prototypes=count).fit(run.store_)
    ordinary, foreign = fitted.predict(test[0]), fitted.predict(demo.foreign_images(200))
    assert 0.03 <= ordinary.is_outlier.mean() <= 0.08
    assert ordinary.calibration == "cross-fitted"
    scores = np.r_[ordinary.outlier_score, foreign.outlier_score]
    assert roc_auc_score(np.arange(1200) >= 1000, scores) > 0.85
    assert fitted.predict(test[0][:50] * 255).is_outlier.all()


def test_calibrate_gives_the_conformal_rank(model, run, train, test):
    fitted = PCX(model, n_prototypes=1).fit(run.store_).calibrate(test[0][:399])
    held_out, new = fitted.predict(test[0][:399]), fitted.predict(test[0][399:])
    ranks = (held_out.outlier_score >= new.outlier_score[:, None]).sum(1)
    np.testing.assert_allclose(new.p_value, (ranks + 1) / 400)
    assert new.calibration == "held-out"
    with pytest.raises(DataError, match="at least 19"):
        fitted.calibrate(test[0][:18])
    for seen in (train[0][:50], train[0][:200].flip(0), torch.cat([test[0][:90], train[0][7:17]])):
        with pytest.raises(DataError, match="training samples"):
            fitted.calibrate(seen)


def test_the_papers_settings_give_scikit_learns_likelihoods(model, run, test):
    store = run.store_
    fitted = PCX(model, n_prototypes=1, covariance_type="full", reg_covar=1e-5, power=1).fit(store)
    result = fitted.predict(test[0][:100])
    own = store.vectors()[(store.labels == 1) & (store.predictions == 1)].astype(float)
    chosen = result[result.label == 1]
    expected = GaussianMixture(reg_covar=1e-5).fit(own).score_samples(chosen.relevance)
    np.testing.assert_allclose(chosen.log_likelihood, expected, rtol=1e-6)


def test_results_slice_and_display(run, model, test):
    result, single = run.predict(test[0][:20]), run.predict(test[0][3])
    np.testing.assert_array_equal(result.label, model(test[0][:20]).argmax(1))
    assert (len(single), len(result[2:7]), result[3].label) == (1, 5, single.label[0])
    np.testing.assert_allclose(run.score_samples(test[0][3]), -result.outlier_score[3], atol=1e-3)
    assert list(result[3].to_frame()) == list(result.to_frame())
    assert "of 20 predictions" in repr(result)
    assert "ankle boot" in repr(run)
    assert "<table" in run._repr_html_()


def test_classes_select_and_order_the_outputs(model, train):
    keep = torch.isin(train[1], torch.tensor([8, 1]))
    x, y = train[0][keep], (train[1][keep] == 1).long()
    with pytest.raises(DataError, match="classes="):
        PCX(model).fit((x, y))
    fitted = PCX(model, classes=[8, 1], n_prototypes={"bag": 3, 1: 2}).fit((x, y))
    np.testing.assert_array_equal(fitted.predict(x).label, model(x)[:, [8, 1]].argmax(1))
    assert fitted.summary().classes["prototypes"].tolist() == [3, 2]


def test_tiny_and_missing_classes(model, run, train, test):
    correct = torch.tensor(run.store_.labels == run.store_.predictions)
    counts = [0, 1, 2, 3, 40, 40, 20, 40, 40, 1]
    rows = torch.cat([torch.where(correct & (train[1] == c))[0][:n] for c, n in enumerate(counts)])
    rows = torch.cat([rows, rows[-1:].repeat(9)])  # ten copies of one image
    fitted = PCX(model, n_prototypes=8).fit((train[0][rows], train[1][rows]))
    assert "T-shirt, trouser, pullover, dress" in repr(fitted)
    result = fitted.predict(test[0])
    missing = result[result.label == 0]
    assert missing.is_outlier.all()
    assert set(missing.reason) == {"the predicted class has no prototypes"}
    assert np.isfinite(result.outlier_score).all()
    assert result.is_outlier[np.isin(result.label, (4, 5, 7, 8))].mean() < 0.12


def test_unlabelled_data_fits_by_prediction(model, train):
    x = train[0][:300]
    plain = PCX(model, n_prototypes=1).fit(x)
    ignored = PCX(model, n_prototypes=1, unlabelled=True).fit((x, torch.zeros(300)))
    assert "by predicted class" in repr(plain)
    np.testing.assert_array_equal(plain.score_samples(x), ignored.score_samples(x))


def test_saved_runs_score_the_same_in_a_new_process(run, model, test, tmp_path):
    run.save(tmp_path / "run.h5")
    torch.save(model.state_dict(), tmp_path / "w.pt")
    script = (
        "import numpy, pcx, torch; from pcx import demo; m = demo.SmallCNN();"
        "m.load_state_dict(torch.load('w.pt')); r = pcx.PCX.load('run.h5', m);"
        "r = r.predict(demo.load('test')[0][:64]); numpy.save('s', [r.outlier_score, r.p_value])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    result = run.predict(test[0][:64])
    np.testing.assert_array_equal(
        np.load(tmp_path / "s.npy"), [result.outlier_score, result.p_value]
    )
    without_model = PCX.load(tmp_path / "run.h5")
    assert repr(without_model) == repr(run)
    without_model.save(tmp_path / "run.h5")
    with pytest.raises(ModelError, match="needs the model"):
        without_model.predict(test[0])


def test_other_weights_composites_and_data_are_refused(model, train, tmp_path):
    model, some = copy.deepcopy(model), (train[0][:200], train[1][:200])
    box = EpsilonGammaBox(torch.tensor(0.0), torch.tensor(1.0))
    fitted = PCX(model, composite=box, n_prototypes=1).fit(some)
    fitted.save(path := tmp_path / "run.h5")
    with pytest.raises(MismatchError, match="composite="):
        PCX.load(path, model)
    with pytest.raises(MismatchError, match="other data"):
        PCX.load(path, model, (some[0].flip(3), some[1]), composite=box)
    nn.init.zeros_(model.head.bias)
    for use in (lambda: fitted.predict(some), lambda: PCX.load(path, model, composite=box)):
        with pytest.raises(MismatchError, match="weights"):
            use()


def test_an_image_folder_is_remembered_and_may_move(model, folder, tmp_path):
    def images(std):
        return datasets.ImageFolder(
            folder, T.Compose([T.Grayscale(), T.ToTensor(), T.Normalize(0, std)])
        )

    PCX(model, n_prototypes=1).fit(images(1)).save(tmp_path / "run.h5")
    loaded = PCX.load(tmp_path / "run.h5", model)
    np.testing.assert_allclose(loaded.transform(folder), loaded.transform(images(1)), atol=1e-5)
    with pytest.raises(MismatchError, match="preprocessing"):
        loaded.predict(images(2))
    with pytest.raises(MismatchError, match="other data"):
        PCX.load(tmp_path / "run.h5", data=(torch.rand(200, 1, 28, 28), torch.zeros(200)))
    moved = shutil.move(folder, tmp_path / "moved")
    with pytest.raises(DataError, match="--data"):
        loaded.plot.prototypes(1)
    assert len(PCX.load(tmp_path / "run.h5", data=moved).plot.prototypes(1).axes) == 1 + 2 * 6


@pytest.mark.parametrize(
    "options",
    [{"n_prototypes": 0}, {"false_alarm_rate": 5}, {"precision": "half"}, {"device": "abacus"},
     {"covariance_type": "round"}, {"n_prototypes": {"hat": 2}}],
)  # fmt: skip
def test_bad_settings_are_refused_by_fit(options, model, train):
    unfitted = PCX(model, **options)
    with pytest.raises(ValueError, match=r"(?i)prototypes|rate|precision|device|covariance|hat"):
        unfitted.fit(train)
    with pytest.raises(NotFittedError):
        unfitted.predict(train)


def test_bad_inputs_are_refused(run):
    for bad in (torch.zeros(0, 1, 28, 28), torch.zeros(2, 3, 28, 28), 7, "no such folder", []):
        with pytest.raises(pcx.PCXError):
            run.predict(bad)


def test_the_same_weights_in_another_model_are_refused(run, model, test, tmp_path):
    run.save(tmp_path / "run.h5")
    other = copy.deepcopy(model)
    other.features[0][2] = nn.Tanh()
    with pytest.raises(MismatchError, match="computes something else"):
        PCX.load(tmp_path / "run.h5", other).predict(test[0][:2])


def test_preprocessing_is_never_guessed_wrong(model, folder, train):
    steps = [T.Grayscale(), T.ToTensor()]
    fitted = PCX(model, n_prototypes=1).fit(datasets.ImageFolder(folder, T.Compose(steps)))
    with pytest.raises(MismatchError, match="preprocessing"):
        fitted.predict(datasets.ImageFolder(folder, T.Compose([*steps, T.Normalize(0.2, 0.3)])))
    with pytest.raises(DataError, match="preprocessing="):
        PCX(model, n_prototypes=1).fit(train[0][:200] * 2 - 1).predict(folder)


def test_tuples_and_loaders_lose_nothing(run, test):
    class Mirrored(torch.utils.data.DataLoader):
        def __iter__(self):
            return (x.flip(3) for x in super().__iter__())

    x = test[0][:12]
    for form in (x.split(6), x.split(5), x.unbind(), Mirrored(x.flip(3), 5)):
        np.testing.assert_allclose(run.transform(form), run.transform(x), atol=1e-5)
    with pytest.raises(DataError, match="several inputs"):
        run.predict((x, x > 0, test[1][:12]))
