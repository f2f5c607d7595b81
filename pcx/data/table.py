"""Concept vectors as columns, whether they lie in memory or in a store."""

from collections.abc import Sequence
from functools import cached_property
from urllib.parse import quote

import numpy as np

from pcx.data.labels import CONTRADICTED
from pcx.errors import MismatchError

Columns = dict[str, np.ndarray]
LayerNames = str | Sequence[str] | None
Positions = np.ndarray | list[int] | slice | None


def layer_group(layer: str) -> str:
    """Where a layer's columns lie."""
    return f"layers/{quote(layer, safe='@[]')}"


def baseline_column(layer: str) -> str:
    """The column of a layer's relevance at the reference of a regression."""
    return f"head/baseline {quote(layer, safe='@[]')}"


def depth_column(depth: str) -> str:
    """The column of the summaries at one depth."""
    return f"depths/{quote(depth, safe='@[]() ')}"


def is_sparse(column: str) -> bool:
    """Whether a column has only the rows whose target is not their prediction."""
    return column.rpartition("/")[2].startswith("predicted_")


def column_rows(columns: Columns, start: int, stop: int | None) -> Columns:
    """The rows from `start` to `stop` of every column."""
    misclassified = columns["samples/target"] != columns["samples/prediction"]
    before = np.r_[0, np.cumsum(misclassified)]
    sparse = slice(before[start], before[-1 if stop is None else stop])
    return {
        name: values[sparse if is_sparse(name) else slice(start, stop)]
        for name, values in columns.items()
    }


