"""Changed views of images: for training, and to stand in for images a network has not seen."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def are_photos(x: Tensor) -> bool:
    """Say whether these are colour images that are smooth enough to survive resampling."""
    if not x.is_floating_point() or x.ndim != 4 or x.shape[1] != 3 or min(x.shape[2:]) < 32:
        return False
    x = x.float()
    return bool(x.diff(dim=3).square().mean() < 0.5 * x.var((2, 3)).mean())


def changed_view(x: Tensor, strength: float, generator: torch.Generator) -> Tensor:
    """Mirror images. At strength 1, also shrink by 1.4, turn by 15 degrees and shift by 7.5 %."""
    turn, *shift = (torch.randint(2, (3, len(x)), generator=generator) * 2.0 - 1) * strength
    return _warped(x, torch.tensor(1.4**strength), turn, shift, mirror=-1)


def random_view(x: Tensor, strength: float) -> Tensor:
    """Enlarge, turn and shift images: at strength 1 by up to 1.4, 15 degrees and 7.5 %."""
    zoom, turn, *shift = (torch.rand(4, len(x)) * 2 - 1) * strength
    return _warped(x, 1.4 ** -zoom.abs(), turn, shift, mirror=1)


def random_colours(x: Tensor) -> Tensor:
    """Change contrast, saturation and brightness at random, whatever the normalisation."""
    contrast, saturation, brightness = (torch.rand(3, len(x), 1, 1, 1).to(x.device) - 0.5) * 0.8
    spread, mean = torch.std_mean(x, (1, 2, 3), keepdim=True)
    colour = x - x.mean(1, keepdim=True)
    return x + contrast * (x - mean) + saturation * colour + brightness * spread


def _warped(x: Tensor, zoom: Tensor, turn: Tensor, shift: list[Tensor], mirror: int) -> Tensor:
    angle = turn * math.radians(15)
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    matrix = torch.stack(
        [mirror * cos, -sin, 0.15 * shift[0], mirror * sin, cos, 0.15 * shift[1]], 1
    )
    grid = functional.affine_grid(matrix.view(-1, 2, 3).to(x.device), list(x.shape), False)
    return functional.grid_sample(x.float(), grid, padding_mode="reflection", align_corners=False)
