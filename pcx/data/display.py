"""Model inputs as pictures, in their true colours."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.ndimage import gaussian_filter
from torch import Tensor

from pcx.data.tokens import Passage
from pcx.errors import DataError

Normalisation = tuple[Sequence[float], Sequence[float]]  # the mean and deviation of each channel
Picture = np.ndarray | Passage  # what is shown of a sample
OUTLINE = np.float32([0.1, 0.95, 0.3])  # of a box or region; no 8-bit pixel has this colour


@dataclass(frozen=True)
class Display:
    """Undoes a normalisation: `black` and `white` are those pixels' values in each channel."""

    black: np.ndarray
    white: np.ndarray
    channel_axis: int | None = 1  # in a batch of inputs; None if they have no channels
    bgr: bool = False  # whether the inputs have blue first

    @classmethod
    def of(
        cls, samples: Tensor, normalisation: Normalisation | None, channel_axis: int | None = 1
    ) -> Self:
        """By the normalisation if the images lie within it, and else by their own range."""
        samples = _channels_first(samples, channel_axis).float()
        if normalisation is not None:
            known = cls.known(*normalisation)
            if samples.ndim != 4 or known.holds(samples):
                return replace(known, channel_axis=channel_axis)
        return replace(cls.estimated(samples), channel_axis=channel_axis)

    @classmethod
    def known(cls, mean: Sequence[float], std: Sequence[float]) -> Self:
        return cls(-np.divide(mean, std), np.divide(np.subtract(1, mean), std))

    @classmethod
    def estimated(cls, samples: Tensor) -> Self:
        """Among a few dozen images, each channel has a black and a white pixel somewhere."""
        values = samples.detach().float().cpu().numpy()
        if values.ndim != 4:
            return cls(np.zeros(1), np.ones(1))
        low, high = values.min((0, 2, 3)), values.max((0, 2, 3))
        if low.min() >= 0 and high.max() <= 255:  # never normalised
            full = 1.0 if high.max() <= 1 else 255.0 if high.max() > 64 else high.max()
            return cls(np.zeros(1), np.full(1, full))
        return cls(low, np.maximum(high, low + 1e-12))

    def in_order_of(self, transform: object) -> Self:
        """The same, for inputs whose channels are in the order that `transform` gives them."""
        return replace(self, bgr=getattr(transform, "bgr", False))

    def holds(self, x: Tensor) -> bool:
        """Whether these images have its channels, and lie between its black and white."""
        if self.black.size not in (1, x.shape[1]):
            return False
        return bool(
            (self.to_inputs(self.to_pixels(x)) - x).abs().max()
            <= np.max(self.white - self.black) / 100
        )

    def to_pixels(self, x: Tensor) -> Tensor:
        """Images `(..., channels, height, width)` as whole numbers from 0 to 255."""
        black, white = self._ends(x)
        return ((x - black) / (white - black) * 255).round().clamp(0, 255)

    def to_inputs(self, pixels: Tensor) -> Tensor:
        pixels = pixels.float()
        black, white = self._ends(pixels)
        return pixels * ((white - black) / 255) + black

    def _ends(self, like: Tensor) -> tuple[Tensor, Tensor]:
        black, white = (like.new_tensor(v).view(-1, 1, 1) for v in (self.black, self.white))
        return black, white

    def can_draw(self, sample: Tensor) -> bool:
        """Whether a sample is an image, a volume, a signal or a row. Tokens are wide integers."""
        is_pixels = sample.ndim > 2 or (sample.ndim == 2 and sample.element_size() <= 2)
        ndim = _channels_first(sample[None], self.channel_axis).ndim - 1
        return (sample.is_floating_point() or is_pixels) and 1 <= ndim <= 4

    def __call__(self, sample: Tensor) -> np.ndarray:
        """An image as `(height, width, 3)` in 0 to 1; a signal or row as `(channels, time)`."""
        if not self.can_draw(sample):
            raise DataError(
                "Only images, volumes, signals and table rows can be drawn. For tokens, give PCX "
                "or PCX.load their tokenizer=."
            )
        values = _channels_first(sample[None], self.channel_axis)[0].detach().float().cpu().numpy()
        if values.ndim < 3:
            return np.atleast_2d(values)
        if values.ndim == 4:  # a volume, by its middle slice
            values = values[:, values.shape[1] // 2]
            return _grey((values - values.min()) / (np.ptp(values) or 1))
        values = (values - self.black[:, None, None]) / (self.white - self.black)[:, None, None]
        values = values[::-1] if self.bgr else values
        return values.transpose(1, 2, 0).clip(0, 1) if len(values) == 3 else _grey(values)


def _channels_first(batch: Tensor, channel_axis: int | None) -> Tensor:
    if batch.ndim < 3:
        return batch
    return batch.unsqueeze(1) if channel_axis is None else batch.movedim(channel_axis, 1)


def _grey(channels: np.ndarray) -> np.ndarray:
    return np.repeat(channels.mean(0).clip(0, 1)[..., None], 3, axis=2)


def outline_of(image: np.ndarray) -> np.ndarray:
    """The pixels that outline a box or a region, as (height, width, 1)."""
    return (image == OUTLINE).all(2, keepdims=True)


def smooth(heatmap: np.ndarray, width: float) -> np.ndarray:
    """A heatmap to look at, blurred over `width` of its side. A volume's slices are summed.

    The strided shortcuts of ResNets pile relevance on a grid of single pixels. Capping the
    largest values of a large map first keeps those from outshining the object.
    """
    heatmap = heatmap.sum(0) if heatmap.ndim == 3 else heatmap
    if heatmap.size > 64**2 and (cap := np.quantile(np.abs(heatmap), 0.98)):
        heatmap = heatmap.clip(-cap, cap)
    return gaussian_filter(heatmap, width * max(heatmap.shape))
