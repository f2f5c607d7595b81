"""What a scikit-learn user expects of `PCX` and `ClassPrototypes`."""

import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn import exceptions
from sklearn.base import clone
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch.utils.data import TensorDataset

import pcx
from pcx import PCX, ClassPrototypes, PCXError
from pcx.model import concept_model


def test_fit_takes_x_and_y_in_any_form(run, model, train, folder):
    x, y = train
    for inputs, labels in ((x.numpy(), y.tolist()), (TensorDataset(x, y * 0), y), (list(x), y)):
        fitted = PCX(model, n_prototypes=2).fit(inputs, labels)
        np.testing.assert_allclose(fitted.store_.vectors(), run.store_.vectors(), atol=1e-5)
    files = sorted(folder.rglob("*.png"), key=lambda file: file.name)
    np.testing.assert_array_equal(PCX(model).fit(files, y[:200]).store_.labels, y[:200])
    with pytest.raises(PCXError, match="1500 inputs"):
        PCX(model).fit(x, y[:-1])


def test_results_are_labels_to_metrics_and_pipelines(run, model, train, test):
    accuracy = (model(test[0]).argmax(1) == test[1]).float().mean().item()
    result = run.predict(test[0])
    assert accuracy_score(test[1], result) == pytest.approx(accuracy)
    np.testing.assert_array_equal(np.asarray(result), result.label)
    scores = run.score_samples(test[0])
    assert scores[result.is_outlier].max() < scores[~result.is_outlier].min()
    x, y = train[0][:400].numpy(), train[1][:400].numpy()
    pipeline = make_pipeline(FunctionTransformer(np.copy), PCX(model, n_prototypes=1))
    assert cross_val_score(pipeline, x, y, cv=2, scoring="accuracy").min() > 0.6


def test_no_method_changes_a_parameter(model, train, tmp_path):
    some = train[0][:300], train[1][:300]
    run = PCX(model, n_prototypes=1)
    before = run.get_params()
    run.fit(some).update((train[0][:320], train[1][:320]), classes=range(10))
    run.calibrate(train[0][400:500]).mark(0, 0, "valid").save(tmp_path / "run.h5")
    assert run.get_params() == before
    twin = clone(run).set_params(n_prototypes=2)
    assert twin.get_params() == before | {"n_prototypes": 2}
    with pytest.raises(exceptions.NotFittedError):
        twin.predict(some)
    assert len(twin.fit(some).mixtures_[1].means_) == 2


def test_load_restores_every_parameter(model, folder, tmp_path):
    run = PCX(
        model,
        ["features.1", "features.2"],
        n_prototypes={"1_trouser": 2, 3: 1},
        score="Mahalanobis",
        false_alarm_rate=0.1,
        covariance_type="diag",
        reg_covar=0.01,
        power=0.7,
        random_state=None,
        store=tmp_path / "run.h5",
        overwrite=True,
        task="classification",
        composite="epsilon_plus_flat",
        heatmap_composite="epsilon",
        classes=tuple(range(10)),
        class_names=["0", "1_trouser", *"23456789"],
        concept_axis=1,
        output=0,
        preprocessing=model.preprocessing,
        device=torch.device("cpu"),
        precision="float32",
        progress=False,
    )
    run.fit(folder).save(tmp_path / "run.h5")
    loaded = PCX.load(tmp_path / "run.h5", model)
    assert loaded.get_params() == run.get_params()
    np.testing.assert_array_equal(loaded.predict(folder).p_value, run.predict(folder).p_value)


def test_a_file_cannot_name_a_cluster_or_another_file(run, model, tmp_path):
    saved = PCX(model, n_prototypes=1).fit(run.store_)
    saved.set_params(backend="ray", address="elsewhere:1", store=tmp_path / "x", device="cuda:99")
    saved.save(tmp_path / "run.h5")
    loaded = PCX.load(tmp_path / "run.h5", model)
    assert (loaded.backend, loaded.address, loaded.store, loaded.device) == ("local",) + (None,) * 3


def test_a_hub_model_is_loaded_only_when_needed(run, model, test, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(concept_model, "load_model", lambda name: asked.append(name) or model)
    monkeypatch.setattr(run, "model_name_", "timm/small")
    run.save(tmp_path / "run.h5")
    loaded = PCX.load(tmp_path / "run.h5")
    loaded.audit(), loaded.summary()
    assert not asked
    np.testing.assert_array_equal(loaded.score_samples(test[0][:9]), run.score_samples(test[0][:9]))
    assert asked == ["timm/small"] and loaded.model is None


def test_choices_are_logged(model, train, caplog):
    with caplog.at_level(logging.INFO, "pcx"):
        run = PCX(model, n_prototypes=1).fit(train[0][:100])
        run.heatmaps(train[0][0], [0])
    for choice in (
        f"layer: {run.layer_}",
        "composite epsilon",
        "epsilon_plus_flat",
        "cross-fitted",
    ):
        assert choice in caplog.text


def test_errors_are_exported():
    assert {"DataError", "MismatchError", "NotFittedError", "StoreError"} < set(pcx.__all__)
    assert all(getattr(pcx, name) for name in pcx.__all__)


def blobs(count, rng):
    y = rng.choice(["ant", "bee"], count)
    return rng.normal(size=(count, 6)) + 6.0 * (y == "bee")[:, None], y


def test_class_prototypes_flag_at_the_nominal_rate():
    rng = np.random.default_rng(0)
    prototypes, (x, y) = ClassPrototypes().fit(*blobs(1000, rng)), blobs(4000, rng)
    assert 0.035 < (prototypes.p_values(x, y) <= 0.05).mean() < 0.065
    swapped = np.where(y == "ant", "bee", "ant")
    scores = np.r_[prototypes.score_samples(x, y), prototypes.score_samples(x, swapped)]
    assert roc_auc_score(np.arange(8000) < 4000, scores) > 0.99
    assert prototypes.p_values(x[:1], ["cat"]) == 0


def test_class_prototypes_rank_as_scikit_learn_does():
    x, y = blobs(300, np.random.default_rng(1))
    prototypes = clone(ClassPrototypes(1, covariance_type="full", reg_covar=1e-6, power=1)).fit(
        x, y
    )
    ants = x[y == "ant"]
    expected = GaussianMixture().fit(ants).score_samples(ants)
    found = prototypes.score_samples(ants, y[y == "ant"])
    np.testing.assert_array_equal(found.argsort(), expected.argsort())
    with pytest.raises(PCXError, match="evidence"):
        prototypes.score_samples(x, y, evidence=np.ones(300))


def test_class_prototypes_import_no_store():
    script = (
        "import sys, pcx; pcx.ClassPrototypes;"
        "assert not [name for name in sys.modules if name.startswith(('h5py', 'pcx.store'))]"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
