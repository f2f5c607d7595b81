"""Ordinary samples to compare new ones with, and the check that they were held out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pcx.data.labels import NO_LABEL, as_array
from pcx.data.rows import Rows
from pcx.errors import DataError

_CHECKED_ROWS, _CANDIDATES = 500, 16
_STRAY_COPIES = 0.02  # so small a share hardly changes the false-alarm rate


@dataclass(frozen=True)
class Reference:
    """How ordinary samples have fared: the held-out ones, or else the training samples."""

    label: np.ndarray  # predicted
    prototype: np.ndarray
    tests: np.ndarray


def checked_groups(groups: Any, indices: np.ndarray, size: int | None = None) -> np.ndarray | None:
    """A number for the group of each of `size` samples, of which those at `indices` are used."""
    if groups is None:
        return None
    values, size = as_array(groups), size or int(indices.max()) + 1
    if values.shape != (size,):
        raise DataError(f"groups needs one value for each of {size} samples, not {values.shape}.")
    numbers = pd.factorize(values)[0]
    if (numbers[indices] < 0).any():
        raise DataError("Some samples have no group. Give each of those a group of its own.")
    if len(np.unique(numbers[indices])) < 2:
        raise DataError("All samples are in one group, so none can be held out. Leave groups out.")
    return numbers


def errors_of(rows: Rows) -> np.ndarray:
    """For each row 1 if its label says that the prediction is wrong, 0 if right, or else NaN."""
    labels = rows.table.labels[rows.positions]
    return np.where(labels == NO_LABEL, np.nan, labels != rows.prediction)


def require_held_out(rows: Rows, training: Rows) -> None:
    """Refuse rows that are training samples, in whatever order or form they come."""
    copies = _share_of_copies(_some(rows), training) if len(rows) else 0.0
    if copies <= _STRAY_COPIES:
        return
    # In data with few different values, new samples repeat training samples as these do each other.
    repeats = _share_of_copies(_some(training), training, but_itself=True)
    if copies > min(0.9, _STRAY_COPIES + 1.5 * repeats):
        raise DataError(
            f"{copies:.0%} of these are training samples, which fare better than new ones. "
            "Pass samples that were held out from the model and from fit."
        )


def _some(rows: Rows) -> Rows:
    return rows[np.sort(np.random.default_rng(0).permutation(len(rows))[:_CHECKED_ROWS])]


def _share_of_copies(rows: Rows, training: Rows, but_itself: bool = False) -> float:
    """A copy has the evidence of its original, so only those nearest in that are compared."""
    evidence = training.evidence
    order = np.argsort(evidence, kind="stable")
    places = evidence[order].searchsorted(rows.evidence)
    window = places[:, None] + np.arange(_CANDIDATES) - _CANDIDATES // 2
    by_input = bool(rows.depth_names and training.depth_names)
    copies = 0
    for row, signature, total, candidates in zip(
        rows.positions,
        _signatures(rows, by_input),
        rows.evidence,
        window.clip(0, len(order) - 1),
        strict=True,
    ):
        near = order[np.unique(candidates)]
        near = near[np.isclose(evidence[near], total, rtol=1e-4, atol=1e-6)]
        if but_itself:
            near = near[training.positions[near] != row]
        if len(near):
            distances = np.abs(_signatures(training[near], by_input) - signature).sum(1)
            copies += int(distances.min() < 1e-3)
    return copies / len(rows)


def _signatures(rows: Rows, by_input: bool) -> np.ndarray:
    """Saturated units give different inputs the same relevance, so their statistics count too."""
    if not by_input:
        return rows.relevance
    return np.column_stack([rows.relevance, np.arcsinh(rows.column("statistics"))])
