"""How well a vector fits the prototypes of its class."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from pcx.prototypes.mixture import PrototypeMixture

NO_PROTOTYPE = -1
POWER = 0.5


class Match(NamedTuple):
    """For each sample: its prototype, the squared distance to it, and its class's likelihood."""

    prototype: np.ndarray
    distance: np.ndarray
    log_likelihood: np.ndarray

    @classmethod
    def none(cls, count: int) -> Self:
        return cls(np.full(count, NO_PROTOTYPE), np.full(count, np.nan), np.full(count, -np.inf))

    def fill(self, rows: np.ndarray, mixture: PrototypeMixture, vectors: np.ndarray) -> None:
        distances, densities = mixture.measure(vectors)
        self.prototype[rows] = nearest = densities.argmax(1)  # mixture weights play no part
        self.distance[rows] = distances[np.arange(len(vectors)), nearest]
        self.log_likelihood[rows] = mixture.combine(densities)[0]


def compress(vectors: np.ndarray, power: float) -> np.ndarray:
    """The space of the mixtures. A power below 1 tames the heavy tails of relevance shares."""
    return np.copysign(np.abs(vectors, dtype=np.float64) ** power, vectors)


def by_class(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each label that occurs, with its positions."""
    order = np.argsort(labels, kind="stable")
    present, starts = np.unique(labels[order], return_index=True)
    return zip(present.tolist(), np.split(order, starts[1:]), strict=False)
