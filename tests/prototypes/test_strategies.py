import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, make_blobs
from sklearn.metrics import adjusted_rand_score

import pcx


def groups(x):
    return pcx.ClassPrototypes().fit(x, np.zeros(len(x))).assignments_


@pytest.mark.parametrize("samples", [100, 2000])
@pytest.mark.parametrize(("features", "mean"), [(2, 0), (10, 0), (100, 3)])
def test_one_gaussian_gets_one_prototype(samples, features, mean):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(samples, features)) * rng.uniform(0.2, 2, features) + mean
    assert len(set(groups(x))) == 1


@pytest.mark.parametrize("sizes", [[80, 20], [30] * 4, [1900, 50, 50]])
def test_separate_groups_are_found_whatever_their_size(sizes):
    x, truth = make_blobs(sizes, 10, center_box=(10, 20), random_state=1)
    assert adjusted_rand_score(truth, groups(x)) == 1


def test_pooled_digits_are_found_nearly_as_well_as_with_their_number():
    (x, y), ours, told = load_digits(return_X_y=True), [], []
    for pool in ([3, 8], [4, 7, 9], [0, 2, 5, 6], [5, 6], [2, 3, 7]):
        inside = np.isin(y, pool)
        ours.append(adjusted_rand_score(y[inside], groups(x[inside])))
        k_means = KMeans(len(pool), n_init=5, random_state=0).fit(np.sqrt(x[inside]))
        told.append(adjusted_rand_score(y[inside], k_means.labels_))
    assert np.mean(ours) > 0.85 * np.mean(told)
