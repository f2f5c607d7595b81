"""`Rows`: explained predictions, as a score sees them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pcx.data.table import LayerNames, MemoryTable, Table, concatenated, depth_column
from pcx.errors import DataError, MismatchError

INPUT_DEPTH, LAST_DEPTH = "(input)", "(last features)"  # the depths that are no module's output
MASK_SIDE = 64


class Rows:
    """Explained predictions: one row for each target, and in classification for each sample.

    Every attribute is a NumPy array with one entry for each row. It is read when it is asked
    for, so take the rows that you need first: `rows[rows.prediction == 3].relevance`.

    Parameters
    ----------
    table : RelevanceStore
        Where the values are.
    layer : str or list of str, optional
        The layers that `relevance`, `evidence` and `activations` are of. By default all.
    positions : ndarray of int, optional
        The rows of the table. By default all.
    """

    def __init__(
        self, table: Table, layer: LayerNames = None, positions: np.ndarray | None = None
    ) -> None:
        self.table = table
        self.layers = table.layer_names(layer)
        self.positions = np.arange(len(table)) if positions is None else positions

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Any) -> "Rows":
        return Rows(self.table, self.layers, np.atleast_1d(self.positions[rows]))

    def __repr__(self) -> str:
        return f"Rows({len(self):,} rows, layers={self.layers})"

    def at(self, layer: LayerNames) -> "Rows":
        """Look at the same rows in other layers.

        Parameters
        ----------
        layer : str or list of str
            Some of the layers that were extracted.

        Returns
        -------
        Rows
        """
        return Rows(self.table, layer, self.positions)

    @property
    def index(self) -> np.ndarray:
        """The data set index of each row's sample, of shape (rows,)."""
        return self.table.indices[self.positions]

    @property
    def prediction(self) -> np.ndarray:
        """The predicted class, in the data's labels, of shape (rows,)."""
        return self.table.predictions[self.positions]

    @property
    def label(self) -> np.ndarray:
        """The class that the data gives, of shape (rows,); without labels, the prediction."""
        return self.table.targets[self.positions]

    @property
    def is_correct(self) -> np.ndarray:
        """Whether no label contradicts the prediction, of shape (rows,)."""
        return self.table.is_correct[self.positions]

    @property
    def relevance(self) -> np.ndarray:
        """The concept vectors that explain the predictions, of shape (rows, concepts)."""
        return self.table.predicted_vectors(self.layers, self.positions)

    @property
    def evidence(self) -> np.ndarray:
        """The sum of the relevance before it was normalised, of shape (rows,)."""
        return self.table.predicted_totals(self.layers, self.positions)

    @property
    def activations(self) -> np.ndarray:
        """Each concept's mean activation, of shape (rows, concepts)."""
        return self.table.activations(self.layers, self.positions)

    @property
    def logits(self) -> np.ndarray:
        """The logits of the data's classes, of shape (rows, classes)."""
        return self._output("logits")

    @property
    def features(self) -> np.ndarray:
        """The input of the model's last dense layer, of shape (rows, features)."""
        return self._output("features")

    @property
    def is_outside(self) -> np.ndarray:
        """Whether the model's best output is none of the data's classes, of shape (rows,)."""
        return self.column("outside_output") >= 0

    @property
    def box(self) -> np.ndarray | None:
        """For boxes and regions: x1, y1, x2, y2 as shares of the input, of shape (rows, 4)."""
        return self.column("box") if self.table.has("samples/box") else None

    @property
    def mask(self) -> np.ndarray | None:
        """For regions: their cells on a grid over the input, of shape (rows, 64, 64)."""
        if not self.table.has("samples/mask"):
            return None
        return np.unpackbits(self.column("mask"), axis=1).reshape(-1, MASK_SIDE, MASK_SIDE) > 0

    @property
    def value(self) -> np.ndarray | None:
        """For a regression: the predicted number, of shape (rows,)."""
        return self.column("value") if self.table.has("samples/value") else None

    @property
    def number(self) -> np.ndarray:
        """Each row's place among the targets of its sample, of shape (rows,)."""
        return self.table.numbers[self.positions]

    @property
    def depth_names(self) -> list[str]:
        """The depths at which the samples are summarised, from the earliest to the last."""
        return self.table.depths

    def depth(self, name: str) -> np.ndarray:
        """Give the summaries at one depth: pooled activations, as signed square roots.

        Parameters
        ----------
        name : str
            One of `depth_names`.

        Returns
        -------
        ndarray of shape (rows, values)
        """
        return self._read(depth_column(name))

    def column(self, name: str) -> np.ndarray:
        """Give one of a store's columns in the group `samples`, such as "log_odds".

        Parameters
        ----------
        name : str

        Returns
        -------
        ndarray of shape (rows, ...)
        """
        return self._read(f"samples/{name}")

    def _read(self, column: str) -> np.ndarray:
        if not self.table.has(column):
            raise MismatchError(
                f"These vectors lack {column}: they are of format version 1, or of inputs of "
                "another size. Pass the data itself, or extract it again."
            )
        return self.table.read(column, self.positions)

    def head(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Give the dense layer that turns `features` into `logits`, for training rows.

        Returns
        -------
        tuple of ndarray, or None
            Its weight of shape (classes, features) and its bias of shape (classes,). None if no
            single dense layer makes the logits.
        """
        if not self.table.has("head/weight"):
            return None
        weight, bias = self.table.read("head/weight"), self.table.read("head/bias")
        features, logits = self[:8].features, self[:8].logits
        if weight.shape != (logits.shape[1], features.shape[1]):
            return None
        gives_logits = np.allclose(
            features @ weight.T + bias, logits, atol=0.03 * abs(logits).max()
        )
        return (weight, bias) if gives_logits else None

    def _output(self, name: str) -> np.ndarray:
        if name == "logits" and self.table.has("samples/box"):
            raise DataError("Boxes and regions have no logits of all classes. Use another score.")
        if not self.table.has(f"outputs/{name}"):
            raise MismatchError(
                f"The {name} were not kept with these vectors. Fit with this score on the data "
                "itself, or make the store with pcx.extract(..., keep_outputs=True)."
            )
        return self.table.read(f"outputs/{name}", self.positions)


def joined_rows(parts: Sequence[Rows]) -> Rows:
    """All the rows of a pass, from those of its batches."""
    tables = [part.table for part in parts if isinstance(part.table, MemoryTable)]
    if not tables:
        raise DataError("The data holds no samples. Check the path, the sampler and any filter.")
    columns = concatenated([table.columns for table in tables])
    return Rows(MemoryTable(columns, tables[0].layers, tables[0].depths))
