"""What `predict` returns."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from pcx.support.tables import write_csv


@dataclass(frozen=True, repr=False, eq=False)
class Prediction:
    """One row for each sample, in data set order. Index it like an array.

    Attributes
    ----------
    index : the sample's data set index
    file : its image file, or None
    label, class_name : the predicted class, in the data's labels
    prototype : the nearest of that class's prototypes; -1 if it has none
    prototype_name, mark : what the user has called that prototype, and their verdict on it
    log_likelihood : under that class's mixture; higher is more normal
    outlier_score : higher is stranger; comparable between classes
    p_value : the share of ordinary samples that are at least as strange
    is_outlier : whether `p_value` is at most the false-alarm rate
    reason : why an outlier is one; empty otherwise
    relevance : the concept vectors, `(samples, concepts)`
    calibration : what the p-values rest on: "held-out", or "cross-fitted" and how
    """

    index: np.ndarray
    file: np.ndarray
    label: np.ndarray
    class_name: np.ndarray
    prototype: np.ndarray
    prototype_name: np.ndarray
    mark: np.ndarray
    log_likelihood: np.ndarray
    outlier_score: np.ndarray
    p_value: np.ndarray
    is_outlier: np.ndarray
    reason: np.ndarray
    relevance: np.ndarray
    calibration: str

    def _columns(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "calibration"}

    def __len__(self) -> int:
        return np.size(self.label)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, **{name: values[rows] for name, values in self._columns().items()})

    def to_frame(self) -> pd.DataFrame:
        """Everything but the concept vectors."""
        columns = {k: np.atleast_1d(v) for k, v in self._columns().items() if k != "relevance"}
        frame = pd.DataFrame(columns).assign(calibration=self.calibration)
        return frame.drop(columns="file") if frame["file"].isna().all() else frame

    def to_csv(self, path: str | Path) -> None:
        write_csv(self.to_frame(), path)

    def headline(self) -> str:
        flagged = int(np.sum(self.is_outlier))
        share = flagged / max(len(self), 1)
        doubted = int(np.isin(self.mark, ("spurious", "mislabelled")).sum())
        marked = f"; {doubted:,} rest on prototypes marked spurious or mislabelled" * bool(doubted)
        return (
            f"{flagged:,} of {len(self):,} predictions flagged ({share:.1%}), "
            f"with {self.calibration} calibration{marked}"
        )

    def __repr__(self) -> str:
        shown = ["class_name", "prototype", "outlier_score", "p_value", "is_outlier"]
        return f"{self.headline()}\n{self.to_frame()[shown].round(3).to_string(max_rows=10)}"

    def _repr_html_(self) -> str:
        table = self.to_frame().drop(columns="calibration").round(3)
        return f"<p>{self.headline()}</p>{table.to_html(max_rows=10, index=False)}"
