"""A user's own `Task`, `ConceptBasis` and `Score`, and several layers in one run."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from torch import nn

import pcx
from pcx import PCX, Directions, MismatchError, PCXError, Targets, demo
from pcx.evaluation import ood_benchmark
from pcx.model.extractor import Extractor


class Nearest:
    def __init__(self, k=1):
        self.k = k

    def fit(self, rows):
        self.index = NearestNeighbors(n_neighbors=self.k).fit(rows.activations)

    def score(self, rows):
        return self.index.kneighbors(rows.activations)[0][:, -1]


class Positive:
    """Every output above zero: a sample has any number of targets."""

    def targets(self, outputs, labels):
        sample, label = (outputs > 0).nonzero().T
        correct = None if labels is None else labels[sample, label] > 0
        return Targets(sample, label, outputs[sample, label], correct)


class Margin:
    def targets(self, outputs, labels):
        top = outputs.topk(2)
        return Targets(torch.arange(len(outputs)), top.indices[:, 0], -top.values.diff()[:, 0])


@pytest.fixture
def mlp():
    layers = nn.Linear(5, 12, False), nn.ReLU(), nn.Linear(12, 8, False), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(8, 3, False)).requires_grad_(False)


def shares(relevance):
    return nn.functional.normalize(relevance, p=1)


def test_a_users_score_is_calibrated_and_is_the_benchmarks(model, train, test, tmp_path):
    score, foreign = Nearest(), demo.foreign_images(100)
    run = PCX(model, n_prototypes=1, score=score).fit(train)
    assert not hasattr(score, "index")
    result = run.predict(test[0])
    assert 0.025 < result.is_outlier.mean() < 0.075
    features = [model.features(x).mean((2, 3)).detach() for x in (train[0], test[0])]
    expected = torch.cdist(features[1].double(), features[0].double()).min(1).values
    np.testing.assert_allclose(result.outlier_score, expected, atol=1e-3)
    assert run.explain(test[0][0]).p_value == result.p_value[0]

    scores = np.r_[result.outlier_score, run.predict(foreign).outlier_score]
    table = ood_benchmark(model, train, test, {"digits": foreign}, detectors=[score]).table
    auroc = 100 * roc_auc_score(np.arange(1100) >= 1000, scores)
    assert table["auroc"].iloc[0] == pytest.approx(auroc)

    run.save(path := tmp_path / "run.h5")
    again = PCX.load(path, model, score=Nearest()).predict(test[0])
    np.testing.assert_array_equal(again.p_value, result.p_value)
    assert len(PCX.load(path).sample_table()) == 1500
    for options, remedy in (({}, "score=..."), ({"score": Nearest(5)}, "same score")):
        with pytest.raises(MismatchError, match=remedy):
            PCX.load(path, model, **options).predict(test[0][:2])


@pytest.mark.parametrize("name", ["MSP", "PCX-GMM", ("KNN", {"k": 3})])
def test_named_scores_give_verdicts(name, model, train, test):
    run = PCX(model, n_prototypes=1, score=name).fit(train).calibrate(test[0][:500])
    assert 0.02 < run.predict(test[0][500:]).is_outlier.mean() < 0.09


@pytest.mark.parametrize("result", [lambda n: np.zeros((n, 2)), lambda n: np.full(n, np.nan)])
def test_a_score_that_breaks_the_contract_is_named(result, mlp):
    class Broken(Nearest):
        def score(self, rows):
            return result(len(rows))

    with pytest.raises(PCXError, match=r"Broken\.score"):
        PCX(mlp, score=Broken()).fit(torch.randn(50, 5))


def test_each_of_a_samples_targets_gets_its_own_row(mlp, tmp_path):
    x = torch.randn(400, 5)
    labels = (mlp(x) > 0).float()
    labels[:40] = 0
    run = PCX(mlp, "3", task=Positive(), n_prototypes=1).fit(x, labels)
    sample, label = (mlp(x) > 0).nonzero().T
    assert {0, 2} <= set(torch.bincount(sample, minlength=400).tolist())
    result = run.predict(x)
    np.testing.assert_array_equal([result.index, result.label], [sample, label])
    expected = shares(mlp[:4](x)[sample] * mlp[4].weight[label])
    np.testing.assert_allclose(result.relevance, expected, atol=1e-5)
    np.testing.assert_allclose(run.store_.vectors(), expected, atol=1e-5)
    assert run.summary().classes["used"].sum() == (sample >= 40).sum()
    assert len(run.sample_table()) == len(sample)
    assert run.report(tmp_path / "report.html").exists()
    run.save(path := tmp_path / "run.h5")
    loaded = PCX.load(path, mlp, (x, labels), task=Positive())
    np.testing.assert_array_equal(loaded.predict(x).p_value, result.p_value)
    assert len(loaded.update((x[:300], labels[:300])).store_) == (sample < 300).sum()
    with pytest.raises(MismatchError, match="task="):
        PCX.load(path, mlp)


def test_a_task_with_several_rows_resumes(mlp, tmp_path, monkeypatch):
    x, columns = torch.randn(600, 5), Extractor.columns

    def interrupted(self, batch, target):
        if batch.indices[0] > 300:
            raise KeyboardInterrupt
        return columns(self, batch, target)

    model = pcx.ConceptModel(mlp, task=Positive())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Extractor, "columns", interrupted)
        pcx.extract(model, x, path=tmp_path / "store.h5")
    resumed = pcx.extract(model, x, path=tmp_path / "store.h5")
    np.testing.assert_array_equal(resumed.vectors(), pcx.extract(model, x).vectors())
    assert pcx.extract(model, x, path=tmp_path / "store.h5").id == resumed.id


def test_vectors_and_heatmaps_explain_the_tasks_score(mlp):
    x = torch.randn(60, 5)
    run, margins = PCX(mlp, task=Margin()).fit(x), -mlp(x).topk(2).values.diff()[:, 0]
    np.testing.assert_allclose(run.store_.totals(), margins, atol=1e-5)
    assert run.heatmaps(x[0], [{}]).sum() == pytest.approx(margins[0].item(), abs=1e-5)


@pytest.mark.parametrize(
    ("score", "label", "problem"),
    [
        (lambda z: z.softmax(1)[:, 0], 0, "probabilities"),
        (lambda z: z[:, 0].detach(), 0, "detach"),
        (lambda z: (z - z.mean(0))[:, 0], 0, "depend on the batch"),
        (lambda z: z, 0, "one shape"),
        (lambda z: z[:, 0], 3, "class_names"),
    ],
)
def test_a_task_that_breaks_the_contract_is_named(score, label, problem, mlp):
    class Broken:
        def targets(self, outputs, labels):
            samples = torch.arange(len(outputs))
            return Targets(samples, torch.full_like(samples, label), score(outputs))

    with pytest.raises(PCXError, match=rf"Broken\.targets.*{problem}"):
        PCX(mlp, task=Broken()).fit(torch.randn(9, 5))


def test_directions_share_out_all_relevance(mlp, tmp_path):
    x, vectors = torch.randn(80, 5), torch.linalg.qr(torch.randn(8, 3))[0].T
    run = PCX(mlp, "2", basis=Directions(vectors)).fit(x)
    logits, labels = mlp(x).max(1)
    hidden = mlp[:3](x)
    signal = mlp[4].weight[labels] * (hidden > 0)
    parts = (hidden @ vectors.T) * (signal @ vectors.T)
    expected = torch.cat([parts, (logits - parts.sum(1))[:, None]], 1)
    np.testing.assert_allclose(run.transform(x), shares(expected), atol=1e-4)
    np.testing.assert_allclose(run.heatmaps(x[0], range(4)).sum(1), expected[0], atol=1e-4)
    run.save(tmp_path / "run.h5")
    PCX.load(tmp_path / "run.h5", mlp, basis=Directions(vectors)).explain(x[0])
    with pytest.raises(MismatchError, match="basis="):
        PCX.load(tmp_path / "run.h5", mlp, basis=Directions(-vectors))
    with pytest.raises(PCXError, match="12 channels"):
        PCX(mlp, "0", basis=Directions(vectors)).fit(x)


def test_an_autoencoder_is_a_basis(model, train):
    class Sparse(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.up, self.down = nn.Linear(channels, 20), nn.Linear(20, channels)

        def encode(self, activations):
            return self.up(activations).relu()

        def decode(self, codes):
            return self.down(codes)

    x = train[0][:100]
    channels = pcx.extract(model, x)
    run = PCX(model, basis=Sparse(channels.n_concepts()), n_prototypes=1).fit(x)
    assert run.store_.n_concepts() == 21
    np.testing.assert_allclose(run.store_.totals(), channels.totals(), atol=1e-3)
    assert run.explain(x[0]).plot().axes


def test_several_layers_form_one_vector(mlp, monkeypatch):
    x, batches, columns = torch.randn(80, 5), [], Extractor.columns
    monkeypatch.setattr(
        Extractor, "columns", lambda s, b, target: batches.append(b) or columns(s, b, target)
    )
    run = PCX(mlp, ["1", "3"]).fit(x)
    assert len(batches) == 1
    first = mlp[:2](x).requires_grad_()
    second = mlp[2:4](first)
    slopes = torch.autograd.grad(mlp[4](second).max(1).values.sum(), [first, second])
    expected = torch.cat([first * slopes[0], second * slopes[1]], 1).detach()
    np.testing.assert_allclose(run.transform(x), shares(expected), atol=1e-5)
    assert run.concepts.table().loc[14, ["layer", "channel"]].tolist() == ["3", 2]
    sums = run.heatmaps(x[0], [3, 14, [3, 14]]).sum(1)
    np.testing.assert_allclose(sums, [*expected[0, [3, 14]], expected[0, [3, 14]].sum()], atol=1e-5)
    alone = PCX(mlp, "3").fit(run.store_)
    np.testing.assert_allclose(alone.transform(x), shares(expected[:, 12:]), atol=1e-5)


def test_a_run_of_several_layers_is_drawn_and_updated(model, train, tmp_path):
    run = PCX(model, ["features.1", "features.2"], n_prototypes=1)
    run.fit(train[0][:200], train[1][:200]).update((train[0][:220], train[1][:220]))
    crops = run.concepts.crops([0, len(run.concepts) - 1], "activation", count=2)
    assert [len(pictures) for pictures in crops.values()] == [2, 2]
    assert len(run.store_) == 220 and run.explain(train[0][0]).plot().axes


def test_an_edited_task_is_not_taken_for_the_stored_one(mlp, tmp_path, monkeypatch):
    def without_margin(self, outputs, labels):
        score, label = outputs.max(1)
        return Targets(torch.arange(len(outputs)), label, score)

    x = torch.randn(60, 5)
    PCX(mlp, task=Margin(), store=tmp_path / "run.h5").fit(x).save(tmp_path / "run.h5")
    monkeypatch.setattr(Margin, "targets", without_margin)
    with pytest.raises(MismatchError, match="task"):
        PCX.load(tmp_path / "run.h5", mlp, task=Margin())
    with pytest.raises(MismatchError, match="task"):
        PCX(mlp, task=Margin(), store=tmp_path / "run.h5").fit(x)


def test_the_benchmark_never_drops_a_sample_that_has_no_target(mlp):
    x = torch.randn(200, 5)
    with pytest.raises(PCXError, match="exactly one target"):
        ood_benchmark(pcx.ConceptModel(mlp, task=Positive()), x, x, {"far": x + 3})
