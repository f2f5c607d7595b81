"""Spectral Relevance Analysis (Lapuschkin et al. 2019)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, sparse
from sklearn.cluster import KMeans
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from pcx.errors import DataError

MAX_SAMPLES = 10_000
_EIGENVALUES, _MOST_CLUSTERS = 32, 10


@dataclass(frozen=True, eq=False)
class Spray:
    """
    Attributes
    ----------
    eigenvalues : the smallest of the neighbour graph's normalised Laplacian, ascending
    n_clusters : the number asked for, or else the one before the largest eigengap
    clusters : each sample's cluster
    embedding : `(samples, eigenvalues)`, in rows of unit length
    """

    eigenvalues: np.ndarray
    n_clusters: int
    clusters: np.ndarray
    embedding: np.ndarray

    @property
    def separability(self) -> float:
        """Fisher's trace(inv(within) between), averaged over 2 to 10 clusters.

        This is our variant: the papers do not say how their ratio becomes a number. It is scaled
        so that classes of different sizes compare, and is NaN below 20 samples.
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
    """Cluster one class's attributions: concept vectors or heatmaps, one for each sample."""
    values = np.asarray(attributions, dtype=np.float64)
    if not 4 <= len(values) <= MAX_SAMPLES:
        raise DataError(f"SpRAy takes 4 to {MAX_SAMPLES:,} samples, not {len(values):,}.")
    values = normalize(values.reshape(len(values), -1), "l1")
    neighbours = kneighbors_graph(values, min(n_neighbors, len(values) - 1))
    laplacian = sparse.csgraph.laplacian((neighbours + neighbours.T) / 2, normed=True).toarray()
    count = min(max(_EIGENVALUES, n_clusters or 0), len(values) - 1)
    eigenvalues, vectors = linalg.eigh(laplacian, subset_by_index=(0, count - 1))
    n_clusters = n_clusters or int(np.diff(eigenvalues).argmax()) + 1
    # Only the first eigenvectors describe the clusters; later ones describe their insides.
    fitted = KMeans(n_clusters, n_init=4, random_state=random_state).fit(
        normalize(vectors[:, :n_clusters])
    )
    return Spray(eigenvalues, n_clusters, fitted.labels_, normalize(vectors))
