import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_ood import detector
from pytorch_ood.metrics import functional
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from scipy.stats import rankdata
from sklearn import metrics
from sklearn.mixture import GaussianMixture
from torch.utils.data import DataLoader, TensorDataset

import pcx
from pcx import demo
from pcx.evaluation import OODResults, aurc, ood_benchmark, ood_metrics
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


def naive_aurc(values, is_wrong):
    return 100 * np.mean([is_wrong[values <= value].mean() for value in values])


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 12), st.booleans()), min_size=1, max_size=60))
def test_aurc_follows_its_formula(samples):
    values, is_wrong = map(np.array, zip(*samples, strict=True))
    expected = naive_aurc(values, is_wrong)
    perfect = naive_aurc(np.arange(len(values)), np.sort(is_wrong))
    assert aurc(values, is_wrong) == pytest.approx(expected)
    assert aurc(torch.tensor(values), torch.tensor(is_wrong).long()) == pytest.approx(expected)
    assert aurc(values, is_wrong, excess=True) == pytest.approx(expected - perfect)


@pytest.mark.parametrize(
    ("values", "is_wrong"),
    [([], []), ([1, np.nan], [0, 1]), ([1, 2], [True]), ([1, 2], [0, 2]), ([1, 2], [0.2, 0.9])],
)
def test_aurc_refuses_bad_input(values, is_wrong):
    with pytest.raises(pcx.PCXError, match="score"):
        aurc(values, is_wrong)


def test_aurc_and_auroc_are_resampled_with_the_same_draws():
    rng = np.random.default_rng(0)
    inside, outside = rng.normal(size=60).round(1), rng.normal(1, size=30).round(1)
    is_wrong = inside + rng.normal(size=60) > 1
    results = OODResults({("m", "d"): Scores(inside, {"o": outside})}, 50, {"m": is_wrong})

    def naive(some, others):
        values, is_ood = np.r_[inside[some], outside[others]], np.arange(90) >= 60
        errors = np.r_[is_wrong[some], np.ones(30)]
        return naive_aurc(values, errors), 100 * metrics.roc_auc_score(is_ood, values)

    id_draws = np.random.default_rng([0, 0]).integers(60, size=(50, 60))
    ood_draws = np.random.default_rng([0, 1]).integers(30, size=(50, 30))
    low, high = np.percentile(
        list(map(naive, id_draws, ood_draws, strict=True)), [2.5, 97.5], axis=0
    )
    for suffix, expected in {"": naive(slice(60), slice(30)), "_low": low, "_high": high}.items():
        np.testing.assert_allclose(
            results.table[[f"aurc{suffix}", f"auroc{suffix}"]].loc[0], expected
        )


def test_aurc_names_a_test_label_that_cannot_be_read(model, train, test):
    labels = test[1][:600].float()
    labels[300] = torch.nan
    sets = (train[0][:200], train[1][:200]), (test[0][:600], labels), {"noise": test[0][:9] * 0}
    with pytest.warns(UserWarning, match="cannot use the test labels.*sample 300"):
        ood_benchmark({"m": model}, *sets, detectors=["MSP"], resamples=0)


@pytest.mark.filterwarnings("error:aurc")
@pytest.mark.parametrize("labels", ["all", "some", "none", "shifted", "unknown"])
def test_aurc_counts_misclassified_samples_if_the_labels_match(model, train, test, labels):
    x, y = test[0][:100], test[1][:100]
    is_labelled = torch.arange(100) < {"all": 100, "some": 60}.get(labels, 0)
    data = {
        "all": (x, y),
        "some": (x, y.where(is_labelled, -1)),
        "none": x,
        "shifted": (x, (y + 1) % 10),
        "unknown": (x, y.where(y < 9, 10)),
    }[labels]
    sets = (train[0][:200], train[1][:200]), data, {"digits": demo.foreign_images(30)}
    if labels in ("shifted", "unknown"):
        with pytest.warns(UserWarning, match="aurc counts only OOD samples"):
            results = ood_benchmark({"m": model}, *sets, detectors=["MSP"], resamples=0)
    else:
        results = ood_benchmark({"m": model}, *sets, detectors=["MSP"], resamples=0)
    is_wrong = (model(x).argmax(1) != y) & is_labelled
    assert is_wrong.any() == is_labelled.any() == ("m" in results.is_wrong)
    inside, outside = results.scores["m", "MSP"]
    expected = naive_aurc(np.r_[inside, outside["digits"]], np.r_[is_wrong, np.ones(30)])
    assert results.overview("aurc")["digits"].item() == pytest.approx(expected)


