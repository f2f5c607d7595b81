"""Maps that say where in an image something is. The last two axes are height and width."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor
from torch.nn import functional


def unit_range(maps: Tensor) -> Tensor:
    """Scale each map to the range from 0 to 1. A constant map becomes zero."""
    maps = maps - maps.amin((-2, -1), keepdim=True)
    return maps / maps.amax((-2, -1), keepdim=True).clamp_min(torch.finfo(maps.dtype).tiny)


def resized(maps: Tensor, size: Sequence[int], mode: str = "bicubic") -> Tensor:
    if tuple(maps.shape[-2:]) == tuple(size):
        return maps
    flat = functional.interpolate(maps.reshape(-1, 1, *maps.shape[-2:]), tuple(size), mode=mode)
    return flat.view(*maps.shape[:-2], *size)


def blurred(maps: Tensor, sigma: float, mode: str = "reflect") -> Tensor:
    """Apply SciPy's Gaussian filter, as two matrix products."""
    down, across = (
        torch.from_numpy(gaussian_filter1d(np.eye(side), sigma, axis=0, mode=mode)).to(maps)
        for side in maps.shape[-2:]
    )
    return down @ maps @ across.T


def smoothed_maps(maps: Tensor, mode: str = "reflect") -> Tensor:
    """Blur maps of single pixels by 5 pixels in 224, and scale them to the range from 0 to 1."""
    return unit_range(blurred(maps, 5 / 224 * max(maps.shape[-2:]), mode))


def random_maps(shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
    """Draw blurred noise. The blur wraps around, or the peaks would gather at the edges."""
    return smoothed_maps(torch.rand(*shape, generator=generator), "wrap")


def box_around(mask: np.ndarray) -> tuple[slice, slice]:
    """Find the rows and columns that enclose a mask. An empty mask gives the whole image."""
    if not mask.any():
        mask = np.ones_like(mask)
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def top_box(heat: np.ndarray, share: float = 0.05) -> tuple[slice, slice]:
    """Find the box around this share of the largest values."""
    return box_around((heat >= np.quantile(heat, 1 - share)) & (heat > heat.min()))
