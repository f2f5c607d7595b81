"""Do maps lie on the object? Pointing games and coverage."""

from typing import Any, Literal

import numpy as np
from torch import Tensor

from pcx.errors import DataError, PCXError

Threshold = Literal["otsu", "mean", "quantile"] | float


def pointing_game(maps: Any, masks: Any, kind: str = "energy", share: float = 0.1) -> np.ndarray:
    """One score in 0 to 1 for each of `maps` `(samples, height, width)`, against its mask.

    "energy" is the share of the map's sum that lies in the mask, "mask" that of its top `share` of
    pixels, and "peak" that of its highest pixels. A map that points nowhere scores 0. For "mask",
    as in CaBRNet, so does one whose highest value fills more than `share` of it.
    """
    if kind not in ("energy", "mask", "peak"):
        raise PCXError(f"kind must be 'energy', 'mask' or 'peak', not {kind!r}.")
    if not 0 < share < 1:
        raise PCXError(f"share must lie between 0 and 1, not {share!r}.")
    values, inside = _flat(maps, masks)
    if kind == "energy" and (values < 0).any():
        raise DataError(
            "The energy game needs maps without negative values. Pass their positive part, "
            "maps.clip(0), or abs(maps)."
        )
    if kind == "mask":
        rank = int(values.shape[1] * (1 - share))
        values = values > np.partition(values, rank, axis=1)[:, [rank]]
    elif kind == "peak":
        values = (values == values.max(1, keepdims=True)) & (values > values.min(1, keepdims=True))
    return _ratio((values * inside).sum(1), values.sum(1))


def coverage(
    maps: Any, masks: Any, threshold: Threshold = "otsu", share: float = 0.1
) -> np.ndarray:
    """The intersection over union of each mask with its map above a threshold.

    That is Otsu's, the map's "mean", the "quantile" that leaves `share` of the pixels, or a number
    on the map's own range from 0 to 1.
    """
    values, inside = _flat(maps, masks)
    chosen = selected(values, threshold, share)
    return _ratio((chosen & inside).sum(1), (chosen | inside).sum(1))


def selected(values: np.ndarray, threshold: Threshold, share: float = 0.1) -> np.ndarray:
    """Which of `values` `(samples, pixels)` lie above the threshold."""
    values = values - values.min(1, keepdims=True)
    values = _ratio(values, values.max(1, keepdims=True))
    if threshold == "otsu":
        levels = (values * 255).round().astype(int)
        return levels > np.array([_otsu(row) for row in levels], int)[:, None]
    if threshold == "mean":
        return values > values.mean(1, keepdims=True)
    if threshold == "quantile":
        return (values >= np.quantile(values, 1 - share, axis=1, keepdims=True)) & (values > 0)
    if isinstance(threshold, str) or not 0 <= threshold < 1:
        raise PCXError(
            f"threshold must be 'otsu', 'mean', 'quantile' or from 0 to below 1, not {threshold!r}."
        )
    return values > threshold


def _otsu(levels: np.ndarray) -> int:
    """The level that splits the others with the most variance between the two sides."""
    shares = np.bincount(levels, minlength=256) / len(levels)
    below, sums = shares.cumsum()[:-1], (shares * np.arange(256)).cumsum()
    return int(_ratio((sums[-1] * below - sums[:-1]) ** 2, below * (1 - below)).argmax())


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.zeros(part.shape), where=whole > 0)


def _flat(maps: Any, masks: Any) -> tuple[np.ndarray, np.ndarray]:
    maps, masks = _images(maps, "maps"), _images(masks, "masks")
    if maps.shape != masks.shape:
        raise DataError(
            f"The maps have the shape {maps.shape}, and the masks {masks.shape}. Resize and crop "
            "the masks as the images were."
        )
    if masks.size and (masks.min() < 0 or 0 < masks.min() < masks.max()):
        raise DataError("Masks must be 0 outside the object. For a trimap, pass trimap != 2.")
    shape = len(maps), maps.shape[1] * maps.shape[2]
    return maps.reshape(shape), masks.reshape(shape) > 0


def _images(given: Any, name: str) -> np.ndarray:
    try:
        values = np.asarray(
            given.detach().cpu().double() if isinstance(given, Tensor) else given, float
        )
    except ValueError as error:
        raise DataError(f"The {name} must be numbers, and all of one size.") from error
    values = values[:, 0] if values.ndim == 4 and values.shape[1] == 1 else values
    values = values[None] if values.ndim == 2 else values
    if values.ndim != 3:
        raise DataError(
            f"The {name} need the shape (samples, height, width), not {values.shape}. Sum any "
            "channels first."
        )
    if not np.isfinite(values).all():
        raise DataError(f"The {name} hold NaN or infinite values. Check how they were made.")
    return values
