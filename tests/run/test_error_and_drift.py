"""The chance of an error, risk and coverage, and drift."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score
from torch.nn import functional
from torchvision.utils import save_image

from pcx import PCX, DataError, MismatchError, demo


@pytest.fixture(scope="module")
def calibrated(run, model, test):
    return PCX(model, n_prototypes=2).fit(run.store_).calibrate(test[0][::2], test[1][::2])


@pytest.mark.parametrize("which", ["run", "calibrated"])
def test_p_error_ranks_as_well_as_softmax_and_has_the_right_mean(which, test, request):
    fitted = request.getfixturevalue(which)
    result = fitted.predict(test[0][1::2])
    is_wrong = result.label != test[1][1::2].numpy()
    softmax = roc_auc_score(is_wrong, -result.confidence)
    assert roc_auc_score(is_wrong, result.p_error) > softmax - 0.015
    assert result.p_error.mean() == pytest.approx(is_wrong.mean(), abs=0.05)
    foreign = fitted.predict(demo.foreign_images(100))
    assert foreign.p_error.mean() > max(0.75, (1 - foreign.confidence).mean())


def test_risk_and_coverage_equal_a_naive_count(calibrated, test):
    x, y = test[0][1::2], test[1][1::2]
    table, result = calibrated.risk_coverage(x, y), calibrated.predict(x)
    for row in table.iloc[[0, 99, 300, -1]].itertuples():
        accepted = result.p_error <= row.threshold
        errors = int((result.label != y.numpy())[accepted].sum())
        bound = binomtest(errors, int(accepted.sum()), alternative="less").proportion_ci().high
        expected = accepted.mean(), errors / accepted.sum(), bound
        assert (row.coverage, row.risk, row.risk_at_most) == pytest.approx(expected)
    accepted = result.p_error <= calibrated.error_threshold(0.15)
    assert accepted.mean() > 0.3 and (result.label != y.numpy())[accepted].mean() < 0.16
    assert calibrated.plot.risk_coverage().lines


def test_risk_needs_labelled_held_out_samples(run, calibrated, train, test):
    for use, problem in (
        (run.risk_coverage, "with labels"),
        (lambda: run.risk_coverage(test[0][:50]), "with labels"),
        (lambda: run.risk_coverage(train[0][:50], train[1][:50]), "training samples"),
        (lambda: calibrated.error_threshold(0.0001), "at best"),
    ):
        with pytest.raises(DataError, match=problem):
            use()


def test_labels_of_other_classes_do_not_spoil_p_error(run, model, test):
    fitted = PCX(model, n_prototypes=2).fit(run.store_)
    with pytest.warns(UserWarning, match="not used for p_error"):
        fitted.calibrate(test[0][:300], (test[1][:300] + 3) % 10)
    assert fitted.predict(test[0][300:]).p_error.mean() < 0.5


def test_a_saved_calibration_gives_the_same_answers(calibrated, run, model, test, tmp_path):
    calibrated.save(path := tmp_path / "run.h5")
    PCX(model, n_prototypes=2).fit(run.store_).save(path)  # a rerun keeps it
    loaded, x = PCX.load(path, model), test[0][1::2]
    assert loaded.predict(x).to_frame().equals(calibrated.predict(x).to_frame())
    assert loaded.risk_coverage().equals(calibrated.risk_coverage())
    assert loaded.drift(x).table.equals(calibrated.drift(x).table)


@pytest.mark.parametrize("which", ["run", "calibrated"])
def test_drift_is_found_and_named_but_not_invented(which, test, request):
    fitted, (x, y) = request.getfixturevalue(which), (test[0][1::2], test[1][1::2])
    result, rng = fitted.predict(x), np.random.default_rng(0)
    draws = [fitted.drift(result[rng.permutation(500)[:200]]).has_drifted for _ in range(20)]
    assert sum(draws) <= 3  # at 5 %, more happens once in sixty times

    def moved(data):
        table = fitted.drift(data).table
        return set(table[table["has_moved"]]["name"])

    some = x[torch.randperm(500)[:200]]
    assert "input roughness" in moved(functional.avg_pool2d(some, 3, 1, 1))
    assert "input spread" in moved(0.7 * some)
    assert "bag" in moved(torch.cat([some[:60], x[y == 8], x[y == 8].flip(3)]))
    assert "the strangest" in moved(torch.cat([some, demo.foreign_images(70)]))


def test_drift_takes_a_log_of_predictions(run, model, test):
    x = test[0][:120] * 0.5
    log = [run.predict(batch) for batch in x.split(40)]
    assert run.drift(log).p_value == pytest.approx(run.drift(x).p_value, rel=0.01)
    assert "has drifted" in repr(run.drift(log))
    with pytest.raises(DataError, match="10 samples"):
        run.drift(x[:3])
    other = PCX(torch.nn.Sequential(model), n_prototypes=1).fit(test[0][:60])
    with pytest.raises(MismatchError, match="another run"):
        other.drift(log)


def test_one_unknown_label_is_named_and_costs_no_samples_silently(model, train, test):
    names = np.array(list("abcdefghij"))
    fitted = PCX(model, n_prototypes=1).fit(train[0][:400], names[train[1][:400]])
    x, labels = test[0][:600], names[test[1][:600]]
    labels[300] = "x"
    with pytest.raises(DataError, match="Sample 300 has the label 'x'"):
        fitted.risk_coverage(x, labels)
    with pytest.warns(UserWarning, match="not used for p_error. Sample 300"):
        fitted.calibrate(x, labels)
    assert fitted.calibration_ == "held-out" and fitted.fit_.risk_coverage is None


def test_a_missing_class_folder_does_not_shift_the_labels(model, folder, test, tmp_path):
    fitted, classes = PCX(model, n_prototypes=1).fit(folder), sorted(folder.iterdir())
    for index, (image, label) in enumerate(zip(test[0][:100], test[1], strict=False)):
        if label != 8:
            path = tmp_path / "held out" / classes[label].name / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            save_image(image, path)
    with pytest.raises(DataError, match="has the label 8 in this data, but had 9"):
        fitted.risk_coverage(tmp_path / "held out")
    with pytest.warns(UserWarning, match="same class folders"):
        fitted.calibrate(tmp_path / "held out")


def test_an_answer_outside_the_classes_raises_p_error(model, train, test):
    classes = torch.tensor([1, 7, 8])
    known = torch.isin(train[1], classes)
    labels = torch.bucketize(train[1][known], classes)
    result = PCX(model, classes=classes.tolist()).fit(train[0][known], labels).predict(test[0])
    outside = result.outside_output >= 0
    share_foreign = (~torch.isin(test[1], classes)).numpy()[outside].mean()
    assert result.p_error[outside].mean() == pytest.approx(share_foreign, abs=0.35)


def test_the_labels_of_an_unlabelled_fit_do_not_count_as_errors(model, train, test):
    x, wrong = train[0][:400], (train[1][:400] + 1) % 10
    fitted = PCX(model, unlabelled=True, n_prototypes=1)
    with_labels = fitted.fit((x, wrong)).predict(test[0][:50]).p_error
    np.testing.assert_allclose(with_labels, fitted.fit(x).predict(test[0][:50]).p_error)
