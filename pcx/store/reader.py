"""A finished store of concept vectors."""

import copy
import json
import math
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from pcx.data.classes import ClassMap
from pcx.data.rows import Rows
from pcx.data.table import Columns, LayerNames, Positions, Table, is_sparse, layer_group
from pcx.errors import StoreError
from pcx.store.arrays import checked
from pcx.store.checksums import read_column, seal_columns
from pcx.store.files import COLUMN_GROUPS, STORE_GROUPS, copy_additions, reading
from pcx.store.metadata import TASK_COLUMNS, Description, Fingerprint, checksum_column
from pcx.support.files import ScratchFolder
from pcx.support.limits import MAX_CLASSES, MAX_CONCEPTS, MAX_INPUT_VALUES


class RelevanceStore(Table):
    """Concept vectors on disk: one row for each target, in data set order.

    `extract` makes one, and `open` opens one. No file stays open, so a store can be used from
    forked or spawned workers. Methods that take `rows` read only those.

    Parameters
    ----------
    path : str or Path
        A store or a run file.

    Attributes
    ----------
    layers : list of str
        The layers that it holds.
    fingerprint, description : dict
        What it was made with, and what its inputs were like.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        self._scratch: ScratchFolder | None = None
        with reading(self.path) as file:
            self.id: str = file.attrs["id"]
            self.fingerprint: Fingerprint = json.loads(file.attrs["fingerprint"])
            self.description: Description = json.loads(file.attrs["description"])
            self.layers, self.aliases = self.fingerprint["layers"], self.description["aliases"]
            self.depths = self.description.get("depths", [])
            self._length = len(checked(file["samples/index"]))
            self._widths = {
                layer: checked(file[f"{layer_group(layer)}/vectors"]).shape[1]
                for layer in self.layers
            }
            self._columns = column_names(file)
        self._require_limits()
        self.classes = ClassMap(
            self.fingerprint["classes"],
            self.description["class_names"],
            self.fingerprint.get("labels"),
        )

    def _require_limits(self) -> None:
        sizes = {
            "concepts": (max(self._widths.values()), MAX_CONCEPTS),
            "classes": (len(self.fingerprint["classes"]), MAX_CLASSES),
            "input values": (math.prod(self.description["input_shape"]), MAX_INPUT_VALUES),
        }
        for what, (size, limit) in sizes.items():
            if size > limit:
                raise StoreError(f"{self.path} claims {size:,} {what}; the limit is {limit:,}.")

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Open a store, or the vectors of a run file.

        Parameters
        ----------
        path : str or Path

        Returns
        -------
        RelevanceStore
        """
        return cls(path)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return (
            f"RelevanceStore({len(self):,} samples, layers={self.layers}, "
            f"composite={self.fingerprint['composite']!r}, path={str(self.path)!r})"
        )

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # read-only, and a copy would not keep a temporary file alive

    def __getstate__(self) -> dict[str, Any]:
        """A pickle outlives a temporary file, so it holds that."""
        if self._scratch is None:
            return vars(self)
        return vars(self) | {"_scratch": self.path.read_bytes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["_scratch"] is not None:
            self._scratch = ScratchFolder()
            self.path = self._scratch.path / "store.h5"
            self.path.write_bytes(state["_scratch"])

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        return None

    def rows(self, layer: LayerNames = None) -> Rows:
        """Give the stored rows as a `Score` takes them.

        Parameters
        ----------
        layer : str or list of str, optional
            By default all layers.

        Returns
        -------
        Rows
        """
        return Rows(self, layer)

    def outputs(self, name: str, rows: Positions = None) -> np.ndarray:
        """Read the model's outputs, if they were kept (`keep_outputs`).

        Parameters
        ----------
        name : {"logits", "features"}
            The logits of all classes, or the input of the last dense layer.
        rows : array, list or slice, optional
            Positions or a mask. By default all rows.

        Returns
        -------
        ndarray of shape (rows, classes) or (rows, features)
        """
        return self.read(f"outputs/{name}", rows)

    @cached_property
    def checksums(self) -> np.ndarray:
        """For each of `sample_indices`, a checksum of the sample's content, index and label."""
        return self._cacheable(checksum_column(self.fingerprint))

    @cached_property
    def files(self) -> np.ndarray | None:
        """Each row's image file, relative to `description["root"]` if there is one."""
        if not self.description["has_files"]:
            return None
        return np.array([os.fsdecode(name) for name in self.read("samples/file")], dtype=object)

    def renamed(self, class_names: Sequence[str]) -> Self:
        """Give the same store with other class names, which a saved run then keeps.

        Parameters
        ----------
        class_names : list of str
            A name for each label.

        Returns
        -------
        RelevanceStore
        """
        if len(class_names) != len(self.classes):
            raise StoreError(
                f"class_names needs {len(self.classes)} names, not {len(class_names)}."
            )
        other, names = copy.copy(self), list(map(str, class_names))
        other.description = {**self.description, "class_names": names}
        other.classes = ClassMap(self.classes.outputs, names, self.classes.values)
        return other

    def n_concepts(self, layer: LayerNames = None) -> int:
        """Count the concepts of a layer, or of several together; by default of all."""
        return sum(self._widths[name] for name in self.layer_names(layer))

    def concept_axis(self, layer: str) -> int:
        """Give the axis of a layer's output that holds its concepts."""
        return self.fingerprint["concept_axes"][self.layers.index(self.layer_names(layer)[0])]

    @property
    def task_name(self) -> str:
        """The name of a built-in task, or else "custom"."""
        unnamed = "custom" if self.fingerprint.get("task") else "classification"
        return (self.description.get("task") or {"name": unnamed})["name"]

    def learned_by_task(self) -> Columns:
        """Read what a built-in task has taken from the training data."""
        names = (name for name in self._columns if name.startswith(TASK_COLUMNS))
        return {name.removeprefix(TASK_COLUMNS): self.read(name) for name in names}

    def has(self, name: str) -> bool:
        """Say whether there is a column of this name."""
        return name in self._columns

    def read(self, name: str, rows: Positions = None) -> np.ndarray:
        """Read some `rows` of a column by its name in the file format, such as "samples/label"."""
        with reading(self.path) as file:
            self._require_same(file)
            if rows is None or isinstance(rows, slice):
                return read_column(file, name, rows or slice(None))
            rows = np.asarray(rows)
            rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64)
            rows = np.where(rows < 0, rows + len(self), rows)
            if (np.diff(rows) > 0).all():
                return read_column(file, name, rows)
            unique, order = np.unique(rows, return_inverse=True)
            return read_column(file, name, unique)[order]

    def columns_between(self, start: int, stop: int) -> Columns:
        """Everything about these rows but their files, as a writer takes it."""
        dense, sparse = slice(start, stop), slice(*self._misclassified.searchsorted([start, stop]))
        names = [name for name in self._columns if name != "samples/file"]
        with reading(self.path) as file:
            self._require_same(file)
            return {
                name: read_column(file, name, sparse if is_sparse(name) else dense)
                for name in names
                if not name.startswith("head/")
            }

    def copy_into(self, target: h5py.File) -> None:
        """Copy everything but a run's prototypes into a new file."""
        with reading(self.path) as file:
            self._require_same(file)
            target.attrs.update({key: file.attrs[key] for key in ("id", "fingerprint")})
            target.attrs["description"] = json.dumps(self.description)
            for group in file.keys() & STORE_GROUPS:
                file.copy(group, target)
            copy_additions(file, target)
        seal_columns(target, self._columns)  # those of version 1

    def _require_same(self, file: h5py.File) -> None:
        if file.attrs["id"] != self.id:
            raise StoreError(f"{self.path} has been replaced since it was opened. Open it again.")


def temporary_store(path: Path, folder: ScratchFolder) -> RelevanceStore:
    """A store whose file lasts as long as it does."""
    store = RelevanceStore(path)
    store._scratch = folder
    return store


def column_names(file: h5py.File) -> list[str]:
    """List the data sets of a store, without those of a run or of the user."""
    groups = [name for name in file if name in COLUMN_GROUPS]
    groups += [f"layers/{name}" for name in file["layers"]]
    return [f"{group}/{name}" for group in groups for name in file[group]]
