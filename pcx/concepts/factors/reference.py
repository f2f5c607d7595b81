"""The factors of a regression at its reference value."""

from typing import NamedTuple

import numpy as np

from pcx.concepts.factors.dictionary import FactorBasis
from pcx.concepts.factors.reading import Reader, Reading
from pcx.data.sources import Indexed
from pcx.model.focus import Focus
from pcx.model.settling.ranges import relevance_at
from pcx.model.tasks import Regression
from pcx.store.reader import RelevanceStore

_SAMPLES = 40


class Reference(NamedTuple):
    """Samples from all ranges of an output, each read as if it lay in one range."""

    value: float
    values: np.ndarray
    readings: list[Reading]

    def baseline(self, basis: FactorBasis) -> np.ndarray:
        """The relevance of each factor, and of the remainder, at the reference."""
        sums = np.concatenate([reading.use(basis).sums.numpy() for reading in self.readings])
        return relevance_at(self.value, self.values, sums)


def read_reference(
    reader: Reader, source: Indexed, store: RelevanceStore, label: int
) -> Reference | None:
    """Read the reference of a class, if it is a range of a regression."""
    task = reader.model.task
    if not isinstance(task, Regression) or task.references is None:
        return None
    output = label // task.ranges
    rows = np.flatnonzero(store.predictions // task.ranges == output)
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:_SAMPLES])
    found = reader.of_targets(source, store.indices[rows], [Focus(label)] * len(rows), "Reference")
    values = store.read("samples/value", rows).astype(float)
    return Reference(task.references[output], values, [reading for _, reading in found])
