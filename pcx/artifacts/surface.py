"""Colour, sharpness and edges of inputs (samples, channels, *positions). No network is needed.

The inputs must have been divided by the spread of the data's values.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

_MOST_CELLS = {1: 128, 2: 14, 3: 6}  # along each axis, by the number of axes
_MOST_CHANNELS = 8
_HUES, _CHROMAS, _LEVELS, _PALETTE_SIDE = 16, 7, 16, 112
_FINE_SIDE = 32
_QUANTILES = torch.tensor([0.0, 0.1, 0.5, 0.9, 1.0])
_RGB_TO_OPPONENT = torch.tensor([[1.0, -1.0, 0.0], [0.5, 0.5, -1.0], [1 / 3, 1 / 3, 1 / 3]])
_FLAT = 0.01  # smaller steps are about one grey level, and all count alike


def cells_of(positions: tuple[int, ...], smallest: int = 1) -> tuple[int, ...]:
    """A coarse grid over these positions, whose cells are at least `smallest` wide."""
    most = _MOST_CELLS[len(positions)]
    return tuple(max(1, min(most, size // smallest)) for size in positions)


def mean_in_cells(x: Tensor, cells: tuple[int, ...]) -> Tensor:
    if x.shape[2:] == cells:
        return x
    return getattr(functional, f"adaptive_avg_pool{len(cells)}d")(x, cells)


def _max_in_cells(x: Tensor, cells: tuple[int, ...]) -> Tensor:
    return getattr(functional, f"adaptive_max_pool{len(cells)}d")(x, cells)


def surface_map(x: Tensor, cells: tuple[int, ...]) -> Tensor:
    """Each cell's mean, highest and lowest values, then its first and second differences."""
    x = x[:, :: math.ceil(x.shape[1] / _MOST_CHANNELS)]
    parts = [mean_in_cells(x, cells), _max_in_cells(x, cells), -_max_in_cells(-x, cells)]
    grey = x.mean(1, keepdim=True)
    for axis in range(2, x.ndim):
        steps = grey
        for _ in range(2):
            steps = steps.diff(dim=axis) if steps.shape[axis] > 1 else 0 * steps
            parts.append((mean_in_cells(steps.abs(), cells) + _FLAT).log())
    return torch.cat(parts, 1)


def surface_summary(surface: Tensor, is_rgb: bool) -> Tensor:
    """Quantiles over the cells: a cast moves the darkest and brightest, and blur the sharpest."""
    values = surface.flatten(2)
    differences = values[:, -2 * (surface.ndim - 2) :]
    fineness = (differences[:, 1::2] - differences[:, ::2]).mean(1, keepdim=True)
    parts = [values, fineness]
    if is_rgb:
        parts.append(_RGB_TO_OPPONENT.to(values) @ values[:, :3])
    on_host = torch.cat(parts, 1).cpu()  # quantiles need float64, which some devices lack
    return on_host.quantile(_QUANTILES, dim=2).movedim(0, 2).flatten(1)


def edge_summary(x: Tensor) -> Tensor:
    """The colour of each outermost row and column, how even it is, and at which grey level."""
    parts = []
    for axis in range(2, x.ndim):
        for end in (0, -1):
            edge = x[:, :_MOST_CHANNELS].select(axis, end).unsqueeze(-1).flatten(2)
            spread = edge.std(2, correction=0).mean(1, keepdim=True)
            levels = functional.one_hot((3 * edge.mean(1)).floor().long() % _LEVELS, _LEVELS)
            parts += [edge.mean(2), (spread + _FLAT).log(), levels.float().mean(1) ** 4]
    return torch.cat(parts, 1)


def fine_layout(x: Tensor) -> Tensor:
    """A small grey copy without its broad shapes, in which a faint mark in one place stands out."""
    small = mean_in_cells(x.mean(1, keepdim=True), tuple(min(_FINE_SIDE, n) for n in x.shape[2:]))
    detail = small - functional.avg_pool2d(small, 3, 1, 1, count_include_pad=False)
    return (4 * detail).tanh().flatten(1)


def palette_map(x: Tensor, cells: tuple[int, ...]) -> Tensor:
    """For RGB images, the share of each cell that has each hue and chroma."""
    step = math.ceil(max(x.shape[2:]) / _PALETTE_SIDE)
    pixels = x[:, :, ::step, ::step]
    red, green, blue = pixels.unbind(1)
    red_green, yellow_blue = red - green, (red + green) / 2 - blue
    hue = (torch.atan2(red_green, yellow_blue) / (2 * math.pi) + 0.5) * _HUES
    chroma = 2 * (red_green.square() + yellow_blue.square()).sqrt()
    colour = hue.long().clamp(0, _HUES - 1) * _CHROMAS + chroma.long().clamp(0, _CHROMAS - 1)
    rows, columns = (
        torch.arange(size, device=x.device) * count // size
        for size, count in zip(pixels.shape[2:], cells, strict=True)
    )
    bins = (colour * cells[0] + rows[:, None]) * cells[1] + columns
    counts = x.new_zeros(len(x), _HUES * _CHROMAS * math.prod(cells))
    counts.scatter_add_(1, bins.flatten(1), torch.ones_like(hue).flatten(1))
    return counts.view(len(x), -1, *cells) * (math.prod(cells) / hue[0].numel())


def palette_summary(palette: Tensor) -> Tensor:
    """The logarithm of each colour's share of the image, so that a few pixels count."""
    return (palette.mean((2, 3)) + 0.001).log()
