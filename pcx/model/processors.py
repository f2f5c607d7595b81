"""A Hugging Face image processor as a `Preprocessing`, checked against the processor itself."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from pcx.data.preprocessing import Preprocessing, from_timm_config
from pcx.errors import ModelError

_PROBE_SIZES = ((413, 301), (290, 377))
_TOLERANCE = 1.0  # grey levels of 255, on average: libraries round differently when they resize


def from_image_processor(processor: Any) -> Preprocessing:
    """Find the `Preprocessing` that gives what `processor` gives, or refuse."""
    probes = [_probe(size) for size in _PROBE_SIZES]
    expected = [_run(processor, probe) for probe in probes]

    def error(candidate: Preprocessing) -> float:
        gaps = [
            (candidate(probe) - pixels).abs().mean((1, 2)).numpy() * candidate.std
            for probe, pixels in zip(probes, expected, strict=True)
        ]
        return 255 * float(np.max(gaps))

    best = None
    if expected[0].shape == expected[1].shape and expected[0].shape[:-2] == (3,):
        size = (expected[0].shape[1], expected[0].shape[2])
        best = min(_candidates(processor, size), key=error, default=None)
    if best is None or error(best) > _TOLERANCE:
        raise ModelError(
            f"pcx cannot reproduce the preprocessing of this {type(processor).__name__}. Load the "
            "model with transformers, and give PCX the processor: preprocessing=lambda image: "
            'processor(image, return_tensors="pt")["pixel_values"][0].'
        )
    return best


def _probe(size: tuple[int, int]) -> Image.Image:
    """Make blotches of colour, in which a shift by one pixel shows."""
    noise = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


def _run(processor: Any, image: Image.Image) -> Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0].float()


def _candidates(processor: Any, size: tuple[int, int]) -> Iterator[Preprocessing]:
    """Yield what the settings could mean. Each family of models reads them in its own way."""
    if hasattr(processor, "data_config"):  # a wrapped model of timm
        yield from_timm_config(processor.data_config)
        return
    colours = _colours(processor, size)
    for resize in _resizes(processor, size):
        modes = ("center", "floor") if isinstance(resize, tuple) else ("floor", "first")
        for mode in modes:
            yield replace(colours, resize=resize, crop_mode=mode)


def _resizes(processor: Any, size: tuple[int, int]) -> Iterator[int | tuple[int, int]]:
    sides = dict(getattr(processor, "size", None) or {})
    crop_share = getattr(processor, "crop_pct", None) or 1
    shorter = sides.get("shortest_edge")
    if shorter:
        yield from (shorter, int(shorter / crop_share), int(256 / 224 * shorter))  # last: LeViT
    elif sides.get("height") and sides.get("width"):
        height, width = sides["height"], sides["width"]
        yield (height, width)
        yield from ((int(height / crop_share), int(width / crop_share)), int(height / crop_share))
    yield size
    crop_size = dict(getattr(processor, "crop_size", None) or {})
    if crop_size.get("height"):
        yield crop_size["height"]  # Perceiver


def _colours(processor: Any, size: tuple[int, int]) -> Preprocessing:
    """Measure the normalisation and the order of the channels on plain colours."""
    black, white, red = (
        _run(processor, Image.new("RGB", (64, 64), colour))[:, size[0] // 2, size[1] // 2].numpy()
        for colour in ("black", "white", "red")
    )
    measured = np.array([-black, np.ones(3)]) / (white - black)
    mean: tuple[float, ...] = (0, 0, 0)
    std: tuple[float, ...] = (1, 1, 1)
    if getattr(processor, "do_normalize", False):
        declared = processor.image_mean, processor.image_std
        mean, std = (tuple(np.broadcast_to(values, 3).tolist()) for values in declared)
    if not np.allclose(measured, [mean, std], rtol=1e-4, atol=1e-6):
        mean, std = (tuple(float(f"{value:.6g}") for value in row) for row in measured)
    interpolation = Image.Resampling(int(getattr(processor, "resample", 2))).name.lower()
    is_bgr = bool(red[2] - black[2] > red[0] - black[0])
    return Preprocessing(size, None, mean, std, interpolation, bgr=is_bgr)
