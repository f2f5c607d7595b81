"""Small passes for setting up a detector or a segmenter, whose real inputs are large."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pcx.data.batches import Inputs, main_input, map_tensors

# Strides up to 64 divide both sides, and no side of a feature map equals a usual width.
_HEIGHT, _WIDTH = 192, 320
_MOST_PIXELS = 256 * 256

IS_SMALL_PASS = ContextVar("is_small_pass", default=False)


@contextmanager
def small_passes() -> Iterator[None]:
    """Within this, a detector that enlarges its images by itself keeps them small."""
    token = IS_SMALL_PASS.set(True)
    try:
        yield
    finally:
        IS_SMALL_PASS.reset(token)


def is_large_image(inputs: Inputs) -> bool:
    x = main_input(inputs)
    return x.ndim == 4 and x.shape[1] < min(x.shape[2:]) and x.shape[2:].numel() > _MOST_PIXELS


def cropped(inputs: Inputs) -> Inputs:
    """The upper left corner of the images and of their masks. Padding lies opposite."""
    size = main_input(inputs).shape[-2:]
    return map_tensors(
        inputs, lambda x: x[..., :_HEIGHT, :_WIDTH].contiguous() if x.shape[-2:] == size else x
    )
