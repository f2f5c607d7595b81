"""A Hugging Face image processor as a `Preprocessing`, checked against the processor itself."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from pcx.data.preprocessing import Preprocessing, from_timm_config
from pcx.errors import ModelError
from pcx.support.limits import MAX_SIDE

_PROBE_SIZES = ((413, 301), (290, 377))
_PANORAMA = (611, 190)  # its longer side meets a detector's limit
_TOLERANCE = 1.0  # grey levels of 255, on average: libraries round differently when they resize


def from_image_processor(processor: Any, *, may_crop: bool = True) -> Preprocessing:
    """Find the `Preprocessing` that gives what `processor` gives, or refuse.

    A detector or segmenter must see the whole image. If its processor crops and `may_crop` is
    False, the image is squashed to the size of the crop.
    """
    probes = [_probe(size) for size in _PROBE_SIZES]
    expected = [_run(processor, probe) for probe in probes]
    candidates: Iterable[Preprocessing] = ()
    if expected[0].shape == expected[1].shape and expected[0].shape[:-2] == (3,):
        candidates = _candidates(processor, (expected[0].shape[1], expected[0].shape[2]))
    elif not may_crop and expected[0].shape[:-2] == (3,):
        candidates = [_uncropped(processor)]
        probes.append(_probe(_PANORAMA))
        expected.append(_run(processor, probes[-1]))

    def error(candidate: Preprocessing) -> float:
        gaps = []
        for probe, pixels in zip(probes, expected, strict=True):
            found = candidate(probe)
            if found.shape != pixels.shape:
                return np.inf
            gaps.append((found - pixels).abs().mean((1, 2)).numpy() * candidate.std)
        return 255 * float(np.max(gaps))

    best = min(candidates, key=error, default=None)
    if best is None or error(best) > _TOLERANCE:
        raise ModelError(
            f"pcx cannot reproduce the preprocessing of this {type(processor).__name__}. Load the "
            "model with transformers, and give PCX the processor: preprocessing=lambda image: "
            'processor(image, return_tensors="pt")["pixel_values"][0].'
        )
    if may_crop or best.sizes_vary:
        return best
    return replace(best, resize=best.size, crop_mode="center")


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


def _uncropped(processor: Any) -> Preprocessing:
    colours = _colours(processor, (224, 224))
    sides = dict(getattr(processor, "size", None) or {})
    shorter, longest = sides.get("shortest_edge"), sides.get("longest_edge") or MAX_SIDE
    if not (shorter and getattr(processor, "do_resize", True)):
        return replace(colours, crop_mode="own")
    return replace(colours, size=(min(shorter, longest), longest), crop_mode="whole")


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
    plain = (_run(processor, Image.new("RGB", (64, 64), x)) for x in ("black", "white", "red"))
    black, white, red = (x[:, x.shape[1] // 2, x.shape[2] // 2].numpy() for x in plain)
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
