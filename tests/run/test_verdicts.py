"""The default score against a naive formula, and its false alarms on small, hard cases."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import expit
from sklearn.datasets import make_classification
from torch import nn

from pcx import PCX, DataError, demo
from pcx.data.rows import INPUT_DEPTH
from pcx.prototypes import duplicates
from pcx.prototypes.crossfit import folds_of


def trained(model, x, y, epochs):
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimiser.step()
    return model.eval()


def mlp(inputs, classes):
    layers = nn.Linear(inputs, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, classes)
    return nn.Sequential(*layers)


@pytest.fixture(scope="module")
def memorised():
    """An MLP that is perfect on its 400 rows, and wrong on a quarter of the 1,600 others."""
    torch.manual_seed(0)
    x, y = make_classification(2000, 80, n_informative=12, n_classes=3, random_state=3)
    x, y = torch.tensor(x / x.std(0)).float(), torch.tensor(y)
    return trained(mlp(80, 3), x[:400], y[:400], 60), (x[:400], y[:400]), (x[400:], y[400:])


def naive_distances(references, points):
    covariance = np.cov(references.T, bias=True)
    ridge = 2 * covariance.trace() / np.count_nonzero(covariance.diagonal())
    inverse = np.linalg.inv(covariance + ridge * np.eye(len(covariance)))
    squares = cdist(points @ np.linalg.cholesky(inverse), references @ np.linalg.cholesky(inverse))
    return np.log(np.sort(squares**2)[:, :5].mean(1)), squares.argmin(1)


def test_the_default_score_equals_a_naive_formula(memorised):
    model, (x, y), (new, _) = memorised
    run, new = PCX(model, n_prototypes=1).fit(x, y), new[:50]
    signs = 2.0 * np.random.RandomState(0).randint(2, size=(4096, 512), dtype=np.int8) - 1

    def depths(x):
        roots = [model[:end](x).detach().sqrt().double() for end in (2, 4)]
        return [x.numpy() @ signs[:80, :60], *(nn.functional.normalize(r).numpy() for r in roots)]

    def statistics(x):
        spread = x.std(1, correction=0)
        return np.column_stack([x.mean(1), spread.log(), (x.diff().abs().mean(1) / spread).log()])

    fold, prototypes = folds_of(np.arange(400), 10, 0), run.score_.prototypes
    result = run.predict(new)
    evidence = model(new).max(1).values.detach() - model[4].bias.detach()[result.label]
    old = [prototypes.held_out_scores_]
    now = [-prototypes.score_samples(result.relevance, result.label, evidence)]
    for training, points in zip(depths(x), depths(new), strict=True):
        held_out, neighbours = np.empty(400), np.empty(400, int)
        for number in range(10):
            rest = np.flatnonzero(fold != number)
            held_out[fold == number], found = naive_distances(
                training[rest], training[fold == number]
            )
            neighbours[fold == number] = rest[found]
        old.append(held_out), now.append(naive_distances(training, points)[0])
    old, now = np.column_stack([*old, statistics(x)]), np.column_stack([*now, statistics(new)])
    old, now = ((values - old.mean(0)) / old.std(0) for values in (old, now))
    for z in (old, now):
        z[:, 0] = np.minimum(z[:, 0], 3) + np.log1p((z[:, 0] - 3).clip(0))
    np.testing.assert_allclose(result.tests, now, atol=5e-3)

    leads = -model(x).topk(2).values.diff()[:, 0].detach().double().numpy()
    losses = expit(-leads.clip(np.quantile(leads, 0.03)))
    support = losses.sum() ** 2 / (losses**2).sum() / 400 - 6 * np.mean(
        leads < np.median(leads) / 10
    )
    trust, mixed = (
        1 / (1 + (max(support, 0) / 0.08) ** 2),
        (y[neighbours] != y).double().mean().item(),
    )
    trusts = np.array([trust, 1, 1, max(trust, mixed**2 / (mixed**2 + 0.02**2))])
    trusts = (trusts - 0.1).clip(0) / 0.9
    weights = trusts * [2.5 / (1 - 0.8 * trust**2), 0.5, 0.5, 1.5]
    average = now[:, :4] @ weights / np.sqrt(np.mean((old[:, :4] @ weights) ** 2))
    alone = np.column_stack([trusts * now[:, :4] - 0.5 - trusts[0], np.abs(now[:, 4:]) - 3])
    terms = np.column_stack([average, alone - trust**4])
    np.testing.assert_allclose(
        result.outlier_score, np.log(np.exp(2 * terms).sum(1)) / 2, atol=5e-3
    )


def test_a_memorising_network_keeps_its_false_alarm_rate(memorised):
    model, train, (x, _) = memorised
    run = PCX(model).fit(train)
    assert 0.02 <= run.predict(x).is_outlier.mean() <= 0.09
    assert "memorised" in repr(run)
    assert 0.02 <= PCX(model, unlabelled=True).fit(train).predict(x).is_outlier.mean() <= 0.09
    assert 0.03 <= run.calibrate(x[:800]).predict(x[800:]).is_outlier.mean() <= 0.07
    with pytest.warns(UserWarning, match="MSP may flag too many"):
        PCX(model, score="MSP").fit(train)


def test_absurd_inputs_are_flagged_with_a_reason(run, test):
    x = test[0][:20]
    for absurd, reason in ((x * 0, "less varied"), (x / 255, "less varied"), (x * 255, "higher")):
        result = run.predict(absurd)
        assert result.is_outlier.all() and all(reason in text for text in result.reason)
        assert result.p_error.min() > 0.5
    assert run.predict(torch.rand_like(x)).is_outlier.all()


def test_frames_and_named_groups_share_a_fold(memorised):
    model, _, (x, _) = memorised
    new, patient = x[300:], np.arange(1500) // 5
    frames = x[:300].repeat_interleave(5, 0) + 0.05 * torch.randn(1500, 80)
    assert PCX(model, n_prototypes=1).fit(frames).predict(new).is_outlier.mean() < 0.09

    def visits(patients):  # too unlike one another to be found as duplicates
        return 0.7 * patients + 0.7 * torch.randn_like(patients)

    known, others = visits(x[:300].repeat_interleave(5, 0)), visits(new)
    run = PCX(model, n_prototypes=1)
    ungrouped = run.fit(known).predict(others)
    grouped = run.fit(known, groups=patient.astype(str)).predict(others)
    assert 0.02 < grouped.is_outlier.mean() < min(0.07, ungrouped.is_outlier.mean())
    at_input = grouped.test_names.index(INPUT_DEPTH)
    assert abs(grouped.tests[:, at_input].mean()) < 0.2 < 0.4 < ungrouped.tests[:, at_input].mean()
    with pytest.raises(DataError, match="groups="):
        run.update(known)
    for wrong, problem in ((patient[1:], "1500 samples"), (patient * 0, "one group")):
        with pytest.raises(DataError, match=problem):
            run.fit(known, groups=wrong)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 6), st.sampled_from([1e-3, 1.0, 1e4]))
def test_near_duplicates_are_the_planted_ones_at_any_scale(seed, copies, scale):
    rng = np.random.default_rng(seed)
    scene = rng.permutation(np.arange(40 * copies) // copies)
    points = scale * (rng.normal(size=(40, 30))[scene] + 0.1 * rng.normal(size=(len(scene), 30)))
    groups = duplicates.near_duplicates(points, 12)
    np.testing.assert_array_equal(groups[:, None] == groups, scene[:, None] == scene)


def test_a_large_class_is_searched_for_duplicates_in_blocks(monkeypatch):
    monkeypatch.setattr(duplicates, "_BLOCK", 100)
    rng = np.random.default_rng(0)
    points = rng.normal(size=(300, 20)).repeat(2, 0) + 0.01 * rng.normal(size=(600, 20))
    groups = duplicates.near_duplicates(points, 12)
    assert (groups[::2] == groups[1::2]).mean() > 0.95 and len(set(groups)) >= 295


def test_padding_does_not_change_a_verdict():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.words = nn.Embedding(50, 8), nn.Sequential(nn.Linear(8, 8), nn.ReLU())
            self.head = nn.Linear(8, 2)

        def forward(self, input_ids, attention_mask):
            words = self.words(self.embed(input_ids)) * attention_mask[..., None]
            return self.head(words.sum(1) / attention_mask.sum(1, keepdim=True))

    def padded(length):
        mask = nn.functional.pad(torch.ones_like(tokens), (0, length - 12))
        ids = nn.functional.pad(tokens, (0, length - 12), value=1)
        return {"input_ids": ids, "attention_mask": mask}

    tokens = torch.randint(2, 50, (100, 12))
    run = PCX(Text(), n_prototypes=1).fit(padded(14))
    short, long = run.predict(padded(12)), run.predict(padded(40))
    np.testing.assert_allclose(short.outlier_score, long.outlier_score, atol=1e-3)


def test_repeated_values_are_no_reason_to_refuse_a_calibration():
    model, x = mlp(9, 2), torch.randint(2, (700, 9)).float()
    assert PCX(model, n_prototypes=1).fit(x[:500]).calibrate(x[500:]).calibration_ == "held-out"


def test_the_best_output_outside_the_classes_is_reported(model, train, test):
    kept = train[1] < 3
    result = PCX(model, classes=[0, 1, 2]).fit(train[0][kept], train[1][kept]).predict(test[0])
    logits = model(test[0]).detach()
    best = logits.argmax(1)
    np.testing.assert_array_equal(result.outside_output, torch.where(best < 3, -1, best))
    np.testing.assert_allclose(result.confidence, logits[:, :3].softmax(1).amax(1), atol=1e-4)
    assert "none of the classes" in result.headline()
    assert result.p_error[test[1] >= 3].mean() > 2 * result.p_error[test[1] < 3].mean()


def test_foreign_images_are_caught_without_held_out_data(run, model, test):
    foreign = demo.foreign_images(200)
    calibrated = PCX(model, n_prototypes=2).fit(run.store_).calibrate(test[0])
    caught = [each.predict(foreign).is_outlier.mean() for each in (run, calibrated)]
    assert caught[0] > 0.8 * caught[1] > 0.6


def test_saturated_units_do_not_make_new_samples_look_like_training_samples():
    torch.manual_seed(0)
    x = torch.randn(600, 5)
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2)).eval()
    model[0].weight.data *= 5
    run = PCX(model, unlabelled=True).fit(x[:300]).calibrate(x[300:] * 3)
    assert run.predict(x).calibration == "held-out"
    with pytest.raises(DataError, match="training samples"):
        run.calibrate(x[:300].flip(0))


def test_embeddings_that_memorise_keep_the_false_alarm_rate():
    torch.manual_seed(0)
    y = torch.arange(2400) % 2
    tokens = 1 + (torch.rand(2400, 12) ** 3 * 1500).long() + 2 * y[:, None]

    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(1600, 16), mlp(16, 2)
            self.embed.weight.data *= 0.01

        def forward(self, tokens):
            return self.head(self.embed(tokens).mean(1))

    run = PCX(trained(Text(), tokens[:600], y[:600], 25)).fit(tokens[:600], y[:600])
    assert 0.02 <= run.predict(tokens[600:]).is_outlier.mean() <= 0.09
    assert run.predict(torch.randint(1, 1600, (100, 12))).is_outlier.mean() > 0.3


def test_a_sample_without_a_group_is_refused(model, train):
    with pytest.raises(DataError, match="have no group"):
        PCX(model).fit(train[0][:30], train[1][:30], groups=[None, *"ab" * 14, "c"])
