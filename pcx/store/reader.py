"""A finished store of concept vectors."""

import copy
import json
import math
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import h5py
import numpy as np

from pcx.data.classes import ClassMap
from pcx.errors import MismatchError, StoreError
from pcx.store.arrays import checked, read_rows
from pcx.store.files import reading
from pcx.support.files import ScratchFolder
from pcx.support.limits import MAX_CLASSES, MAX_CONCEPTS, MAX_INPUT_VALUES

Rows = np.ndarray | list[int] | slice | None


def layer_group(layer: str) -> str:
    return f"layers/{quote(layer, safe='@[]')}"


class RelevanceStore:
    """Concept vectors on disk, one row for each sample, in data set order.

    No file stays open, so a store can be used from forked or spawned workers. Methods that take
    `rows` (positions or a mask) read only those. `layer` may be left out if there is only one.
    """

    def __init__(self, path: str | Path, scratch: ScratchFolder | None = None) -> None:
        self._scratch = scratch  # a temporary file lives as long as its store
        self.path = Path(path).absolute()
        with reading(self.path) as file:
            self.id: str = file.attrs["id"]
            self.fingerprint: dict[str, Any] = json.loads(file.attrs["fingerprint"])
            self.description: dict[str, Any] = json.loads(file.attrs["description"])
            self._length = len(checked(file["samples/index"]))
            self.layers: list[str] = self.fingerprint["layers"]
            self._widths = {
                x: checked(file[f"{layer_group(x)}/vectors"]).shape[1] for x in self.layers
            }
        self._require_limits()
        self.classes = ClassMap(self.fingerprint["classes"], self.description["class_names"])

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
    def open(cls, path: str | Path) -> "RelevanceStore":
        return cls(path)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return (
            f"RelevanceStore({len(self):,} samples, layers={self.layers}, "
            f"composite={self.fingerprint['composite']!r}, path={str(self.path)!r})"
        )

    def __deepcopy__(self, memo: Any) -> "RelevanceStore":
        return self  # read-only, and a copy would not keep a temporary file alive

    def __enter__(self) -> "RelevanceStore":
        return self

    def __exit__(self, *error: object) -> None:
        return None

    def vectors(self, layer: str | None = None, rows: Rows = None) -> np.ndarray:
        """Concept vectors `(samples, concepts)` for each row's target, L1-normalised."""
        return self.column(layer, "vectors", rows)

    def totals(self, layer: str | None = None, rows: Rows = None) -> np.ndarray:
        """Each vector's signed sum before normalising: the evidence for the class."""
        return self.column(layer, "totals", rows)

    def activations(self, layer: str | None = None, rows: Rows = None) -> np.ndarray:
        """Each concept's mean activation, `(samples, concepts)`."""
        return self.column(layer, "activations", rows)

    def outputs(self, name: str, rows: Rows = None) -> np.ndarray:
        """All classes' "logits", or the last "features". Only the OOD benchmark stores them."""
        return self._read(f"outputs/{name}", rows)

    def as_predicted(self, layer: str | None, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Vectors and totals at these positions for the predicted class, as `predict` sees them."""
        vectors, totals = self.vectors(layer, rows), self.totals(layer, rows)
        wrong = self.targets[rows] != self.predictions[rows]
        if wrong.any():
            places = np.searchsorted(self._misclassified, rows[wrong])
            vectors[wrong] = self.column(layer, "predicted_vectors", places)
            totals[wrong] = self.column(layer, "predicted_totals", places)
        return vectors, totals

    @cached_property
    def indices(self) -> np.ndarray:
        """Each row's data set index."""
        return self._samples("index")

    @cached_property
    def labels(self) -> np.ndarray:
        """The data's labels; -1 where there is none."""
        return self._samples("label")

    @cached_property
    def predictions(self) -> np.ndarray:
        """The predicted class, in the data's labels."""
        return self._samples("prediction")

    @cached_property
    def targets(self) -> np.ndarray:
        """The explained class, in the data's labels."""
        return self._samples("target")

    @cached_property
    def logits(self) -> np.ndarray:
        """The explained logit."""
        return self._samples("logit")

    @cached_property
    def checksums(self) -> np.ndarray:
        return self._samples("checksum")

    @cached_property
    def files(self) -> np.ndarray | None:
        """Each row's image file, relative to `description["root"]` if there is one."""
        if not self.description["has_files"]:
            return None
        return np.array([os.fsdecode(name) for name in self._samples("file")], dtype=object)

    @cached_property
    def _misclassified(self) -> np.ndarray:
        return np.flatnonzero(self.targets != self.predictions)

    def renamed(self, class_names: Sequence[str]) -> "RelevanceStore":
        """The same store with other class names, which a saved run then keeps."""
        if len(class_names) != len(self.classes):
            raise StoreError(
                f"class_names needs {len(self.classes)} names, not {len(class_names)}."
            )
        other, names = copy.copy(self), list(map(str, class_names))
        other.description = {**self.description, "class_names": names}
        other.classes = ClassMap(self.classes.outputs, names)
        return other

    def layer_name(self, layer: str | None) -> str:
        """The stored name of a layer."""
        if layer is None and len(self.layers) == 1:
            return self.layers[0]
        layer = self.description["aliases"].get(layer, layer)
        if layer not in self.layers:
            raise MismatchError(f"{self.path} holds the layers {self.layers}. Name one of them"
                                + (f", not {layer!r}." if layer else "."))  # fmt: skip
        return str(layer)

    def n_concepts(self, layer: str | None = None) -> int:
        return self._widths[self.layer_name(layer)]

    def concept_axis(self, layer: str | None) -> int:
        return self.fingerprint["concept_axes"][self.layers.index(self.layer_name(layer))]

    def column(self, layer: str | None, name: str, rows: Rows = None) -> np.ndarray:
        return self._read(f"{layer_group(self.layer_name(layer))}/{name}", rows)

    def _samples(self, name: str) -> np.ndarray:
        values = self._read(f"samples/{name}", None)
        values.flags.writeable = False  # it is cached
        return values

    def _read(self, name: str, rows: Rows) -> np.ndarray:
        with reading(self.path) as file:
            self._require_same(file)
            dataset = checked(file[name])
            if rows is None or isinstance(rows, slice):
                return dataset[rows or slice(None)]
            rows = np.asarray(rows)
            rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64)
            if (np.diff(rows := np.where(rows < 0, rows + len(self), rows)) > 0).all():
                return read_rows(dataset, rows)
            unique, order = np.unique(rows, return_inverse=True)
            return read_rows(dataset, unique)[order]

    def columns(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """Everything about these rows but their files, as a writer takes it."""
        wrong = slice(*self._misclassified.searchsorted([start, stop]))
        with reading(self.path) as file:
            self._require_same(file)
            groups = ["samples", *map(layer_group, self.layers)]
            return {
                f"{group}/{name}": checked(values)[
                    wrong if name.startswith("predicted_") else slice(start, stop)
                ]
                for group in groups
                for name, values in file[group].items()
                if name != "file"
            }

    def copy_into(self, target: h5py.File) -> None:
        with reading(self.path) as file:
            self._require_same(file)
            target.attrs.update({key: file.attrs[key] for key in ("id", "fingerprint")})
            target.attrs["description"] = json.dumps(self.description)
            for group in ("samples", "layers"):
                file.copy(group, target)

    def _require_same(self, file: h5py.File) -> None:
        if file.attrs["id"] != self.id:
            raise StoreError(f"{self.path} has been replaced since it was opened. Open it again.")
