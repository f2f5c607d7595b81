"""The stored samples behind one class's prototypes."""

from dataclasses import dataclass

import numpy as np
import xxhash
from sklearn.metrics.pairwise import euclidean_distances

from pcx.errors import DataError
from pcx.prototypes.matching import compress
from pcx.run.fit import Fit
from pcx.store.reader import RelevanceStore


@dataclass(frozen=True)
class Members:
    """The samples that a class's prototypes were fitted on."""

    label: int
    name: str
    rows: np.ndarray  # in the store
    vectors: np.ndarray
    prototype: np.ndarray  # of each sample
    means: np.ndarray  # (prototypes, concepts)

    @property
    def shares(self) -> np.ndarray:
        return np.bincount(self.prototype, minlength=len(self.means)) / len(self.rows)

    def typical(self, prototype: int, count: int) -> np.ndarray:
        """The rows of the prototype's samples that lie nearest to its mean."""
        candidates = self.prototype == prototype
        if not candidates.any():
            candidates = np.ones(len(self.rows), bool)
        distances = euclidean_distances(self.vectors[candidates], self.means[[prototype]])[:, 0]
        return self.rows[candidates][np.argsort(distances, kind="stable")[:count]]

    def top_concepts(self, each: int) -> list[int]:
        """The `each` largest concepts of every prototype, and the one that sets it apart."""
        largest = np.argsort(-np.abs(self.means), axis=1, kind="stable")[:, :each]
        excess = self.means - self.vectors.mean(0)
        apart = excess.argmax(1).tolist() if len(self.means) > 1 else []
        return list(dict.fromkeys([*largest.ravel().tolist(), *apart]))

    def require_prototype(self, prototype: int) -> int:
        if prototype not in range(len(self.means)):
            raise DataError(
                f"{self.name!r} has the prototypes 0 to {len(self.means) - 1}, not {prototype!r}."
            )
        return int(prototype)


def group_key(label: int, samples: np.ndarray) -> str:
    """A key for some samples of a class, under which their name is kept."""
    return f"{label} {xxhash.xxh3_64_hexdigest(np.sort(samples).astype('<i8').tobytes())}"


def same_samples(earlier: RelevanceStore, later: RelevanceStore) -> dict[int, int]:
    """The later index of each earlier sample: by its file, or else by its place and content."""
    if earlier.files is not None and later.files is not None:
        by_file = dict(zip(later.files, later.indices.tolist(), strict=True))
        pairs = zip(earlier.indices.tolist(), earlier.files, strict=True)
        return {index: by_file[file] for index, file in pairs if file in by_file}
    kept = earlier.sample_indices[np.isin(earlier.checksums, later.checksums)].tolist()
    return dict(zip(kept, kept, strict=True))


def members_of(store: RelevanceStore, fit: Fit, class_: int | str) -> Members:
    label = store.classes.label(class_)
    name = store.classes.names[label]
    if label not in fit.prototypes.mixtures_:
        raise DataError(
            f"The class {name!r} has no prototypes, since no training sample was correctly "
            "predicted as it. The summary lists the classes that have some."
        )
    rows = np.flatnonzero(fit.usable(store) & (store.targets == label))
    vectors, prototype = store.vectors(fit.layers, rows), fit.prototype[rows]
    means = compress(fit.prototypes.mixtures_.means(label), 1 / fit.prototypes.power)
    for k in np.unique(prototype):  # as shares, the mean of the samples is easier to read
        means[k] = vectors[prototype == k].mean(0)
    return Members(label, name, rows, vectors, prototype, means)
