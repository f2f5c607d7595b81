"""Samples and heatmaps as tiles: the few values that a page needs to draw them."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from pcx.data.display import Picture, outline_of, smooth
from pcx.data.tokens import Passage

Tile = dict[str, Any]
SMALL, LARGE = 128, 512
_TINY = 48  # such an image is kept exactly, and drawn with square pixels
_HEAT_SIDE, _POINTS, _LINES = 56, 160, 6
_CHARACTERS_A_PIXEL = 1.5
_FOR, _AGAINST = (255, 110, 0), (20, 110, 255)


def tile(picture: Picture, side: int = SMALL) -> Tile:
    """An image as `src`, a text as `words`, or a signal as `lines` from 0 to 100."""
    if isinstance(picture, Passage):
        from pcx.views.passages import coloured_words  # matplotlib is slow to import

        return {"words": coloured_words(picture, int(_CHARACTERS_A_PIXEL * side))}
    if picture.ndim == 2:
        lines = np.nan_to_num(picture[:_LINES, :: -(-picture.shape[1] // _POINTS)])
        return {"lines": (100 * (lines - lines.min()) / (np.ptp(lines) or 1)).astype(int).tolist()}
    image = Image.fromarray((picture * 255 + 0.5).astype(np.uint8))
    if max(image.size) <= _TINY:
        return {"src": _uri(image, "png"), "isTiny": True}
    image.thumbnail((side, side), Image.Resampling.BILINEAR)
    quality = 70 if side <= SMALL else 90
    if outline_of(picture).any():  # JPEG's coarser colours would wash a thin line out
        return {"src": _uri(image, "jpeg", quality=quality, subsampling=0), "isOutlined": True}
    return {"src": _uri(image, "jpeg", quality=quality)}


def heat(heatmap: np.ndarray, passage: Picture | None = None, side: int = SMALL) -> Tile:
    """What to add to a tile to show a heatmap. For text, that needs the `passage`."""
    if isinstance(passage, Passage):
        is_whole = len(heatmap) == len(passage.pieces)
        return tile(passage.with_heatmap(heatmap if is_whole else passage.padded(heatmap)), side)
    values = np.atleast_2d(heatmap.astype(np.float32))
    values = values.sum(0) if values.ndim == 3 else values
    if min(values.shape) > _HEAT_SIDE:
        values = smooth(values, 1 / 100)
    layer = Image.fromarray(values)
    layer.thumbnail((_HEAT_SIDE, _HEAT_SIDE) if len(values) > 1 else (_POINTS, 1))
    values = np.asarray(layer)
    opacity = 190 * (np.abs(values) / (np.abs(values).max() or 1)) ** 1.5
    colours = np.where(values[..., None] >= 0, _FOR, _AGAINST)
    return {"heat": _uri(Image.fromarray(np.dstack([colours, opacity]).astype(np.uint8)), "png")}


def spotlight(mask: np.ndarray) -> Tile:
    """What to add to a tile to dim all but one place. Colour there would hide what it shows."""
    values = np.atleast_2d(mask.astype(np.float32))
    opacity = 150 * (1 - (values.max(0) if values.ndim == 3 else values).clip(0, 1))
    layers = np.dstack([np.zeros_like(opacity), opacity]).astype(np.uint8)
    return {"veil": _uri(Image.fromarray(layers), "png")}


def _uri(image: Image.Image, kind: str, **options: Any) -> str:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
