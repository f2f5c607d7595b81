import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_ood import detector
from pytorch_ood.metrics import functional
from scipy.spatial.distance import cdist
from scipy.stats import rankdata
from sklearn import metrics
from sklearn.mixture import GaussianMixture
from torch.utils.data import DataLoader, TensorDataset

import pcx
from pcx import demo
from pcx.evaluation import OODResults, ood_benchmark, ood_metrics
from pcx.evaluation.ood_results import Scores
from pcx.evaluation.pytorch_ood import PCXDetector
from pcx.model.extractor import Extractor

scores = st.lists(st.integers(0, 12), min_size=1, max_size=60)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(scores, scores, st.sampled_from([1e-3, 1.0, 3000.0]))
def test_metrics_equal_scikit_learns_and_pytorch_oods(inside, outside, scale):
    every, truth = scale * np.r_[inside, outside], np.arange(len(inside + outside)) >= len(inside)

    def area_and_rate(truth, values):
        precision, recall, _ = metrics.precision_recall_curve(truth, values)
        false, true, _ = metrics.roc_curve(truth, values, drop_intermediate=False)
        return metrics.auc(recall, precision), false[np.argmax(true >= 0.95)]

    (aupr_in, accepted), (aupr_out, flagged) = (
        area_and_rate(~truth, -every),
        area_and_rate(truth, every),
    )
    ours = np.array(list(ood_metrics(every[~truth], every[truth]).values())) / 100
    np.testing.assert_allclose(
        ours, [metrics.roc_auc_score(truth, every), aupr_in, aupr_out, accepted, flagged]
    )
    pair = torch.tensor(every), -torch.tensor(truth).long()
    theirs = (
        functional.auroc(*pair),
        functional.aupr(*pair, "id"),
        functional.aupr(*pair),
        functional.fpr_at_tpr(*pair),
    )
    np.testing.assert_allclose(ours[[0, 1, 2, 4]], theirs, atol=1e-6)


def test_intervals_equal_a_naive_bootstrap_and_names_stay_text():
    rng = np.random.default_rng(0)
    inside, outside = rng.normal(size=150), rng.normal(1, size=80)
    results = OODResults({("a|b_c", "d"): Scores(inside, {"50%": outside})}, 2000)
    naive = [
        100 * (rng.choice(outside, 80)[:, None] > rng.choice(inside, 150)).mean()
        for _ in range(2000)
    ]
    found = results.table.iloc[0][["auroc_low", "auroc_high"]].astype(float)
    np.testing.assert_allclose(found, np.percentile(naive, [2.5, 97.5]), atol=0.8)
    assert r"a\|b_c" in results.to_markdown()
    assert r"50\%" in results.to_latex()


@pytest.fixture
def sets(train, test):
    return (
        train,
        test[0][:200],
        {"digits": demo.foreign_images(100), "noise": torch.rand(50, 1, 28, 28)},
    )


def test_built_in_detectors_follow_their_formulas(model, run, sets):
    results = ood_benchmark({"m": model}, *sets, resamples=0)
    ours = {name: scores.test for (_, name), scores in results.scores.items()}
    result, store = pcx.PCX(model).fit(run.store_).predict(sets[1]), run.store_
    np.testing.assert_allclose(ours["pcx"], result.outlier_score, atol=1e-6)
    rows = result.label == 4
    own = store.vectors()[(store.labels == 4) & (store.predictions == 4)].astype(float)
    mixture, new = GaussianMixture(reg_covar=1e-5).fit(own), result.relevance[rows].astype(float)
    np.testing.assert_allclose(ours["PCX-GMM"][rows], -mixture.score_samples(new), rtol=1e-6)
    np.testing.assert_allclose(ours["PCX-E"][rows], cdist(new, mixture.means_)[:, 0], rtol=1e-6)
    distances = cdist(new, mixture.means_, "mahalanobis", VI=mixture.precisions_[0])[:, 0]
    np.testing.assert_allclose(ours["PCX-MD"][rows], distances**2, rtol=1e-6)
    logits = model(sets[1]).detach().double()
    np.testing.assert_allclose(ours["Energy"], -logits.logsumexp(1), atol=1e-4)
    np.testing.assert_allclose(rankdata(ours["MSP"]), rankdata(-logits.softmax(1).amax(1)), atol=1)
    features, means = (
        store.activations().astype(float),
        pd.DataFrame(store.activations()).groupby(store.labels).mean().values,
    )
    covariance = np.cov((features - means[store.labels]).T, bias=True)
    covariance += np.eye(96) * covariance.diagonal().mean() * 96 / (96 + 1500)
    new = model.features(sets[1]).mean((2, 3)).detach()
    expected = cdist(new, means, "mahalanobis", VI=np.linalg.inv(covariance)).min(1) ** 2
    np.testing.assert_allclose(ours["Mahalanobis"], expected, rtol=1e-3)
    assert len(results.plot_roc("digits").lines) == 7
    assert results.plot_scores().get_legend()


def test_pytorch_ood_detectors_give_the_same_by_name_and_as_objects(model, sets):
    encoder = torch.nn.Sequential(model.features, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    pairs = {
        "knn": (("KNN", {"k": 5}), detector.KNN(encoder, k=5)),
        "vim": ("ViM", detector.ViM(encoder, 48, model.head.weight, model.head.bias)),
        "nci": ("NCI", detector.NCI(encoder, model.head)),
        "entropy": ("Entropy", detector.Entropy(model)),
        "pcx": ("pcx", PCXDetector(model)),
    }
    detectors = {f"{key}{i}": one for key, pair in pairs.items() for i, one in enumerate(pair)}
    table = ood_benchmark(
        model, *sets, detectors=detectors | {"react": "ReAct"}, resamples=0
    ).overview()
    np.testing.assert_allclose(table["digits"][:10:2], table["digits"][1::2], atol=0.2)
    fitted = PCXDetector(model).fit(DataLoader(TensorDataset(*sets[0]), 64))
    assert fitted(sets[2]["noise"]).min() > fitted(sets[1]).median()
    for name, message in (
        ("KNM", "Did you mean KNN"),
        ("ODIN", "needs the images"),
        ("DICE", "arguments"),
    ):
        with pytest.raises(pcx.PCXError, match=message):
            ood_benchmark(model, *sets, detectors=[name])


def test_detectors_that_differ_in_their_arguments_get_rows_of_their_own(model, sets):
    results = ood_benchmark(model, *sets, detectors=[("KNN", {"k": 1}), ("KNN", {"k": 9})])
    assert results.overview()["detector"].tolist() == ["KNN(k=1)", "KNN(k=9)"]


def test_each_image_passes_once_and_passes_are_reused(model, sets, tmp_path, monkeypatch):
    def columns(self, batch, target):
        seen.extend(batch.indices)
        return original(self, batch, target)

    seen, original = [], Extractor.columns
    monkeypatch.setattr(Extractor, "columns", columns)
    ood_benchmark(model, *sets, cache=tmp_path, resamples=0)
    assert len(seen) == 1500 + 200 + 100 + 50
    sets[2]["noise"] = torch.rand(30, 1, 28, 28)
    ood_benchmark(model, *sets, cache=tmp_path, detectors=["MSP", "KNN"], resamples=0)
    assert len(seen) == 1850 + 30
