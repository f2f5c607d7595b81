"""What a method computes for a batch, and what every metric reads."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from pcx.data.display import Display
from pcx.data.maps import unit_range

if TYPE_CHECKING:
    from pcx.interpretation.method import Method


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


@dataclass(frozen=True, eq=False)
class Explained:
    """A batch with its explanations, which every metric reads.

    Attributes
    ----------
    method : Method
        What made the explanations.
    inputs : Tensor of shape (samples, channels, height, width)
    labels : Tensor of shape (samples,)
        The predicted classes.
    units : Tensor of shape (samples, k)
        The weightiest units first.
    cells, scores : Tensor of shape (samples, k)
        The flat position of each unit's highest score, and that score.
    weights : Tensor of shape (samples, k)
        How much each unit speaks for the prediction. Zero marks an empty place.
    maps : Tensor of shape (samples, k, height, width)
        From 0 to 1.
    all_scores : Tensor of shape (samples, all units)
    display : Display
        Turns inputs into pixels, and back.
    """

    method: "Method"
    inputs: Tensor
    labels: Tensor
    units: Tensor
    cells: Tensor
    scores: Tensor
    weights: Tensor
    maps: Tensor
    all_scores: Tensor
    display: Display

    def __repr__(self) -> str:
        return f"Explained({type(self.method).__name__}, maps of shape {tuple(self.maps.shape)})"

    @cached_property
    def combined(self) -> Tensor:
        """The weighted sum of each sample's maps, `(samples, height, width)` from 0 to 1."""
        return unit_range((self.maps * self.weights[..., None, None]).sum(1))

    def targets(self, places: int) -> Targets:
        """Name the first units, so that `Method.maps` can draw them again.

        Parameters
        ----------
        places : int
            The number of units for each sample.

        Returns
        -------
        Targets
            The labels `(samples,)`, and the units and cells `(samples, places)`.
        """
        return Targets(self.labels, self.units[:, :places], self.cells[:, :places])