def test_aurc_uses_folders_only_if_they_are_the_classes(model, folder, tmp_path):
    def is_wrong(test):
        ood = {"digits": demo.foreign_images(10)}
        return ood_benchmark(model, folder, test, ood, detectors=["MSP"], resamples=0).is_wrong

    assert 0 < is_wrong(folder)["SmallCNN"].mean() < 0.4
    shutil.copytree(folder, tmp_path / "gap", ignore=shutil.ignore_patterns("8_*"))
    shutil.copytree(folder, tmp_path / "lumped" / "all", ignore=shutil.ignore_patterns("[2-9]_*"))
    for name, problem in {"gap": "has the label 8", "lumped": "folders for 10 classes"}.items():
        with pytest.warns(UserWarning, match=problem):
            assert not is_wrong(tmp_path / name)


@pytest.fixture
def sets(train, test):
    return (
        train,
        test[0][:200],
        {"digits": demo.foreign_images(100), "noise": torch.rand(50, 1, 28, 28)},
    )


def naive_mahalanobis(features, labels, new):
    means = pd.DataFrame(features).groupby(labels).mean().values
    covariance = np.cov((features - means[labels]).T, bias=True)
    covariance += np.eye(96) * covariance.diagonal().mean() * 96 / (96 + 1500)
    return cdist(new, means, "mahalanobis", VI=np.linalg.inv(covariance)).min(1) ** 2


def test_built_in_detectors_follow_their_formulas(model, run, sets):
    results = ood_benchmark({"m": model}, *sets, resamples=0)
    ours = {name: scores.test for (_, name), scores in results.scores.items()}
    result, store = pcx.PCX(model).fit(sets[0]).predict(sets[1]), run.store_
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
    features = store.activations().astype(float)
    new = model.features(sets[1]).mean((2, 3)).detach().double().numpy()
    expected = naive_mahalanobis(features, store.labels, new)
    np.testing.assert_allclose(ours["Mahalanobis"], expected, rtol=1e-3)
    unit, new_unit = (z / np.linalg.norm(z, axis=1, keepdims=True) for z in (features, new))
    by_class = naive_mahalanobis(unit, store.labels, new_unit)
    overall = naive_mahalanobis(unit, np.zeros(1500, dtype=int), new_unit)
    np.testing.assert_allclose(ours["Mahalanobis++"], by_class, rtol=1e-3)
    np.testing.assert_allclose(ours["RMDS++"], by_class - overall, rtol=1e-3, atol=1e-3)
    largest = np.where(new > np.percentile(new, 65, axis=1, keepdims=True), new, 0)
    scaled = new * np.exp(new.sum(1) / largest.sum(1))[:, None]
    weight, bias = (values.detach().numpy() for values in model.head.parameters())
    np.testing.assert_allclose(ours["SCALE"], -logsumexp(scaled @ weight.T + bias, 1), rtol=1e-4)
    assert len(results.plot_roc("digits").lines) == 10
    assert results.plot_scores().get_legend()


def test_scale_equals_pytorch_oods_and_needs_a_dense_head(model, train, test):
    sets = (train[0][:200], train[1][:200]), test[0][:50], {"digits": demo.foreign_images(10)}
    names = ["SCALE", "pytorch-ood/SCALE", ("SCALE", {"percentile": 0.85})]
    results = ood_benchmark(model, *sets, detectors=names, resamples=0)
    pooled = torch.nn.Sequential(model.features, torch.nn.AdaptiveAvgPool2d(1))
    head = torch.nn.Sequential(torch.nn.Flatten(), model.head)
    for found, options in zip(results.scores.values(), [{}, {}, names[2][1]], strict=True):
        expected = detector.SCALE(pooled, head, **options)(sets[1])
        np.testing.assert_allclose(found.test, expected, rtol=1e-4)
    convolution = torch.nn.Conv2d(96, 10, 1)
    convolution.load_state_dict(
        {"weight": model.head.weight[..., None, None], "bias": model.head.bias}
    )
    headless = torch.nn.Sequential(model.features, convolution, pooled[1], head[0]).eval()
    with pytest.raises(pcx.PCXError, match="ends in one dense layer"):
        ood_benchmark(headless, *sets, detectors=["SCALE"])
    defaults = set(ood_benchmark(headless, *sets, resamples=0).table["detector"])
    assert "RMDS++" in defaults
    assert "SCALE" not in defaults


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
