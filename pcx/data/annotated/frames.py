"""Where in its own image each model input lies."""

import numpy as np

from pcx.data.sources import Source


def in_own_pixels(source: Source, indices: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Turn boxes in shares of the model's input into pixels of each sample's upright image."""
    raise NotImplementedError
