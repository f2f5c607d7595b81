import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_normal
from sklearn.datasets import make_blobs
from sklearn.mixture import GaussianMixture
from sklearn.utils.estimator_checks import parametrize_with_checks

from pcx import PrototypeMixture
from pcx.errors import PCXError
from pcx.prototypes.calibration import Calibration
from pcx.prototypes.strategies import choose_groups

TYPES = ["full", "tied", "diag", "spherical"]


@parametrize_with_checks([PrototypeMixture(), PrototypeMixture(2, "tied", 1e-6)])
def test_is_a_scikit_learn_estimator(estimator, check):
    check(estimator)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(TYPES),
    st.sampled_from([(30, 100), (200, 3), (120, 50), (150, 70)]),
    st.integers(1, 4),
    st.sampled_from([1e-6, 1e-2]),
    st.integers(0, 100),
)
def test_likelihoods_equal_scikit_learns(kind, shape, count, ridge, seed):
    x = make_blobs(shape[0] + 20, shape[1], cluster_std=4, random_state=seed)[0] / 20
    ours = PrototypeMixture(count, kind, ridge, seed).fit(x[20:])
    theirs = GaussianMixture(count, covariance_type=kind, reg_covar=ridge, random_state=seed)
    np.testing.assert_allclose(
        ours.score_samples(x), theirs.fit(x[20:]).score_samples(x), rtol=1e-6, atol=1e-6
    )
    np.testing.assert_allclose(ours.weights_, theirs.weights_, atol=1e-8)
    np.testing.assert_array_equal(ours.predict(x), theirs.predict(x))


def test_a_given_start_means_the_same():
    x = make_blobs(100, 3, cluster_std=4, random_state=0)[0]
    start = {"weights_init": [0.3, 0.7], "means_init": x[:2], "precisions_init": [np.eye(3)] * 2}
    ours, theirs = PrototypeMixture(2, reg_covar=1e-6, **start), GaussianMixture(2, **start)
    np.testing.assert_allclose(ours.fit(x).score_samples(x), theirs.fit(x).score_samples(x))


@pytest.mark.parametrize("shape", [(30, 60), (200, 20)])
def test_a_bounded_rank_is_still_a_density_with_the_same_total_variance(shape):
    x = np.random.default_rng(0).normal(size=shape) * np.linspace(0.2, 3, shape[1])
    mixture = PrototypeMixture(reg_covar=0.1, max_rank=5).fit(x)
    covariance = np.linalg.inv(mixture.precision_of(0).matrix())
    expected = multivariate_normal(x.mean(0), covariance).logpdf(x)
    np.testing.assert_allclose(mixture.score_samples(x), expected)
    assert np.trace(covariance) == pytest.approx(x.var(0).sum() + 0.1 * shape[1])


@pytest.mark.parametrize("kind", ["full", "tied"])
def test_defaults_are_small_and_follow_the_scale(kind):
    x = np.random.default_rng(0).normal(size=(500, 2048))
    plain, scaled = (PrototypeMixture(8, kind, random_state=0).fit(x * s) for s in (1, 2**-10))
    assert len(pickle.dumps(plain)) < 3.2e6
    shift = scaled.score_samples(x[:5] / 2**10) - plain.score_samples(x[:5])
    np.testing.assert_allclose(shift, 2048 * np.log(2**10), rtol=1e-5)


def test_no_concepts_by_concepts_matrix():
    x = np.random.default_rng(0).normal(size=(20, 20_000))
    tracemalloc.start()
    PrototypeMixture(2, reg_covar=1e-6).fit(x).score_samples(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15 * x.nbytes


@pytest.mark.parametrize("x", [np.ones((1, 9)), np.ones((6, 9)), np.zeros((3, 9)), np.eye(9)[:2]])
def test_degenerate_samples(x):
    scores = PrototypeMixture().fit(x).score_samples(np.vstack([x[0], x[0] + 1]))
    assert np.inf > scores[0] > scores[1] > -np.inf


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_the_number_of_groups_is_found(count):
    rng = np.random.default_rng(count)
    truth = np.arange(200) % count
    x = rng.normal(size=(count, 300))[truth] + rng.normal(size=(200, 300)) * np.linspace(
        0.1, 2, 300
    )
    assert (
        len(set(zip(choose_groups(x, 1, 0), truth, strict=True)))
        == len(set(choose_groups(x, 1, 0)))
        == count
    )


def test_p_values_are_conformal():
    calibration = Calibration("held-out", np.array([3.0, 1.0, 2.0, 2.0]))
    np.testing.assert_allclose(calibration.p_values(np.array([0, 2, 2.5, 9])), [1, 0.8, 0.4, 0.2])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_components", 0),
        ("n_components", 1.5),
        ("covariance_type", "round"),
        ("reg_covar", -1.0),
        ("reg_covar", np.nan),
        ("max_rank", "all"),
        ("tol", np.inf),
        ("max_iter", -1),
        ("n_init", None),
        ("random_state", 2**32),
        ("weights_init", 1.0),
        ("means_init", "k-means"),
    ],
)
def test_a_bad_parameter_is_named(name, value):
    with pytest.raises(PCXError, match=f"^{name} must be"):
        PrototypeMixture(**{name: value}).fit(np.eye(3))
