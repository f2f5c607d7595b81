"""Boxes and masks, as a store keeps them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pcx.data.rows import MASK_SIDE


def packed(masks: Tensor) -> np.ndarray:
    """Masks of shape (rows, height, width) on a small grid, with eight cells in each byte."""
    cells = functional.interpolate(masks[:, None].float().cpu(), (MASK_SIDE,) * 2, mode="area")
    return np.packbits(cells.flatten(1).numpy() >= 0.5, axis=1)


def pixels_of(box: np.ndarray, mask: np.ndarray | None, shape: tuple[int, ...]) -> Tensor:
    """Which pixels of an input of this height and width belong to a target."""
    if mask is not None:
        cells = torch.tensor(mask)[None, None].float()
        return functional.interpolate(cells, shape, mode="bilinear")[0, 0] >= 0.5
    y, x = ((torch.arange(side) + 0.5) / side for side in shape)
    left, top, right, bottom = box.tolist()
    return ((y >= top) & (y <= bottom))[:, None] & (x >= left) & (x <= right)
