"""Finding out how a transform moves an image's pixels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from pcx.data.batches import main_input, split_batch
from pcx.data.cropping import Crop
from pcx.data.preprocessing import Preprocessing, as_preprocessing, describe
from pcx.data.seeding import borrowed_generators, seed_generators
from pcx.errors import DataError

# Wide and tall, large and small: a crop or a border shows in some, and so does a random step.
_SIZES = ((640, 427), (375, 500), (150, 100), (90, 200), (1500, 1100), (500, 375))
_LEAST_CORRELATION = 0.99


def crop_of(transform: Callable[..., Any] | None) -> Crop | None:
    """Give a transform's crop, or None if it only resizes. Refuse one that is neither."""
    if transform is None:
        return None
    if isinstance(transform, Preprocessing):
        return transform.crop
    with borrowed_generators():
        seed_generators(0)
        if all(_only_resizes(transform, size) for size in _SIZES):
            return None
        wide, tall = (as_preprocessing(transform, _pattern(size, 24)) for size in _SIZES[:2])
    if wide is None or wide != tall:
        raise DataError(
            f"pcx cannot tell where boxes and masks lie after a transform that does more than "
            f"resize: {describe(transform):.200}. Use a pcx.Preprocessing, or pass tensors."
        )
    return wide.crop


def _pattern(size: tuple[int, int], cells: int) -> Image.Image:
    noise = np.random.default_rng(0).integers(40, 216, (cells, cells), np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC).convert("RGB")


def _grey_input(transform: Callable[..., Any], image: Image.Image) -> np.ndarray:
    x = main_input(split_batch(transform(image))[0]).float()
    return x.reshape(-1, *x.shape[-2:]).mean(0).numpy()


def _only_resizes(transform: Callable[..., Any], size: tuple[int, int]) -> bool:
    """Compare with a resized copy, whatever the normalisation and the filter."""
    shape = _grey_input(transform, _pattern(size, 2)).shape
    image = _pattern(size, int(np.clip(min(*shape, *size) // 6, 2, 32)))
    result = _grey_input(transform, image)
    resized = np.asarray(image.convert("L").resize(result.shape[::-1], Image.Resampling.BILINEAR))
    return bool(np.corrcoef(result.ravel(), resized.ravel())[0, 1] > _LEAST_CORRELATION)
