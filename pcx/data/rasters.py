"""Pixels as a file stores them, where 8-bit RGB cannot hold them: more bits, bands or pages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin

from pcx.errors import DataError

FULL_16_BITS = (0, 2**16 - 1)
MIN_IS_WHITE = 0  # of the TIFF tag Photometric
_SIGNED = 2  # of the TIFF tag SampleFormat
_MOST_OF_14_BITS = 2**14 - 1
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as in Pillow's conversion to grey
_ROUNDING = 1e-3  # by which floating-point pixels may leave the range from 0 to 1


@dataclass(frozen=True)
class Raster:
    """The values of an image, of shape `(height, width, bands)` and in their own type."""

    values: np.ndarray
    is_picture: bool = True  # whether the bands are grey or RGB, perhaps with alpha
    known_range: tuple[int, int] | None = None  # black and white, if the file or data set says so
    pages: int = 1  # the bands of later pages follow those of the first
    inverted: tuple[int, ...] = ()  # the bands in which the lowest value is white

    @classmethod
    def of(cls, image: Image.Image) -> "Raster":
        """Take the values of one of Pillow's images."""
        if image.mode in ("1", "P", "PA", "YCbCr", "HSV"):
            image = image.convert("RGB")
        values = np.atleast_3d(np.asarray(image))
        if image.mode == "I" and image.format in ("PNG", "PPM"):  # 16 bits that Pillow widened
            values = values.astype(np.uint16)
        if image.mode == "L" and is_signed(image):
            values = values.view(np.int8)
        photometric = _tiff_tags(image).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION)
        is_inverted = photometric == MIN_IS_WHITE and is_deep(image)  # Pillow turns 8 bits itself
        return cls(values, inverted=(0,) if is_inverted else ())

    @property
    def size(self) -> tuple[int, int]:
        """The width and height, in Pillow's order."""
        return self.values.shape[1], self.values.shape[0]

    @property
    def has_16_bits(self) -> bool:
        return self.values.dtype.name == "uint16"

    @property
    def is_dim(self) -> bool:
        """Whether 16 bits may hold the data of a sensor with 14 bits or fewer."""
        if not self.has_16_bits:
            return False
        colours = self.values[..., :-1] if self._has_alpha else self.values
        # Multiples of 257 are 8-bit values that were stretched to the full range.
        return bool(colours.max() <= _MOST_OF_14_BITS and (colours % 257).any())

    @property
    def _has_alpha(self) -> bool:
        return self.is_picture and self.values.shape[2] in (2, 4)

    def picture(self, channels: int, value_range: tuple[float, float] | None) -> np.ndarray:
        """Convert to one channel of grey or three of RGB, from 0 to 1 and on white."""
        if not self.is_picture:
            raise DataError(
                f"It has {self.values.shape[2]} bands on {self.pages} page(s), which are not just "
                "grey or RGB with transparency (alpha). Say which the model takes, as in "
                "Preprocessing(bands=(0, 1, 2)) or --bands 0,1,2, or read it in a Dataset."
            )
        bands = list(range(self.values.shape[2]))
        if self._has_alpha:
            opaque = np.iinfo(self.values.dtype).max if self.values.dtype.kind in "iu" else 1
            alpha = (self.values[..., -1:] / opaque).astype(np.float32)
            pixels = self._scaled(bands[:-1], value_range) * alpha + (1 - alpha)
        else:
            pixels = self._scaled(bands, value_range)
        if pixels.shape[2] > channels:
            return pixels @ _LUMA[:, None]
        return np.broadcast_to(pixels, (*pixels.shape[:2], channels))

    def select(self, bands: tuple[int, ...], value_range: tuple[float, float] | None) -> np.ndarray:
        """Take these bands, from 0 to 1."""
        if max(bands) >= self.values.shape[2]:
            raise DataError(
                f"It has {self.values.shape[2]} band(s), but bands={bands} was asked for. Bands "
                "count from 0."
            )
        return self._scaled(list(bands), value_range)

    def _scaled(self, bands: list[int], value_range: tuple[float, float] | None) -> np.ndarray:
        values = self.values[..., bands]
        if values.dtype == np.uint8:
            value_range = self.known_range or (0, 255)
        black, white = value_range or self.known_range or self._range_of_type(values)
        scaled = ((values.astype(float) - black) / (white - black)).clip(0, 1).astype(np.float32)
        is_inverted = np.isin(bands, self.inverted)
        scaled[..., is_inverted] = 1 - scaled[..., is_inverted]
        return scaled

    def _range_of_type(self, values: np.ndarray) -> tuple[int, int]:
        """The range that is usual for the type. The values can rule it out, but never change it."""
        if self.has_16_bits and not self.is_dim:
            return FULL_16_BITS
        finite = values[np.isfinite(values)]
        if values.dtype.kind == "f" and (np.abs(finite - 0.5) <= 0.5 + _ROUNDING).all():
            return 0, 1
        kind = "floating-point" if values.dtype.kind == "f" else "integer"
        raise DataError(
            f"Its {8 * values.itemsize}-bit {kind} values run from {finite.min():g} to "
            f"{finite.max():g}, so their scale is not known. Name the values of black and white: "
            "for 12-bit data Preprocessing(value_range=(0, 4095)) or --value-range 0,4095, and "
            "for all 16 bits 0 and 65535."
        )


def is_deep(image: Image.Image) -> bool:
    """Say whether one of Pillow's images has values that are not 0 to 255."""
    return image.mode == "F" or image.mode.startswith("I") or is_signed(image)


def is_signed(image: Image.Image) -> bool:
    """Say whether an image is a TIFF of signed integers. Pillow takes 8 such bits as unsigned."""
    return _SIGNED in _tiff_tags(image).get(TiffImagePlugin.SAMPLEFORMAT, ())


def _tiff_tags(image: Image.Image) -> Mapping[int, Any]:
    return getattr(image, "tag_v2", {})
