"""Layers whose tensors must be rearranged to have an axis of samples and one of concepts."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Arrangement:
    """How a module's tensor is recorded. Its axes keep their numbers."""

    def apply(self, tensor: Tensor, samples: int) -> Tensor:
        return tensor

    def undo(self, values: Tensor, original: Tensor) -> Tensor:
        """Give `values` the form of `original`, which may be that of a single sample."""
        return values


AS_RETURNED = Arrangement()


@dataclass(frozen=True)
class Frames(Arrangement):
    """Each sample has several frames, views or windows along `axis`. They become a last axis."""

    axis: int
    frames_first: bool  # whether the first frames of all samples come before the second ones

    @property
    def _frame_axis(self) -> int:
        return self.axis if self.frames_first else self.axis + 1

    def apply(self, tensor: Tensor, samples: int) -> Tensor:
        lengths = (-1, samples) if self.frames_first else (samples, -1)
        return tensor.unflatten(self.axis, lengths).movedim(self._frame_axis, -1)

    def undo(self, values: Tensor, original: Tensor) -> Tensor:
        return values.movedim(-1, self._frame_axis).flatten(self.axis, self.axis + 1)


@dataclass(frozen=True)
class States(Arrangement):
    """A final state `(layers * directions, samples, units)`, with its rows side by side."""

    start: int  # the rows that the model uses
    stop: int

    def apply(self, tensor: Tensor, samples: int) -> Tensor:
        return tensor[self.start : self.stop].transpose(0, 1).flatten(1)[None]

    def undo(self, values: Tensor, original: Tensor) -> Tensor:
        used = values[0].unflatten(1, (self.stop - self.start, -1)).transpose(0, 1)
        rows = original.expand(-1, values.shape[1], -1)
        return torch.cat([rows[: self.start], used, rows[self.stop :]])


@dataclass(frozen=True, eq=False)
class Reordered(Arrangement):
    """After the arrangement `first`, the samples lie in `rows` along `axis`."""

    first: Arrangement
    axis: int
    rows: Tensor

    def apply(self, tensor: Tensor, samples: int) -> Tensor:
        return self.first.apply(tensor, samples).index_select(self.axis, self.rows)

    def undo(self, values: Tensor, original: Tensor) -> Tensor:
        return self.first.undo(values.index_select(self.axis, self.rows.argsort()), original)


def used_states(state: Tensor, logits: Tensor) -> States:
    """Find the rows of a final state that the logits depend on."""
    weights = torch.linspace(1, 2, logits.shape[1]).to(logits).expand_as(logits)
    try:
        (gradient,) = torch.autograd.grad(logits, state, weights, retain_graph=True)
    except RuntimeError:  # cuDNN has no gradient for a recurrent layer in evaluation mode
        return States(0, len(state))
    rows = gradient.flatten(1).any(1).nonzero()[:, 0].tolist()
    return States(rows[0], rows[-1] + 1) if rows else States(0, len(state))
