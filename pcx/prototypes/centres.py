"""Centres of embeddings, as the weights of a classifier that picks the nearest one."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.linalg import eigh
from scipy.optimize import minimize_scalar
from scipy.sparse import csr_array
from scipy.spatial.distance import squareform
from scipy.special import log_softmax

from pcx.errors import DataError

_SAMPLES_PER_CENTRE = 20  # on average, for "auto"
_SMALLEST_CLUSTER = 15
_MOST_COMPARED = 2000  # samples, where the cost grows with their square or with the classes
_MOST_STEPS = 50
_SEARCH_WIDTH = 64  # principal components in which counts are compared
_SAME = 1e-10  # a squared distance that only rounding explains
# Limits of the mean lead of the best logit over the second. The softmax is then neither flat nor,
# in single precision, always 1.
_LEADS = (0.01, 15.0)


def fit_centres(
    embeddings: np.ndarray,
    labels: np.ndarray | None = None,
    n_classes: int | None = None,
    count: int | str = "auto",
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Find `weight` and `bias` of the logits `unit(embedding) @ weight.T + bias`.

    The largest logit is that of the nearest centre, and the logits of a sample sum to zero over
    the centres. With `labels` (class numbers, or -1 for none) the centres are the classes' means.
    Without, they are those of `count` clusters by k-means, the largest first.
    """
    points = _unit(embeddings)
    random = np.random.default_rng(seed)
    if labels is None:
        return _of_clusters(points, count, random)
    labels = _checked_labels(labels, len(points), n_classes)
    n_classes = n_classes or int(labels.max()) + 1
    return _of_classes(points[labels >= 0], labels[labels >= 0], n_classes, random)


def _unit(embeddings: np.ndarray) -> np.ndarray:
    points = np.asarray(embeddings, np.float64)
    if points.ndim != 2 or not points.size:
        raise DataError(f"Centres need embeddings of shape (samples, width), not {points.shape}.")
    if not np.isfinite(points).all():
        raise DataError("Some embeddings are not finite. Check the inputs and the model.")
    return points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-12)


def _checked_labels(labels: np.ndarray, n_samples: int, n_classes: int | None) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.shape != (n_samples,) or labels.dtype.kind not in "iu":
        raise DataError(f"Centres need one class number for each of the {n_samples} samples.")
    if n_classes is not None and labels.max() >= n_classes:
        raise DataError(f"There is a label {labels.max()}, but only {n_classes} classes.")
    return labels.astype(np.int64)


