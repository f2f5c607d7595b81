"""Random views of images, for training."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def random_view(x: Tensor, strength: float) -> Tensor:
    """Enlarge, turn and shift images: at strength 1 by up to 1.4, 15 degrees and 7.5 %."""
    zoom, turn, *shift = (torch.rand(4, len(x)) * 2 - 1) * strength
    return _warped(x, 1.4 ** -zoom.abs(), turn, shift)


def random_colours(x: Tensor) -> Tensor:
    """Change contrast, saturation and brightness at random, whatever the normalisation."""
    contrast, saturation, brightness = (torch.rand(3, len(x), 1, 1, 1).to(x.device) - 0.5) * 0.8
    spread, mean = torch.std_mean(x, (1, 2, 3), keepdim=True)
    colour = x - x.mean(1, keepdim=True)
    return x + contrast * (x - mean) + saturation * colour + brightness * spread


def _warped(x: Tensor, zoom: Tensor, turn: Tensor, shift: list[Tensor]) -> Tensor:
    angle = turn * math.radians(15)
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    matrix = torch.stack([cos, -sin, 0.15 * shift[0], sin, cos, 0.15 * shift[1]], 1)
    grid = functional.affine_grid(matrix.view(-1, 2, 3).to(x.device), list(x.shape), False)
    return functional.grid_sample(x.float(), grid, padding_mode="reflection", align_corners=False)
