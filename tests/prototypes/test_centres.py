"""The logits of centres pick the nearest one, with a confidence that can be believed."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score, pairwise_distances_argmin
from sklearn.preprocessing import normalize

from pcx.errors import DataError
from pcx.prototypes.centres import fit_centres


def blobs(sizes, spread=0.3, width=32, seed=0):
    random = np.random.default_rng(seed)
    labels = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    points = random.normal(size=(len(sizes), width))[labels]
    points += 1 + spread * random.normal(size=points.shape)
    return points * random.uniform(0.5, 5, (len(labels), 1)), labels


def logits(points, centres):
    return normalize(points) @ centres[0].T + centres[1]


def test_the_nearest_mean_of_a_class_wins():
    points, labels = blobs([40, 10, 1, 25], spread=2)
    centres = fit_centres(points, labels)
    means = [normalize(points)[labels == label].mean(0) for label in range(4)]
    new = np.random.default_rng(1).normal(size=(300, 32))
    found = logits(new, centres)
    np.testing.assert_array_equal(found.argmax(1), pairwise_distances_argmin(normalize(new), means))
    np.testing.assert_allclose(found.sum(1), 0, atol=1e-4)


def test_unlabelled_samples_and_empty_classes_change_nothing():
    points, labels = blobs([20, 20, 20])
    labels = np.array([0, -1, 3])[labels]
    weight, bias = fit_centres(points, labels, 5)
    alone = fit_centres(points[labels >= 0], labels[labels >= 0] // 3)
    np.testing.assert_allclose(weight[[0, 3]], alone[0])
    found = logits(np.vstack([points, weight, -weight]), (weight, bias))
    assert np.isfinite(found).all()
    assert (found[:, [1, 2, 4]].max(1) < found[:, [0, 3]].min(1)).all()


def test_confidence_is_calibrated_on_new_samples():
    wide = blobs([210] * 5, spread=5, width=300)  # where a class's own samples look too near
    for (points, labels), n in ((load_digits(return_X_y=True), 500), (wide, 100)):
        order = np.random.default_rng(0).permutation(len(labels))
        centres = fit_centres(points[order[:n]], labels[order[:n]])
        shares = softmax(logits(points[order[n:]], centres), 1)
        accuracy = np.mean(shares.argmax(1) == labels[order[n:]])
        assert shares.max(1).mean() == pytest.approx(accuracy, abs=0.07)


@pytest.mark.parametrize("spread", [0, 0.01])
@pytest.mark.parametrize("is_labelled", [True, False])
def test_separable_samples_give_bounded_logits(spread, is_labelled):
    points, labels = blobs([30, 30], spread)
    found = logits(points, fit_centres(points, labels if is_labelled else None))
    assert 1 < found.max() < 10


@pytest.mark.parametrize("count", ["auto", 4])
@pytest.mark.parametrize("width", [32, 400])
def test_clusters_are_found_with_the_largest_first(count, width):
    points, labels = blobs([90, 60, 40, 25], width=width)
    found = logits(points, fit_centres(points, count=count))
    np.testing.assert_array_equal(found.argmax(1), labels)


def test_a_few_strays_get_no_centre():
    points, _ = blobs([60, 60, 3])
    assert len(fit_centres(points)[1]) == 2


def test_rounding_does_not_change_the_clusters():
    points, labels = (values[:600] for values in load_digits(return_X_y=True))
    centres = fit_centres(points)
    assert adjusted_rand_score(labels, logits(points, centres).argmax(1)) > 0.6
    rounded = points * (1 + 1e-6 * np.random.default_rng(0).normal(size=points.shape))
    np.testing.assert_allclose(fit_centres(rounded)[0], centres[0], atol=1e-3)


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        (np.eye(39), {}, "at least 40 samples"),
        (np.eye(5), {"count": 3}, "at least 6 samples"),
        (np.eye(50), {"count": 1}, "at least 2"),
        (np.ones((50, 4)), {}, "same embedding"),
        (np.eye(2).repeat(9, 0), {"count": 3}, "too alike"),
        (np.full((50, 4), np.nan), {}, "not finite"),
        (np.eye(4), {"labels": [1, 1, -1, 1]}, "two classes"),
        (np.eye(4), {"labels": [-1] * 4}, "two classes"),
        (np.eye(4), {"labels": [0, 1, 2, 3]}, "two samples"),
        (np.eye(4), {"labels": [0, 0, 2, 2], "n_classes": 2}, "only 2 classes"),
        (np.ones((4, 4)), {"labels": [0, 0, 1, 1]}, "coincide"),
    ],
)
def test_what_has_no_centres_is_refused(points, options, message):
    with pytest.raises(DataError, match=message):
        fit_centres(points, **options)