def concatenated(parts: Sequence[Columns]) -> Columns:
    """The rows of all parts, one part after the other."""
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Table:
    """One row for each explained target. Subclasses say where the columns come from."""

    layers: list[str]
    depths: list[str]  # from the earliest to the last
    aliases: dict[str, str]  # other names by which the layers were asked for

    def read(self, name: str, rows: Positions = None) -> np.ndarray:
        """Read a column by its name in the file format.

        Parameters
        ----------
        name : str
            A name such as "samples/label".
        rows : array, list or slice, optional
            Positions or a mask. By default all rows.

        Returns
        -------
        ndarray of shape (rows, ...)
        """
        raise NotImplementedError

    def has(self, name: str) -> bool:
        """Say whether there is a column of this name."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.indices)

    def vectors(self, layer: LayerNames = None, rows: Positions = None) -> np.ndarray:
        """Read the concept vectors that explain each row's target.

        Parameters
        ----------
        layer : str or list of str, optional
            By default all layers. The concepts of several are joined, and normalised together.
        rows : array, list or slice, optional
            Positions or a mask. By default all rows.

        Returns
        -------
        ndarray of shape (rows, concepts)
            Each concept's share of the relevance. A row's absolute values add up to one.
        """
        return self._joined_vectors(layer, rows, prefix="")

    def totals(self, layer: LayerNames = None, rows: Positions = None) -> np.ndarray:
        """Read each vector's signed sum before normalising: the evidence for the class.

        Parameters
        ----------
        layer, rows
            As for `vectors`.

        Returns
        -------
        ndarray of shape (rows,)
        """
        return np.sum(self._by_layer(layer, "totals", rows), axis=0)

    def activations(self, layer: LayerNames = None, rows: Positions = None) -> np.ndarray:
        """Read each concept's activation, averaged over positions.

        Parameters
        ----------
        layer, rows
            As for `vectors`.

        Returns
        -------
        ndarray of shape (rows, concepts)
        """
        return self.by_concept(layer, "activations", rows)

    def by_concept(self, layer: LayerNames, name: str, rows: Positions = None) -> np.ndarray:
        """Read a column that has a value for each concept, such as "relevance_peaks".

        Parameters
        ----------
        layer, rows
            As for `vectors`.
        name : str
            The column's name within a layer's group.

        Returns
        -------
        ndarray of shape (rows, concepts)
        """
        parts = self._by_layer(layer, name, rows)
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def predicted_vectors(self, layer: LayerNames, rows: np.ndarray) -> np.ndarray:
        """Read the concept vectors that explain each row's prediction, as `predict` sees them.

        Parameters
        ----------
        layer : str, list of str or None
            As for `vectors`.
        rows : ndarray of int
            Positions.

        Returns
        -------
        ndarray of shape (rows, concepts)
        """
        vectors = self.vectors(layer, rows)
        wrong, places = self._sparse_places(rows)
        if len(places):
            vectors[wrong] = self._joined_vectors(layer, places, prefix="predicted_")
        return vectors

    def predicted_totals(self, layer: LayerNames, rows: np.ndarray) -> np.ndarray:
        """Read the evidence for each row's prediction.

        Parameters
        ----------
        layer, rows
            As for `predicted_vectors`.

        Returns
        -------
        ndarray of shape (rows,)
        """
        totals = self.totals(layer, rows)
        wrong, places = self._sparse_places(rows)
        if len(places):
            totals[wrong] = np.sum(self._by_layer(layer, "predicted_totals", places), axis=0)
        return totals

    @cached_property
    def indices(self) -> np.ndarray:
        """Each row's data set index. It repeats where a sample has several targets."""
        return self._cacheable("samples/index")

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each row's place among the targets of its sample."""
        places = np.arange(len(self))
        is_first = np.diff(self.indices, prepend=-1) != 0
        return places - np.maximum.accumulate(places * is_first)

    @cached_property
    def sample_indices(self) -> np.ndarray:
        """The data set index of each sample that was read, whatever its number of rows."""
        return self._cacheable("inputs/index") if self.has("inputs/index") else self.indices

    @cached_property
    def labels(self) -> np.ndarray:
        """The data's labels: -1 where there is none, -2 where they only contradict the row."""
        return self._cacheable("samples/label")

    @cached_property
    def predictions(self) -> np.ndarray:
        """The predicted class, in the data's labels."""
        return self._cacheable("samples/prediction")

    @cached_property
    def targets(self) -> np.ndarray:
        """The explained class, in the data's labels."""
        return self._cacheable("samples/target")

    @cached_property
    def logits(self) -> np.ndarray:
        """The explained logit."""
        return self._cacheable("samples/logit")

    @cached_property
    def is_correct(self) -> np.ndarray:
        """Whether each row's prediction agrees with its label, or has no label to disagree with."""
        return (self.targets == self.predictions) & (self.labels != CONTRADICTED)

    def layer_names(self, layer: LayerNames) -> list[str]:
        """Look up layers by any name under which they were extracted.

        Parameters
        ----------
        layer : str, list of str or None
            None stands for all layers.

        Returns
        -------
        list of str
            The names that the table has for them.
        """
        if layer is None:
            return self.layers
        asked = [layer] if isinstance(layer, str) else layer
        names = list(dict.fromkeys(self.aliases.get(name, name) for name in asked))
        if not names or not set(names) <= set(self.layers):
            raise MismatchError(
                f"These vectors are of the layers {self.layers}. Name one of them, not {layer!r}."
            )
        return names

    @cached_property
    def _misclassified(self) -> np.ndarray:
        return np.flatnonzero(self.targets != self.predictions)

    def _sparse_places(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of `rows` are misclassified, and where the sparse columns have those."""
        wrong = self.targets[rows] != self.predictions[rows]
        return wrong, self._misclassified.searchsorted(rows[wrong])

    def _by_layer(self, layer: LayerNames, name: str, rows: Positions) -> list[np.ndarray]:
        return [self.read(f"{layer_group(each)}/{name}", rows) for each in self.layer_names(layer)]

    def _joined_vectors(self, layer: LayerNames, rows: Positions, prefix: str) -> np.ndarray:
        parts = self._by_layer(layer, f"{prefix}vectors", rows)
        if len(parts) == 1:
            return parts[0]
        if not self.has(f"{layer_group(self.layers[0])}/norms"):
            raise MismatchError(
                f"A store of format version 1 cannot join its layers {self.layers}. Name one of "
                "them, or extract again."
            )
        norms = np.array(self._by_layer(layer, f"{prefix}norms", rows))
        weights = norms / norms.sum(0).clip(np.finfo(np.float32).tiny)
        return np.hstack(
            [part * weight[:, None] for part, weight in zip(parts, weights, strict=True)]
        )

    def _cacheable(self, name: str) -> np.ndarray:
        values = self.read(name)
        values.flags.writeable = False
        return values


class MemoryTable(Table):
    """The rows of a batch, or of some batches."""

    def __init__(self, columns: Columns, layers: list[str], depths: list[str]) -> None:
        self.columns, self.layers, self.depths, self.aliases = columns, layers, depths, {}

    def read(self, name: str, rows: Positions = None) -> np.ndarray:
        return np.array(self.columns[name][slice(None) if rows is None else rows])

    def has(self, name: str) -> bool:
        return name in self.columns
