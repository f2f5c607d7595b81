"""Do maps lie on the object? Pointing games and coverage."""

from typing import Any, Literal

import numpy as np

from pcx.errors import DataError, PCXError
from pcx.support.devices import host_array

Threshold = Literal["otsu", "mean", "quantile"] | float


def pointing_game(maps: Any, masks: Any, kind: str = "energy", share: float = 0.1) -> np.ndarray:
    """Measure how much of each map points at the object.

    Parameters
    ----------
    maps : array-like of shape (n_samples, height, width)
        The heatmaps. For "energy", they must not be negative.
    masks : array-like of shape (n_samples, height, width)
        The objects, with 0 outside them.
    kind : {"energy", "mask", "peak"}, default="energy"
        What should lie in the mask: the map's sum, its top `share` of pixels, or its highest
        pixels.
    share : float, default=0.1
        For "mask", the share of pixels that count as the map's top.

    Returns
    -------
    ndarray of shape (n_samples,)
        The part that lies in the mask, from 0 to 1. A map that points nowhere scores 0. For
        "mask", as in CaBRNet, so does one whose highest value fills more than `share` of it.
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
    """Measure how well each map, above a threshold, covers the object.

    Parameters
    ----------
    maps : array-like of shape (n_samples, height, width)
        The heatmaps.
    masks : array-like of shape (n_samples, height, width)
        The objects, with 0 outside them.
    threshold : {"otsu", "mean", "quantile"} or float, default="otsu"
        Otsu's threshold, the map's mean, the quantile that leaves `share` of the pixels, or a
        number from 0 (the map's lowest value) to below 1 (its highest).
    share : float, default=0.1
        For "quantile", the share of pixels to keep.

    Returns
    -------
    ndarray of shape (n_samples,)
        The intersection over union of the kept pixels and the mask, from 0 to 1.
    """
    values, inside = _flat(maps, masks)
    chosen = selected(values, threshold, share)
    return _ratio((chosen & inside).sum(1), (chosen | inside).sum(1))


def selected(values: np.ndarray, threshold: Threshold, share: float = 0.1) -> np.ndarray:
    """Return a mask of the `values` `(samples, pixels)` that lie above the threshold."""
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
    """Find the level that splits the others with the most variance between the two sides."""
    shares = np.bincount(levels, minlength=256) / len(levels)
    below = shares.cumsum()[:-1]
    sums = (shares * np.arange(256)).cumsum()
    variances = _ratio((sums[-1] * below - sums[:-1]) ** 2, below * (1 - below))
    return int(variances.argmax())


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
        values = np.asarray(host_array(given), float)
    except ValueError as error:
        raise DataError(f"The {name} must be numbers, and all of one size.") from error
    if values.ndim == 4 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2:
        values = values[None]
    if values.ndim != 3:
        raise DataError(
            f"The {name} need the shape (samples, height, width), not {values.shape}. Sum any "
            "channels first."
        )
    if not np.isfinite(values).all():
        raise DataError(f"The {name} hold NaN or infinite values. Check how they were made.")
    return values
