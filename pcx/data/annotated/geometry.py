"""Points, boxes and masks between an upright image and the model's input."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pcx.data.cropping import Crop

Size = tuple[int, int]  # a width and a height
_MOST_DISTORTION = 0.03


def have_same_proportions(one: Size, other: Size) -> bool:
    return bool(abs(np.log(one[0] / one[1] * other[1] / other[0])) <= _MOST_DISTORTION)


@dataclass(frozen=True)
class Frame:
    """The part of an upright image that the model's input shows."""

    size: Size
    window: np.ndarray  # x1, y1, x2, y2 in the image's pixels; a border lies beyond the image
    orientation: int = 1  # EXIF's, by which the stored pixels were turned upright

    @classmethod
    def of(cls, size: Size, crop: Crop | None, orientation: int = 1) -> Self:
        """Without a crop, the input shows all of the image."""
        window = np.array([0.0, 0.0, *size]) if crop is None else crop.window(size)
        return cls(size, window, orientation)

    def to_shares(self, points: np.ndarray) -> np.ndarray:
        """Turn points `(..., 2)` in the image's pixels into shares of the input."""
        return (points - self.window[:2]) / (self.window[2:] - self.window[:2])

    def to_pixels(self, shares: np.ndarray) -> np.ndarray:
        """Turn points `(..., 2)` in shares of the input into the image's pixels."""
        return self.window[:2] + shares * (self.window[2:] - self.window[:2])

    def boxes_in_input(self, boxes: np.ndarray) -> np.ndarray:
        """Give what the input shows of boxes in the image's pixels, in shares of the input."""
        return self.to_shares(boxes.reshape(-1, 2).clip(0, self.size)).clip(0, 1).reshape(-1, 4)

    def boxes_in_image(self, boxes: np.ndarray) -> np.ndarray:
        """Give boxes in shares of the input in the image's pixels, clipped to the image."""
        return self.to_pixels(boxes.reshape(-1, 2)).clip(0, self.size).reshape(-1, 4)

    def mask_in_input(self, mask: np.ndarray, shape: tuple[int, ...], fill: int) -> np.ndarray:
        """Look up each pixel of the input in a mask that covers the image, at any resolution."""
        places, outside = [], []
        for axis, count, length in zip((1, 0), shape, mask.shape, strict=True):
            start, end = self.window[axis::2] * length / self.size[axis]
            place = np.floor(start + (np.arange(count) + 0.5) * (end - start) / count).astype(int)
            places.append(place.clip(0, length - 1))
            outside.append(places[-1] != place)
        shown = mask[np.ix_(*places)].astype(np.int64)
        shown[outside[0]] = shown[:, outside[1]] = fill
        return shown

    def is_lying(self, size: Size) -> bool:
        """Whether an annotation of this size was made on the stored pixels, not upright ones."""
        return (
            self.orientation in (5, 6, 7, 8)
            and not have_same_proportions(size, self.size)
            and have_same_proportions(size[::-1], self.size)
        )

    def upright_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Turn boxes in shares of the pixels as they are stored into shares of the image."""
        corners = boxes.reshape(-1, 2, 2)
        if self.orientation in (5, 6, 7, 8):
            corners = corners[..., ::-1]
        mirrored = [self.orientation in (2, 3, 6, 7), self.orientation in (3, 4, 7, 8)]
        return np.sort(np.where(mirrored, 1 - corners, corners), axis=1).reshape(-1, 4)
