"""Boxes and masks on grids."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pcx.data.rows import MASK_SIDE


def packed(masks: Tensor) -> np.ndarray:
    """Masks of shape (rows, height, width) on a small grid, with eight cells in each byte."""
    cells = functional.interpolate(masks[:, None].float().cpu(), (MASK_SIDE,) * 2, mode="area")
    return np.packbits(cells.flatten(1).numpy() >= 0.5, axis=1)


def coverage(boxes: Tensor, masks: Tensor | None, shape: Sequence[int]) -> Tensor:
    """The share of each cell of a grid that each mask, or else each box, covers."""
    if masks is not None:
        return functional.interpolate(masks[:, None].float(), tuple(shape), mode="area")[:, 0]
    covered = []
    for side, (start, stop) in zip(shape, (boxes.T[1::2], boxes.T[0::2]), strict=True):
        cells = torch.arange(side, device=boxes.device)
        ends = (side * stop[:, None] - cells).clamp(0, 1)
        covered.append(ends - (side * start[:, None] - cells).clamp(0, 1))
    return covered[0][:, :, None] * covered[1][:, None]
