"""Where in the input a layer's positions lie."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pcx.data.batches import Inputs, main_input, map_tensors, take
from pcx.relevance.engine import Engine
from pcx.relevance.layers import Layer

_MOST_EXTRA_TOKENS = 8
_CLEARLY_MORE = 1.1


class Grid(NamedTuple):
    """A layer's flat positions: `skipped` tokens without a place, then a map of this `shape`."""

    skipped: int
    shape: tuple[int, ...]

    def maps(self, values: Tensor) -> Tensor:
        """Unfold the last axis."""
        return values[..., self.skipped :].unflatten(-1, self.shape)


def input_positions(engine: Engine, inputs: Inputs) -> tuple[int, ...]:
    """The shape of one sample without its channels, which is the shape of a heatmap."""
    shape, axis = list(main_input(inputs).shape), engine.network.input_axis
    if axis is not None and len(shape) > 2:
        del shape[axis]
    return tuple(shape[1:])


def grid_of(positions: tuple[int, ...], of_input: tuple[int, ...]) -> Grid | None:
    """Lay a layer's positions over those of the input, if their shapes allow it."""
    if math.prod(positions) == 1:
        return None
    if len(positions) == len(of_input):
        return Grid(0, positions)
    if (len(positions), len(of_input)) == (1, 2):  # patches, after any class and register tokens
        for stride in (32, 16, 8, 64):  # a convolutional map that has been flattened
            height, width = (math.ceil(side / stride) for side in of_input)
            if height * width == positions[0] and height != width:
                return Grid(0, (height, width))
        ratio = of_input[1] / of_input[0]
        for skipped in range(min(_MOST_EXTRA_TOKENS + 1, positions[0] - 1)):
            rows = round(math.sqrt((positions[0] - skipped) / ratio))
            if rows * round(rows * ratio) == positions[0] - skipped:
                return Grid(skipped, (rows, round(rows * ratio)))
    return None


def follows_input(engine: Engine, layer: Layer, inputs: Inputs) -> bool:
    """Whether a change at the start of each input axis shows at the start of the grid's.

    Shapes alone would mislead where a model transposes, mirrors or reorders its positions.
    """
    of_input = input_positions(engine, inputs)
    copies = map_tensors(take(inputs, [0] * (1 + len(of_input))), torch.clone)
    x, channel_axis = main_input(copies), engine.network.input_axis
    is_tokens = not x.is_floating_point() and x.ndim == 2
    if not is_tokens:
        axes = [a for a in range(1, x.ndim) if x.ndim == 2 or a != (channel_axis or 0) % x.ndim]
        draws = torch.rand(x[0].shape, generator=torch.Generator().manual_seed(0)).to(x.device)
        noise = torch.where(draws < 0.5, x.min(), x.max())
        for sample, axis in enumerate(axes, 1):
            start = (slice(None),) * (axis - 1) + (slice(max(1, x.shape[axis] // 3)),)
            x[sample][start] = noise[start]
    recorded = layer.concepts_first(engine.forward(copies, [layer]).recorded[layer.site].detach())
    grid = grid_of(tuple(recorded.shape[2:]), of_input)
    if grid is None or is_tokens:
        return grid is not None and grid.shape == of_input
    changes = grid.maps((recorded[1:] - recorded[0]).float().norm(dim=1).flatten(1))
    for axis, change in enumerate(changes):
        along, half = change.movedim(axis, 0), change.shape[axis] // 2
        if half and not along[:half].mean() > _CLEARLY_MORE * along[-half:].mean():
            return False
    return True


def resized(maps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate maps of shape (count, *grid) to (count, *shape)."""
    values = torch.tensor(maps, dtype=torch.float32)[None]
    if maps.shape[1:] == tuple(shape):
        return values[0].numpy()
    is_smaller = math.prod(shape) < math.prod(maps.shape[1:])
    mode = "area" if is_smaller else ("linear", "bilinear", "trilinear")[len(shape) - 1]
    return functional.interpolate(values, tuple(shape), mode=mode)[0].numpy()
