"""What one forward pass tells a method, and which of its units to draw."""

from typing import NamedTuple

import torch
from torch import Tensor


class Response(NamedTuple):
    """One forward pass. Each of `fields` is `(samples, units, height, width)`."""

    logits: Tensor  # of the data's classes
    layers: list[Tensor]
    fields: list[Tensor]

    def peaks(self) -> tuple[Tensor, Tensor]:
        """Find every unit's highest score and its cell, `(samples, units)`."""
        parts = [field.flatten(2).max(2) for field in self.fields]
        scores, cells = (torch.cat(part, 1) for part in zip(*parts, strict=True))
        return scores, cells

    def field(self, sample: int, unit: int) -> Tensor:
        """Give one unit's scores `(height, width)`. Units are numbered through all fields."""
        for field in self.fields:
            if unit < field.shape[1]:
                return field[sample, unit]
            unit -= field.shape[1]
        raise IndexError(unit)


class Targets(NamedTuple):
    """What to draw maps of: a class for each sample, and `(samples, k)` units at their cells."""

    labels: Tensor
    units: Tensor
    cells: Tensor
