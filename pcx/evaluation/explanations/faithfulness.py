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
    """Turn pixels `(channels, height, width)` from 0 to 255 into a Pillow image."""
    if len(pixels) not in (1, 3):
        raise DataError(f"This needs grey or colour images, not {len(pixels)} channels.")
    return transforms.to_pil_image(pixels.byte())


def _probes(
    explained: Explained, sample: int, units: int
) -> Iterator[tuple[Tensor, Callable[[Tensor], Tensor]]]:
    """Yield the maps of a sample's first units, each with `_share_kept` for its unit."""
    for place in range(min(units, explained.units.shape[1])):
        unit = int(explained.units[sample, place])
        cell = int(explained.cells[sample, place])
        score = explained.scores[sample, place].item()
        if explained.weights[sample, place] > 0 and score > 0:
            yield explained.maps[sample, place], partial(_share_kept, explained, unit, cell, score)


def _share_kept(explained: Explained, unit: int, cell: int, score: float, pixels: Tensor) -> Tensor:
    """Compute the share of a unit's `score` that is left in each of some changed images."""
    inputs = explained.display.to_inputs(pixels)
    return explained.method.scores_at(inputs, unit, cell) / score


def perturbation(explained: Explained, units: int = 10) -> pd.DataFrame:
    """Measure how much of a unit's score is lost when the image is changed where its map is.

    Parameters
    ----------
    explained : Explained
        A batch of grey or colour images with their explanations.
    units : int, default=10
        The number of each sample's weightiest units to average over.

    Returns
    -------
    DataFrame of shape (n_samples, 12)
        The share that is lost to `brightness`, `contrast`, `saturation`, `hue`, `blur` and
        `distortion`; higher is better. For the columns ending in `_dual`, the image is changed
        everywhere else, and lower is better. A sample without active units has NaN.
    """
    columns = [*PERTURBATIONS, *(f"{name}_dual" for name in PERTURBATIONS)]
    table = np.full((len(explained.inputs), len(columns)), np.nan)
    for sample, pixels in enumerate(explained.display.to_pixels(explained.inputs)):
        image = as_image(pixels)
        drops = []
        changed = [transforms.pil_to_tensor(change(image)).float() for change in _CHANGES.values()]
        for heat, kept in _probes(explained, sample, units):
            step = torch.stack([*changed, _distorted(pixels, heat)]) - pixels
            perturbed = pixels + torch.cat([heat * step, (1 - heat) * step])
            drops.append(1 - kept(perturbed.round_()))
        if drops:
            table[sample] = torch.stack(drops).mean(0)
    return pd.DataFrame(table, columns=columns)


def _distorted(pixels: Tensor, heat: Tensor) -> Tensor:
    """Shift rows and then columns by a wave that has five periods over the map's box."""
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
    """Measure how much of a unit's score is left as the top pixels of its map are deleted.

    Parameters
    ----------
    explained : Explained
        A batch of images with their explanations.
    units : int, default=10
        The number of each sample's weightiest units to average over.
    most : float, default=0.02
        The share of the image that is deleted by the last of 20 steps.
    fill : Tensor of shape (channels,), default=None
        The input value that replaces deleted pixels; by default the batch's mean colour.

    Returns
    -------
    ndarray of shape (n_samples,)
        The area under the deletion curve, which starts at 1. Lower is better. A sample without
        active units has NaN.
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
