"""Changed views of photographs, which stand in for photographs that a network has not seen."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def are_photos(x: Tensor) -> bool:
    """Colour images smooth enough to survive resampling, so that a view shows the same thing."""
    if not x.is_floating_point() or x.ndim != 4 or x.shape[1] != 3 or min(x.shape[2:]) < 32:
        return False
    x = x.float()
    return bool(x.diff(dim=3).square().mean() < 0.5 * x.var((2, 3)).mean())


def changed_view(x: Tensor, strength: float, generator: torch.Generator) -> Tensor:
    """Mirrored, and at strength 1 shrunk by 1.4, turned by 15 degrees and shifted by 7.5 %."""
    turn, *shift = (torch.randint(2, (3, len(x)), generator=generator) * 2.0 - 1) * strength
    zoom, angle = 1.4**strength, turn * math.radians(15)
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    matrix = torch.stack([-cos, -sin, 0.15 * shift[0], -sin, cos, 0.15 * shift[1]], 1)
    grid = functional.affine_grid(matrix.view(-1, 2, 3), list(x.shape), align_corners=False)
    return functional.grid_sample(
        x.float(), grid.to(x.device), padding_mode="reflection", align_corners=False
    )
