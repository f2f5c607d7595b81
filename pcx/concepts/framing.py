"""A sample as it is shown: with its box or region outlined, whole or from close by."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from PIL import Image
from scipy.ndimage import maximum_filter, minimum_filter

from pcx.data.annotated import in_own_pixels
from pcx.data.display import OUTLINE, Picture
from pcx.data.preprocessing import Preprocessing
from pcx.data.sources import Source

_AROUND = 1.6  # a close-up's side, in sides of the box
_LEAST_SHARE, _LEAST_PIXELS = 0.1, 24  # of the image, so that a speck keeps some context
_CLOSE_SIDE, _WHOLE_SIDE = 192, 512
_CLOSE_LINE, _WHOLE_LINE = 4, 5  # pixels
_ALL = np.array([[0.0, 0.0, 1.0, 1.0]])
_RIM = 0.3  # the brightness beside the line, which sets it off from bright pictures


@dataclass(frozen=True, eq=False)
class Frame:
    """One target in its sample. Without a box, pictures and maps are left as they are."""

    sample: Picture
    box: np.ndarray | None = None  # x1, y1, x2, y2 as shares of the sample
    mask: np.ndarray | None = None  # on any grid over the sample
    is_close: bool = False
    proportions: float | None = None  # the true width over the height of a squashed image

    @classmethod
    def of(
        cls, sample: Picture, boxes: np.ndarray | None, masks: np.ndarray | None, row: int = 0
    ) -> Self:
        """The frame of one of several rows. Only an image can show a box."""
        if boxes is None or not (isinstance(sample, np.ndarray) and sample.ndim == 3):
            return cls(sample)
        mask = None if masks is None else masks.reshape(-1, *masks.shape[-2:])[row]
        return cls(sample, boxes.reshape(-1, 4)[row], mask)

    def unsquashed(self, source: Source | None, index: int) -> Self:
        """The same in the proportions of the sample's own image, if its preprocessing squashes."""
        if source is None or self.box is None or not _squashes(source.file_transform):
            return self
        left, top, right, bottom = in_own_pixels(source, np.array([index]), _ALL)[0]
        return replace(self, proportions=(right - left) / (bottom - top))

    def whole(self) -> Self:
        return replace(self, is_close=False)

    def close(self) -> Self:
        """The same, cut to the box with a margin."""
        return replace(self, is_close=True)

    @cached_property
    def picture(self) -> Picture:
        if self.box is None:
            return self.sample
        pixels = np.dstack([self.cut(x) for x in np.moveaxis(np.asarray(self.sample), 2, 0)])
        width = _CLOSE_LINE if self.is_close else _WHOLE_LINE
        line = self.inside & ~minimum_filter(self.inside, 2 * width + 1, mode="constant")
        pixels[maximum_filter(line, width + 1) & ~self.inside] *= _RIM
        pixels[line] = OUTLINE
        return pixels.clip(0, 1)

    @cached_property
    def inside(self) -> np.ndarray:
        """Which pixels of `picture` belong to the target."""
        if self.mask is not None and (region := self.cut(self.mask) >= 0.5).any():
            return region
        assert self.box is not None
        (low, high), size = self._window, self._size
        start, stop = (self.box.reshape(2, 2) - low) / (high - low) * size
        left, top = np.clip(start.round(), 0, size - 1).astype(int)
        right, bottom = np.maximum(stop.round(), (left + 1, top + 1)).astype(int)
        inside = np.zeros(size[::-1], bool)
        inside[top:bottom, left:right] = True
        return inside

    def cut(self, values: np.ndarray) -> np.ndarray:
        """A map on any grid over the sample, on the pixels of `picture`."""
        if self.box is None or values.ndim != 2:
            return values
        corners = (self._window * values.shape[::-1]).ravel()
        layer = Image.fromarray(values.astype(np.float32))
        size = tuple(self._size.tolist())
        return np.array(layer.resize(size, Image.Resampling.BILINEAR, tuple(corners)))

    @cached_property
    def _sides(self) -> np.ndarray:
        height, width = np.asarray(self.sample).shape[:2]
        return np.array([height * self.proportions if self.proportions else width, height])

    @cached_property
    def _window(self) -> np.ndarray:
        """Two corners, as shares of the sample. It is square where the image has room for that."""
        if self.box is None or not self.is_close:
            return np.array([[0.0, 0.0], [1.0, 1.0]])
        low, high = self.box.reshape(2, 2).astype(float)
        least = max(_LEAST_SHARE * self._sides.max(), _LEAST_PIXELS)
        extent = np.minimum(
            max(_AROUND * ((high - low) * self._sides).max(), least) / self._sides, 1
        )
        start = np.clip((low + high - extent) / 2, 0, 1 - extent)
        return np.array([start, np.minimum(start + extent, 1)])

    @cached_property
    def _size(self) -> np.ndarray:
        """The width and height of `picture`. A fixed size keeps all outlines equally thick."""
        sides = np.diff(self._window, axis=0)[0] * self._sides
        longest = _CLOSE_SIDE if self.is_close else _WHOLE_SIDE
        return np.maximum((sides * longest / sides.max()).round(), 1).astype(int)


def _squashes(transform: object) -> bool:
    if not isinstance(transform, Preprocessing):
        return False
    return isinstance(transform.resize, tuple) and transform.crop_mode not in ("cover", "border")
