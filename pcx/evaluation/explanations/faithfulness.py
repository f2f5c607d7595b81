"""Does a unit's score depend on the pixels that its map shows? Perturbation and deletion."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.integrate import trapezoid
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from pcx.data.maps import box_around
from pcx.errors import DataError
from pcx.interpretation import Explained

_CHANGES: dict[str, Callable[[Any], Any]] = {
    "brightness": partial(transforms.adjust_brightness, brightness_factor=0.3),
    "contrast": partial(transforms.adjust_contrast, contrast_factor=0.2),
    "saturation": partial(transforms.adjust_saturation, saturation_factor=0.3),
    "hue": partial(transforms.adjust_hue, hue_factor=0.2),
    "blur": partial(transforms.gaussian_blur, kernel_size=21, sigma=2.0),
}
PERTURBATIONS = (*_CHANGES, "distortion")


def as_image(pixels: Tensor) -> Any:
    if len(pixels) not in (1, 3):
        raise DataError(f"This needs grey or colour images, not {len(pixels)} channels.")
    return transforms.to_pil_image(pixels.byte())


def _probes(
    explained: Explained, sample: int, units: int
) -> Iterator[tuple[Tensor, Callable[[Tensor], Tensor]]]:
    """For a sample's first units: the map, and what share of the score other pixels keep."""
    for place in range(min(units, explained.units.shape[1])):
        unit, cell, score = (
            part[sample, place].item()
            for part in (explained.units, explained.cells, explained.scores)
        )
        if explained.weights[sample, place] > 0 and score > 0:

            def kept(
                pixels: Tensor, unit: Any = unit, cell: Any = cell, score: float = score
            ) -> Tensor:
                return (
                    explained.method.scores_at(explained.display.to_inputs(pixels), unit, cell)
                    / score
                )

            yield explained.maps[sample, place], kept


def perturbation(explained: Explained, units: int = 10) -> pd.DataFrame:
    """The share of a unit's score that is lost when the image is changed where the map is.

    A row for each sample, as the mean of its first `units`. For the columns ending in `_dual`, the
    image is changed everywhere else.
    """
    columns = [*PERTURBATIONS, *(f"{name}_dual" for name in PERTURBATIONS)]
    table = np.full((len(explained.inputs), len(columns)), np.nan)
    for sample, pixels in enumerate(explained.display.to_pixels(explained.inputs)):
        image, drops = as_image(pixels), []
        changed = [transforms.pil_to_tensor(change(image)).float() for change in _CHANGES.values()]
        for heat, kept in _probes(explained, sample, units):
            step = torch.stack([*changed, _distorted(pixels, heat)]) - pixels
            drops.append(1 - kept((pixels + torch.cat([heat * step, (1 - heat) * step])).round_()))
        if drops:
            table[sample] = torch.stack(drops).mean(0)
    return pd.DataFrame(table, columns=columns)


def _distorted(pixels: Tensor, heat: Tensor) -> Tensor:
    """Rows and then columns shifted by a wave, with five periods over the map's box."""
    side = max(part.stop - part.start for part in box_around(heat.numpy() > 0.3))
    for _ in range(2):
        height, width = pixels.shape[1:]
        shifts = (7 * np.sin(2 * np.pi * np.arange(height) * (5 / side))).astype(int)
        sources = torch.from_numpy((np.arange(width) - shifts[:, None]) % width)
        pixels = pixels.gather(2, sources.expand_as(pixels)).mT
    return pixels


def deletion(
    explained: Explained, units: int = 10, most: float = 0.02, fill: Tensor | None = None
) -> np.ndarray:
    """The mean share of a unit's score that is left as its map's top pixels go. Lower is better.

    In 20 steps, up to `most` of the image is filled with the input value `fill`; by default the
    batch's mean colour.
    """
    images = explained.display.to_pixels(explained.inputs)
    fill = explained.inputs.mean((0, 2, 3)) if fill is None else fill
    colour = explained.display.to_pixels(fill.view(-1, 1, 1))
    counts = (torch.arange(1, 21) / 20 * most * images[0, 0].numel()).round().view(-1, 1, 1, 1)
    areas = np.full(len(images), np.nan)
    for sample, pixels in enumerate(images):
        curves = []
        for heat, kept in _probes(explained, sample, units):
            ranks = heat.flatten().argsort(descending=True, stable=True).argsort().view_as(heat)
            curves.append([1.0, *kept(torch.where(ranks < counts, colour, pixels)).tolist()])
        if curves:
            areas[sample] = trapezoid(curves, dx=1 / 20).mean()
    return areas
