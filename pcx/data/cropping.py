"""Resizing and cropping, to the pixel as torchvision, timm and Hugging Face do them."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

CROP_MODES = ("center", "floor", "first", "cover", "border")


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
        return resized, self._offset(resized[0] - width), self._offset(resized[1] - height)

    def __call__(self, image: Image.Image, fill: float | tuple[int, ...] = 0) -> Image.Image:
        """Resize and crop an image. Where the crop reaches beyond it, the colour is `fill`."""
        height, width = self.size
        method = Image.Resampling[self.interpolation.upper()]
        if self.mode == "first":
            return image.crop(self._box_before_resizing(image)).resize((width, height), method)
        resized, left, top = self.geometry(image.size)
        if max(resized) > 8 * max(self.size):  # a thin strip would be enlarged to gigabytes
            box = np.array([left, top, left + width, top + height]) * image.width / resized[0]
            return image.resize((width, height), method, tuple(box.clip(0, image.size * 2)))
        cropped = Image.new(image.mode, (width, height), fill)
        cropped.paste(image.resize(resized, method), (-left, -top))
        return cropped

    def _resized(self, image_width: int, image_height: int) -> tuple[int, int]:
        height, width = self.size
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

    def _offset(self, excess: int) -> int:
        if excess < 0 or self.mode in ("floor", "first"):
            return int(excess / 2)
        return round(excess / 2)

    def _box_before_resizing(self, image: Image.Image) -> tuple[int, int, int, int]:
        shorter = min(self._resized(*image.size))
        height, width = (max(int(side / shorter * min(image.size)), 1) for side in self.size)
        left, top = self._offset(image.width - width), self._offset(image.height - height)
        return left, top, left + width, top + height