def _of_classes(
    points: np.ndarray, labels: np.ndarray, n_classes: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    present, groups, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(present) < 2 or sizes.max() < 2:
        raise DataError(
            "Centres of classes need samples of at least two classes, and two samples of one. "
            f"There are {len(points)} labelled sample(s) of {len(present)} class(es)."
        )
    centres = _means(points, groups)
    rows = _some_of(np.flatnonzero(sizes[groups] > 1), random)
    own, distances = groups[rows], _squared_distances(points[rows], centres)
    limits = _scale_limits(distances)
    # Without the sample itself, its class's mean lies this much further away.
    distances[np.arange(len(rows)), own] *= (sizes[own] / (sizes[own] - 1)) ** 2
    found_weight, found_bias = _linear(centres, _likeliest_scale(distances, own, limits))

    lowest = np.min(found_bias - np.linalg.norm(found_weight, axis=1))
    weight = np.zeros((n_classes, points.shape[1]), np.float32)
    bias = np.full(n_classes, lowest - _LEADS[1], np.float32)  # a class without samples is last
    weight[present], bias[present] = found_weight, found_bias
    return weight, bias


def _likeliest_scale(distances: np.ndarray, own: np.ndarray, limits: tuple[float, float]) -> float:
    """Allow for one error that was not seen, or separable classes would give certainty."""
    rows, rival, doubt = np.arange(len(own)), _rivals(distances, own), 1 / (len(own) + 2)

    def loss(log_scale: float) -> float:
        logs = log_softmax(-np.exp(log_scale) * distances, axis=1)
        return -float(np.mean((1 - doubt) * logs[rows, own] + doubt * logs[rows, rival]))

    return float(np.exp(minimize_scalar(loss, bounds=np.log(limits), method="bounded").x))


def _of_clusters(
    points: np.ndarray, count: int | str, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    _check_count(count, len(points))
    some = points[_some_of(np.arange(len(points)), random)]
    start = _means(some, _first_groups(some, count))
    groups = _k_means(points, start, _SMALLEST_CLUSTER if count == "auto" else 1)
    if count != "auto" and groups.max() + 1 != count:
        raise DataError(f"The embeddings are too alike for {count} centres. Ask for fewer.")
    centres = _means(points, groups)
    distances = _squared_distances(points, centres)
    limits = _scale_limits(distances)
    variance = _variance_towards_rivals(points, groups, centres, distances)
    scale = float(np.clip(0.5 / max(variance, _SAME), *limits))
    return _linear(centres[np.argsort(-np.bincount(groups), kind="stable")], scale)


def _variance_towards_rivals(
    points: np.ndarray, groups: np.ndarray, centres: np.ndarray, distances: np.ndarray
) -> float:
    """Measure the spread along the line from each point's centre to its next nearest.

    No other direction decides between the two. The mean variance of all directions is far
    smaller, and would make every sample certain.
    """
    rivals = centres[_rivals(distances, groups)]
    sizes = np.bincount(groups)[groups, None]
    own = centres[groups] + (centres[groups] - points) / (sizes - 1).clip(1)  # without the point
    return float(np.mean(np.sum((points - own) * _unit(rivals - own), axis=1) ** 2))


def _rivals(distances: np.ndarray, own: np.ndarray) -> np.ndarray:
    return np.where(np.arange(distances.shape[1]) == own[:, None], np.inf, distances).argmin(1)


def _check_count(count: int | str, n_samples: int) -> None:
    if count != "auto" and not (isinstance(count, int | np.integer) and count >= 2):
        raise DataError(f'The number of centres must be "auto" or at least 2, not {count!r}.')
    needed = 2 * (_SAMPLES_PER_CENTRE if count == "auto" else int(count))
    if n_samples < needed:
        raise DataError(
            f"Finding {'the' if count == 'auto' else count} centres without labels needs at least "
            f"{needed} samples, not {n_samples}. Give more samples, or labels."
        )


def _first_groups(points: np.ndarray, count: int | str) -> np.ndarray:
    """Cut Ward's tree, which has no random start, where the silhouette is best after k-means."""
    points = _principal_components(points)
    distances = _squared_distances(points, points)
    np.fill_diagonal(distances, 0)
    tree = linkage(np.sqrt(squareform(distances, checks=False)), "ward")

    def cut(n_groups: int) -> np.ndarray:
        return fcluster(tree, n_groups, "maxclust") - 1

    if count != "auto":
        return cut(int(count))
    most = len(points) // _SAMPLES_PER_CENTRE
    counts = {*range(2, min(most, 16) + 1), *np.geomspace(2, most, 24).round().astype(int)}
    options = [_k_means(points, _means(points, cut(n)), _SMALLEST_CLUSTER) for n in sorted(counts)]
    # Rounded, so that the last digits do not choose between equals.
    return max(options, key=lambda groups: round(_silhouette(distances, groups), 4))


def _principal_components(points: np.ndarray) -> np.ndarray:
    centred = points - points.mean(0)
    if np.sum(centred**2, axis=1).max() < _SAME:
        raise DataError("All samples have the same embedding, so there are no centres to find.")
    is_tall = centred.shape[1] <= len(centred)
    products = centred.T @ centred if is_tall else centred @ centred.T
    largest = max(len(products) - _SEARCH_WIDTH, 0), len(products) - 1
    values, vectors = eigh(products, subset_by_index=largest)
    return centred @ vectors if is_tall else vectors * np.sqrt(values.clip(0))


def _k_means(points: np.ndarray, centres: np.ndarray, smallest: int) -> np.ndarray:
    """Give each point's cluster. Those below the size `smallest` are dissolved, down to two."""
    groups = np.full(len(points), -1)
    for _ in range(_MOST_STEPS):
        distances = _squared_distances(points, centres)
        while True:
            sizes = np.bincount(nearest := distances.argmin(1), minlength=distances.shape[1])
            if sizes.min() >= (smallest if len(sizes) > 2 else 1):
                break
            distances = np.delete(distances, sizes.argmin(), axis=1)
        if np.array_equal(nearest, groups):
            break
        groups, centres = nearest, _means(points, nearest)
    return groups


def _silhouette(distances: np.ndarray, groups: np.ndarray) -> float:
    """On unit vectors, squared distances give the silhouette of the cosine distance."""
    rows, sizes = np.arange(len(groups)), np.bincount(groups)
    if sizes.min() < _SMALLEST_CLUSTER or len(sizes) < 2:
        return -1.0
    to_groups = _means(distances, groups).T
    own = to_groups[rows, groups] * sizes[groups] / (sizes[groups] - 1)
    to_groups[rows, groups] = np.inf
    other = to_groups.min(1)
    return float(np.mean((other - own) / np.maximum(own, other).clip(_SAME)))


def _some_of(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return np.sort(random.permutation(rows)[:_MOST_COMPARED])


def _means(points: np.ndarray, groups: np.ndarray) -> np.ndarray:
    members = csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
    return members @ points / np.bincount(groups)[:, None]


def _squared_distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    lengths = np.einsum("ij,ij->i", points, points)[:, None] + np.sum(centres**2, axis=1)
    return (lengths - 2 * points @ centres.T).clip(0)


def _scale_limits(distances: np.ndarray) -> tuple[float, float]:
    nearest, second = np.partition(distances, 1, axis=1)[:, :2].T
    lead = float(np.mean(second - nearest))
    if lead < _SAME:
        raise DataError("The centres coincide: the model embeds their samples alike.")
    return _LEADS[0] / lead, _LEADS[1] / lead


def _linear(centres: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Expand `-scale * |x - centre|^2`, and drop what all centres share."""
    weight, bias = 2 * scale * centres, -scale * np.sum(centres**2, axis=1)
    return (weight - weight.mean(0)).astype(np.float32), (bias - bias.mean()).astype(np.float32)
