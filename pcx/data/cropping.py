"""Resizing and cropping, to the pixel as torchvision, timm and Hugging Face do them."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

UNCROPPED = ("whole", "own")
CROP_MODES = ("center", "floor", "first", "cover", "border", *UNCROPPED)


@dataclass(frozen=True)
class Crop:
    """The settings of `Preprocessing` that move pixels."""

    size: tuple[int, int]
    resize: int | tuple[int, int] | None
    mode: str
    interpolation: str

    def geometry(self, image_size: tuple[int, int]) -> tuple[tuple[int, int], int, int]:
        """Compute an image's width and height after resizing, and the crop's left and top."""
        height, width = self.size
        resized = self._resized(*image_size)
        if self.mode in UNCROPPED:
            return resized, 0, 0
        return resized, self._offset(resized[0] - width), self._offset(resized[1] - height)

    def shape(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Compute the height and width of the result."""
        return self._resized(*image_size)[::-1] if self.mode in UNCROPPED else self.size

    def needed_size(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Compute the smallest size that needs no enlarging, however the image is then turned."""
        turns = np.array([image_size, image_size[::-1]])
        scale = max((self._resized(*size) / size).max() for size in turns)
        return math.ceil(scale * image_size[0]), math.ceil(scale * image_size[1])

    def window(self, image_size: tuple[int, int]) -> np.ndarray:
        """Compute the corners of the result in the image's pixels. They may lie beyond it."""
        if self.mode == "first":
            return np.array(self._box_before_resizing(image_size), float)
        height, width = self.shape(image_size)
        resized, left, top = self.geometry(image_size)
        box = np.array([left, top, left + width, top + height])
        if self._is_strip(resized):
            return (box * image_size[0] / resized[0]).clip(0, image_size * 2)
        return box * (image_size * 2) / (resized * 2)

    def _is_strip(self, resized: tuple[int, int]) -> bool:
        """Whether resizing before the crop would enlarge a thin image to gigabytes."""
        return self.mode not in UNCROPPED and max(resized) > 8 * max(self.size)

    def __call__(self, image: Image.Image, fill: float | tuple[int, ...] = 0) -> Image.Image:
        """Resize and crop an image. Where the crop reaches beyond it, the colour is `fill`."""
        height, width = self.size
        method = Image.Resampling[self.interpolation.upper()]
        if self.mode == "first":
            return image.crop(self._box_before_resizing(image.size)).resize((width, height), method)
        resized, left, top = self.geometry(image.size)
        if self.mode in UNCROPPED:
            return image.resize(resized, method)
        if self._is_strip(resized):
            return image.resize((width, height), method, tuple(self.window(image.size)))
        cropped = Image.new(image.mode, (width, height), fill)
        cropped.paste(image.resize(resized, method), (-left, -top))
        return cropped

    def _resized(self, image_width: int, image_height: int) -> tuple[int, int]:
        height, width = self.size
        if self.mode == "own":
            return image_width, image_height
        if self.mode == "whole":
            return self._within_limits(image_width, image_height)
        if self.mode in ("cover", "border"):
            box_height, box_width = np.broadcast_to(self.resize or self.size, 2).tolist()
            ratios = image_height / box_height, image_width / box_width
            ratio = min(ratios) if self.mode == "cover" else max(ratios)
            return max(round(image_width / ratio), 1), max(round(image_height / ratio), 1)
        if isinstance(self.resize, tuple):
            return self.resize[::-1]
        # The scale is the fraction new / old, so that sizes round as in torchvision.
        if self.resize is not None:
            new, old = self.resize, min(image_width, image_height)
        elif height / image_height >= width / image_width:
            new, old = height, image_height
        else:
            new, old = width, image_width
        return new * image_width // old, new * image_height // old

    def _within_limits(self, width: int, height: int) -> tuple[int, int]:
        """Scale both sides, with the roundings of Hugging Face's detectors."""
        shorter, longer = sorted((width, height))
        wanted: float = self.size[0]
        if longer / shorter * wanted > self.size[1]:
            wanted = self.size[1] * shorter / longer
        if round(wanted) == shorter:
            return width, height
        sides = max(round(wanted), 1), int(wanted * longer / shorter)
        return sides if width < height else sides[::-1]

    def _offset(self, excess: int) -> int:
        if excess < 0 or self.mode in ("floor", "first"):
            return int(excess / 2)
        return round(excess / 2)

    def _box_before_resizing(self, own: tuple[int, int]) -> tuple[int, int, int, int]:
        shorter = min(self._resized(*own))
        height, width = (max(int(side / shorter * min(own)), 1) for side in self.size)
        left, top = self._offset(own[0] - width), self._offset(own[1] - height)
        return left, top, left + width, top + height
