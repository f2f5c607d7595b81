"""The distinct ways in which a class is recognised, for `n_prototypes="auto"`.

Held-out likelihood would find more components the more samples there are. Here a class is cut
where there is an empty margin. Otherwise it is split only if it clusters more tightly than one
Gaussian would, and then into the groups with the best silhouette.
"""

import numpy as np
from sklearn import config_context
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances, silhouette_score
from sklearn.preprocessing import normalize

from pcx.prototypes.matching import compress
from pcx.prototypes.selection import count_distinct, principal_scores

MAX_PROTOTYPES = 8
_SAMPLES_EACH, _SMALLEST = 8, 4  # the fewest samples of a group: on average, and at all
_MOST_SAMPLES, _DIRECTIONS = 800, 16  # on which the groups are found
_PROBING_GROUPS, _GAUSSIANS = 5, 6
_SHARPENING_STEPS = 8
_STRAYS = 0.05  # of the smaller side, which may lie across a margin
_LOOKED_AT_AGAIN = 60  # samples: in fewer, a second look finds groups by chance
_CHANCE_MARGIN = 12  # times directions over samples: so much more must a small class show
_GAP, _GAP_AFTER_A_CUT = 0.01, 0.2  # in the logarithm of the variance that is left within groups


@config_context(assume_finite=True, skip_parameter_validation=True)  # it makes many tiny fits
def choose_groups(vectors: np.ndarray, power: float, seed: int) -> np.ndarray:
    """Give each sample's group. `vectors` have been compressed with `power`."""
    groups = np.zeros(len(vectors), int)
    waiting = [np.random.default_rng(seed).permutation(len(vectors))]
    while waiting:
        rows, count = waiting.pop(0), groups.max() + 1
        most = min(MAX_PROTOTYPES - count + 1, count_distinct(vectors[rows]) // _SAMPLES_EACH)
        if most < 2:
            continue
        points = _main_directions(vectors[rows], seed)
        side = _side_of_a_margin(points, seed)
        least_gap = _GAP if count == 1 else _GAP_AFTER_A_CUT
        if side is None and not _is_clustered(points, least_gap, seed):
            continue
        # The compression alone bends a Gaussian, and opens a margin at zero.
        if count == 1 and power != 1 and not _is_clustered_as_given(vectors[rows], power, seed):
            continue
        found = _by_silhouette(points, most, seed)
        if side is not None:
            found = _along_the_margin(found, side, vectors[rows], seed)
            parts = (rows[found == group] for group in np.unique(found))
            waiting += [part for part in parts if len(part) >= _LOOKED_AT_AGAIN]
        groups[rows[found > 0]] = count - 1 + found[found > 0]
    return groups


def _along_the_margin(
    groups: np.ndarray, side: np.ndarray, vectors: np.ndarray, seed: int
) -> np.ndarray:
    """Keep the silhouette's groups only if they respect the margin, and only on clustered sides."""
    is_inside = np.bincount(groups, side) > np.bincount(groups) / 2
    if (is_inside[groups] != side).sum() > _STRAYS * min(side.sum(), (~side).sum()):
        return side.astype(int)
    groups = groups.copy()
    for rows in (is_inside[groups], ~is_inside[groups]):
        is_split = np.ptp(groups[rows]) > 0
        if is_split and not _is_clustered(_main_directions(vectors[rows], seed), _GAP, seed):
            groups[rows] = groups[rows].min()
    return np.unique(groups, return_inverse=True)[1]


def _main_directions(vectors: np.ndarray, seed: int) -> np.ndarray:
    count = min(max(2, len(vectors) // 5), _DIRECTIONS, vectors.shape[1])
    points = principal_scores(vectors, count, seed)
    return points[:, points.std(0) > 1e-6 * points[:, 0].std()]


def _k_means(points: np.ndarray, count: int, seed: int) -> KMeans:
    return KMeans(count, n_init=2, random_state=seed).fit(points[:_MOST_SAMPLES])


def _probing_groups(points: np.ndarray) -> int:
    return int(np.clip(len(points) // _SAMPLES_EACH, 2, _PROBING_GROUPS))


def _side_of_a_margin(points: np.ndarray, seed: int) -> np.ndarray | None:
    """Find a group that a margin of one standard deviation or more parts from all other samples."""
    whitened = points / points.std(0)
    widest = 1 + _CHANCE_MARGIN * points.shape[1] / len(points)
    best = None
    for space, count in ((points, 2), (points, _probing_groups(points)), (whitened, 2)):
        labels = _k_means(space, count, seed).predict(space)
        for group in np.unique(labels):
            side, along = _sharpened(whitened, labels == group)
            if min(side.sum(), (~side).sum()) < _SMALLEST:
                continue
            margin = np.quantile(along[side], 0.02) - np.quantile(along[~side], 0.98)
            spread = max(along[side].std(), along[~side].std(), 1e-9)
            if margin > widest * spread:
                widest, best = margin / spread, side
    return best


def _sharpened(whitened: np.ndarray, side: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Follow Fisher's discriminant to a stable group, since k-means misses weak directions."""
    along = whitened[:, 0]
    for _ in range(_SHARPENING_STEPS):
        if side.all() or not side.any():
            break
        along = whitened @ (whitened[side].mean(0) - whitened[~side].mean(0))
        side = along > (along[side].mean() + along[~side].mean()) / 2
    return side, along


def _is_clustered(points: np.ndarray, least_gap: float, seed: int) -> bool:
    """The gap statistic of Tibshirani et al., against Gaussians with the same covariance."""
    points, rng = points[:_MOST_SAMPLES], np.random.default_rng(seed)
    count = _probing_groups(points)
    scales = np.linalg.svd(points - points.mean(0), compute_uv=False)
    noise = rng.normal(size=(_GAUSSIANS, *points.shape))
    gaussians = np.linalg.qr(noise - noise.mean(1, keepdims=True))[0] * scales
    ours, *theirs = np.log(
        [_k_means(x, count, seed).inertia_ + 1e-300 for x in (points, *gaussians)]
    )
    return bool(np.mean(theirs) - ours > least_gap + 2 * np.std(theirs, ddof=1))


def _is_clustered_as_given(vectors: np.ndarray, power: float, seed: int) -> bool:
    points = _main_directions(compress(vectors[:_MOST_SAMPLES], 1 / power), seed)
    return _side_of_a_margin(points, seed) is not None or _is_clustered(points, _GAP, seed)


def _by_silhouette(points: np.ndarray, most: int, seed: int) -> np.ndarray:
    """Group the directions from the class's centre. Their lengths only say how typical each is."""
    directions = points / points.std(0) ** 0.25  # the first direction should not decide alone
    directions = normalize(directions) if points.shape[1] > 2 else points
    distances = pairwise_distances(directions[:_MOST_SAMPLES])
    most = min(most, count_distinct(directions[:_MOST_SAMPLES]))
    fits = [_k_means(directions, count, seed) for count in range(2, most + 1)]
    fits = [x for x in fits if np.bincount(x.labels_, minlength=x.n_clusters).min() >= _SMALLEST]
    if not fits:
        return np.zeros(len(points), int)
    best = max(fits, key=lambda fit: silhouette_score(distances, fit.labels_, metric="precomputed"))
    return best.predict(directions)
