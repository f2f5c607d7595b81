"""Numbers as outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from pcx.errors import DataError, PCXError
from pcx.model.tasks.protocol import BuiltIn, Targets, verdict_of_labels


@dataclass(frozen=True, eq=False)
class Regression(BuiltIn):
    """One target for each output: how far it lies above or below a reference value.

    The classes are ranges of each output. A concept's relevance is what it adds to the output
    beyond what it adds at the reference, and is positive if it leads away from that.

    Parameters
    ----------
    reference : float or list of float, optional
        One value for all outputs, or one for each. By default the mean training prediction.
    tolerance : float or list of float, optional
        How far a prediction may lie from its label and still count as right, for `p_error`. By
        default half the standard deviation of the training labels, gross outliers aside.
    ranges : int, default 4
        The number of ranges of each output. They hold about equally many training samples, and
        the reference is one of their borders.
    """

    name = "regression"

    reference: float | Sequence[float] | None = None
    tolerance: float | Sequence[float] | None = None
    ranges: int = 4
    references: np.ndarray | None = field(default=None, repr=False, kw_only=True)  # (outputs,)
    tolerances: np.ndarray | None = field(default=None, repr=False, kw_only=True)  # (outputs,)
    borders: np.ndarray | None = field(
        default=None, repr=False, kw_only=True
    )  # (outputs, ranges - 1)
    hit_odds: np.ndarray | None = field(
        default=None, repr=False, kw_only=True
    )  # for each class, the log-odds of being right
    # Of a table, for its heatmaps.
    column_means: np.ndarray | None = field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if not (isinstance(self.ranges, int) and 2 <= self.ranges <= 100):
            raise PCXError(f"ranges must be a whole number from 2 to 100, not {self.ranges!r}.")
        for name in ("reference", "tolerance"):
            if (given := getattr(self, name)) is not None:
                values = np.asarray(given)
                is_number = values.dtype.kind in "iuf" and values.ndim < 2
                if not (is_number and np.isfinite(values).all()):
                    raise PCXError(f"{name} must be a number or a list of them, not {given!r}.")
                object.__setattr__(self, name, values.astype(float).tolist())
        if self.tolerance is not None and np.min(self.tolerance) <= 0:
            raise PCXError(f"tolerance must be above 0, not {self.tolerance!r}.")

    def targets(self, outputs: Tensor, labels: Tensor | None) -> Targets:
        """List every output of every sample, with its range as the class."""
        assert self.references is not None and self.tolerances is not None
        assert self.borders is not None and self.hit_odds is not None
        sample, output = torch.ones_like(outputs).nonzero().T
        value = outputs[sample, output]
        borders = outputs.new_tensor(self.borders)[output]
        label = output * self.ranges + (value[:, None] >= borders).sum(1)
        references = outputs.new_tensor(self.references)[output]
        score = outputs.new_tensor(self.sides)[label] * (value - references)
        truth = None
        if labels is not None:
            error = (value - as_numbers(labels, outputs.shape[1]).to(value)[sample, output]).abs()
            is_right = error <= outputs.new_tensor(self.tolerances)[output]
            truth = verdict_of_labels(sample, label, score, is_right, ~error.isnan())
        log_odds = outputs.new_tensor(self.hit_odds)[label]
        return Targets(sample, label, score, truth=truth, log_odds=log_odds, value=value)

    @property
    def sides(self) -> np.ndarray:
        """For each class, 1 if its range lies above the reference and -1 if below."""
        assert self.references is not None and self.borders is not None
        starts = np.pad(self.borders, [(0, 0), (1, 0)], constant_values=-np.inf)
        return np.where(starts >= self.references[:, None], 1.0, -1.0).ravel()

    def range_names(self, outputs: Sequence[str]) -> list[str]:
        """Name each class by its output and its borders."""
        assert self.borders is not None
        names = []
        for output, borders in zip(outputs, self.borders, strict=True):
            texts = _told_apart(borders)
            between = [f"{low} to {high}" for low, high in pairwise(texts)]
            names += [f"{output} {x}" for x in (f"below {texts[0]}", *between, f"from {texts[-1]}")]
        return names


def as_numbers(labels: Tensor, outputs: int) -> Tensor:
    """The labels as (samples, outputs)."""
    numbers = labels.reshape(len(labels), -1)
    if numbers.shape[1] != outputs:
        raise DataError(
            f"The model has {outputs} output(s), but each sample has {numbers.shape[1]} label(s). "
            "Pass classes=[...] with the model output for each column of labels."
        )
    return numbers


def _told_apart(borders: np.ndarray) -> list[str]:
    """The borders with three digits, or as many more as it takes to tell them apart."""
    for digits in range(3, 10):
        texts = [f"{float(f'{border:.{digits}g}'):.10g}" for border in borders]
        if len(set(texts)) == len(set(borders)):
            break
    return texts
