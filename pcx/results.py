"""What `predict` returns."""

import weakref
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from pcx.support.illustrated import Illustrator
from pcx.support.tables import PREDICTIONS, write_csv

BOX_COLUMNS = ("x1", "y1", "x2", "y2")


class InputOrigin:
    """The data that was predicted, for `explain`. A log of results must not keep it alive."""

    def __init__(self, *forms: object) -> None:
        self._references = []
        for form in forms:
            with suppress(TypeError):  # a list or a string takes no weak reference
                self._references.append(weakref.ref(form))

    def data(self) -> Any:
        """The first of its forms that still exists, or None."""
        alive = (reference() for reference in self._references)
        return next((form for form in alive if form is not None), None)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return InputOrigin, ()


@dataclass(frozen=True, repr=False, eq=False)
class Prediction:
    """The model's predictions, with a verdict on each.

    There is one row for each sample, in data set order; with a task that has several targets for
    a sample, one for each target. Index it like an array. `np.asarray(result)` is `label`, so
    scikit-learn's metrics take it as it is.

    Attributes
    ----------
    index, file : ndarray of shape (rows,)
        The sample's data set index, and its image file or None.
    label, class_name : ndarray of shape (rows,)
        The predicted class, in the data's labels. A multi-label model that predicts no label has
        -1 and "". A regression has the range of its output.
    confidence : ndarray of shape (rows,)
        The model's own probability for it: the softmax over the data's classes. NaN for a
        regression.
    p_error : ndarray of shape (rows,)
        The chance that it is wrong: by confusion, or because the input belongs to no class.
    outside_output : ndarray of shape (rows,)
        With `classes=`, the model's best output of all if that is none of them; otherwise -1.
    prototype : ndarray of shape (rows,)
        The nearest of that class's prototypes; -1 if it has none.
    prototype_name, mark : ndarray of shape (rows,)
        What you have called that prototype, and how you have marked it.
    log_likelihood : ndarray of shape (rows,)
        Under that class's mixture; higher is more normal.
    outlier_score : ndarray of shape (rows,)
        Higher is stranger. Classes are comparable.
    p_value : ndarray of shape (rows,)
        The share of ordinary samples that are at least as strange.
    is_outlier : ndarray of shape (rows,)
        Whether `p_value` is at most the false-alarm rate.
    reason : ndarray of shape (rows,)
        Why an outlier is one; empty otherwise.
    relevance : ndarray of shape (rows, concepts)
        The concept vectors.
    tests : ndarray of shape (rows, tests)
        The tests behind `outlier_score`, in standard deviations of ordinary samples.
    target : ndarray of shape (rows,), or None
        Where a sample has several rows, each one's place among them.
    value : ndarray of shape (rows,), or None
        For a regression, the predicted number.
    box, input_box : ndarray of shape (rows, 4), or None
        For detectors and segmenters: x1, y1, x2, y2 in the image's own pixels, and as shares of
        the model's input.
    mask : ndarray of shape (rows, 64, 64), or None
        For segmenters: the region, on a coarse grid over the model's input.
    without_target : ndarray of int
        The samples in which the model finds nothing. They have no row, and so no verdict.
    test_names : tuple of str
    calibration : str
        What the p-values rest on: "held-out" or "cross-fitted".
    """

    index: np.ndarray
    file: np.ndarray
    label: np.ndarray
    class_name: np.ndarray
    confidence: np.ndarray
    p_error: np.ndarray
    outside_output: np.ndarray
    prototype: np.ndarray
    prototype_name: np.ndarray
    mark: np.ndarray
    log_likelihood: np.ndarray
    outlier_score: np.ndarray
    p_value: np.ndarray
    is_outlier: np.ndarray
    reason: np.ndarray
    relevance: np.ndarray
    tests: np.ndarray
    test_names: tuple[str, ...]
    calibration: str
    target: np.ndarray | None = None
    value: np.ndarray | None = None
    box: np.ndarray | None = None
    input_box: np.ndarray | None = None
    mask: np.ndarray | None = None
    without_target: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    origin: InputOrigin = field(default_factory=InputOrigin)
    illustrator: Illustrator = field(default_factory=Illustrator)

    def _columns(self) -> dict[str, Any]:
        shared = ("test_names", "calibration", "without_target", "origin", "illustrator")
        columns = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in shared}
        return {name: x for name, x in columns.items() if x is not None or name == "file"}

    def __len__(self) -> int:
        return np.size(self.label)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.label, dtype)

    def __getitem__(self, rows: Any) -> Self:
        columns = {name: values[rows] for name, values in self._columns().items()}
        return replace(self, **columns, without_target=self.without_target[:0])

    def to_frame(self) -> pd.DataFrame:
        """Give everything but the concept vectors, the single tests and any masks as a table.

        Returns
        -------
        DataFrame
        """
        columns = {
            name: np.atleast_1d(values)
            for name, values in self._columns().items()
            if name not in ("relevance", "tests", "box", "input_box", "mask")
        }
        if self.box is not None:
            columns |= dict(zip(BOX_COLUMNS, self.box.reshape(-1, 4).T, strict=True))
        frame = pd.DataFrame(columns).assign(calibration=self.calibration)
        return frame.drop(columns="file") if frame["file"].isna().all() else frame

    def to_csv(self, path: str | Path) -> None:
        """Write `to_frame` as a CSV file.

        Parameters
        ----------
        path : str or Path
        """
        write_csv(self.to_frame(), path, PREDICTIONS)

    def headline(self) -> str:
        """Sum up the verdicts in one line.

        Returns
        -------
        str
        """
        flagged = int(np.sum(self.is_outlier))
        share = flagged / max(len(self), 1)
        doubted = int(np.isin(self.mark, ("spurious", "mislabelled")).sum())
        line = (
            f"{flagged:,} of {len(self):,} predictions flagged ({share:.1%}), "
            f"with {self.calibration} calibration"
        )
        if outside := int(np.sum(self.outside_output >= 0)):
            line += f"; for {outside:,} the model's best output is none of the classes"
        if empty := len(self.without_target):
            line += f"; in {empty:,} sample(s) the model finds nothing to judge"
        if doubted:
            line += f"; {doubted:,} rest on prototypes marked spurious or mislabelled"
        return line

    def __repr__(self) -> str:
        shown = ["class_name", "confidence", "p_error", "prototype", "p_value", "is_outlier"]
        if self.value is not None:
            shown[1] = "value"
        table = self.to_frame()[shown if self.target is None else ["index", *shown]].round(3)
        return self.headline() + (f"\n{table.to_string(max_rows=10)}" if len(table) else "")

    def _repr_html_(self) -> str:
        table = self.to_frame().drop(columns="calibration").round(3)
        rows = table.to_html(max_rows=10, index=False)
        return f"<p>{self.headline()}</p>{self.illustrator(self)}{rows}"
