"""Spectral Relevance Analysis (Lapuschkin et al. 2019)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, sparse
from sklearn.cluster import KMeans
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from pcx.errors import DataError
from pcx.support.devices import host_array

MAX_SAMPLES = 10_000
_EIGENVALUES = 32
_MOST_CLUSTERS = 10


@dataclass(frozen=True, eq=False)
class Spray:
    """The clusters that `spray` has found.

    Attributes
    ----------
    eigenvalues : ndarray of shape (n_eigenvalues,)
        The smallest eigenvalues of the neighbour graph's normalised Laplacian, ascending.
    n_clusters : int
        The number that was asked for, or else the one before the largest eigengap.
    clusters : ndarray of shape (n_samples,)
        Each sample's cluster.
    embedding : ndarray of shape (n_samples, n_eigenvalues)
        The spectral embedding, in rows of unit length.
    """

    eigenvalues: np.ndarray
    n_clusters: int
    clusters: np.ndarray
    embedding: np.ndarray

    @property
    def separability(self) -> float:
        """How clearly the samples fall into clusters; NaN for fewer than 20 samples.

        This is Fisher's trace(inv(within) between), averaged over 2 to 10 clusters and scaled so
        that classes of different sizes compare. It is our variant, since the papers do not say
        how their ratio becomes a number.
        """
        ratios = []
        for count in range(2, min(_MOST_CLUSTERS, len(self.embedding) // 10) + 1):
            points = normalize(self.embedding[:, :count])
            fitted = KMeans(count, n_init=1, random_state=0).fit(points)
            within = points - fitted.cluster_centers_[fitted.labels_]
            between = fitted.cluster_centers_ - points.mean(0)
            scatter = within.T @ within / len(points) + 0.01 * np.eye(count) / count
            ratios.append(np.trace(np.linalg.solve(scatter, between.T @ between)) / count**2)
        return float(np.mean(ratios)) if ratios else np.nan


def spray(
    attributions: Any, n_clusters: int | None = None, n_neighbors: int = 10, random_state: int = 0
) -> Spray:
    """Cluster one class's attributions by Spectral Relevance Analysis (SpRAy).

    Parameters
    ----------
    attributions : array-like of shape (n_samples, ...)
        A concept vector or a heatmap for each of 4 to 10,000 samples.
    n_clusters : int or None, default=None
        The number of clusters. None takes the one before the largest eigengap.
    n_neighbors : int, default=10
        The number of nearest neighbours that each sample is joined to.
    random_state : int, default=0
        Seeds k-means on the spectral embedding.

    Returns
    -------
    Spray
        Its `clusters` has the shape (n_samples,). It also holds `n_clusters`, `eigenvalues`,
        `embedding` and `separability`.

    Examples
    --------
    >>> import numpy as np
    >>> from pcx import spray
    >>> noise = np.random.default_rng(0).random((24, 2))
    >>> attributions = np.repeat([[9, 1], [1, 9]], 12, axis=0) + noise
    >>> result = spray(attributions)
    >>> result.n_clusters
    2
    >>> np.bincount(result.clusters).tolist()
    [12, 12]
    """
    values = host_array(attributions).astype(np.float64)
    if not 4 <= len(values) <= MAX_SAMPLES:
        raise DataError(f"SpRAy takes 4 to {MAX_SAMPLES:,} samples, not {len(values):,}.")
    values = normalize(values.reshape(len(values), -1), "l1")
    neighbours = kneighbors_graph(values, min(n_neighbors, len(values) - 1))
    laplacian = sparse.csgraph.laplacian((neighbours + neighbours.T) / 2, normed=True).toarray()
    count = min(max(_EIGENVALUES, n_clusters or 0), len(values) - 1)
    eigenvalues, vectors = linalg.eigh(laplacian, subset_by_index=(0, count - 1))
    n_clusters = n_clusters or int(np.diff(eigenvalues).argmax()) + 1
    # Only the first eigenvectors describe the clusters; later ones describe their insides.
    points = normalize(vectors[:, :n_clusters])
    fitted = KMeans(n_clusters, n_init=4, random_state=random_state).fit(points)
    return Spray(eigenvalues, n_clusters, fitted.labels_, normalize(vectors))
