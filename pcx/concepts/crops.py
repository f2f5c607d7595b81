"""A sample cut down to where a concept is."""

import numpy as np

from pcx.data.display import Picture, smooth
from pcx.data.tokens import Passage

_CROP_ABOVE = 0.15  # of the heatmap's peak
_FADE_BELOW = 0.35  # likewise
_FADED = 0.35  # the contrast that is left where the concept is absent
_SMALLEST = 0.3  # of the image's side, so that some context remains


def crop_to_concept(
    picture: Picture, heatmap: np.ndarray, veil: float | np.ndarray = 0.0
) -> Picture:
    """Crop a square around the heatmap's mass, and fade the rest to the grey or colour `veil`.

    A signal is only cut.
    """
    if isinstance(picture, Passage):
        return picture.with_heatmap(heatmap)
    strength = smooth(np.maximum(heatmap, 0), 1 / 32)
    if not strength.max() > 0:
        return picture
    strength /= strength.max()
    spans = [
        (int(found.min()), int(found.max()) + 1) for found in np.nonzero(strength > _CROP_ABOVE)
    ]
    side = max(*(stop - start for start, stop in spans), int(_SMALLEST * max(strength.shape)))
    window = []
    for (start, stop), length in zip(spans, strength.shape, strict=True):
        first = int(np.clip((start + stop - side) // 2, 0, max(length - side, 0)))
        window.append(slice(first, first + side))
    if picture.ndim == 2:
        return picture[:, window[0]]
    brightness = np.interp(strength, [_CROP_ABOVE, _FADE_BELOW], [_FADED, 1])
    return (veil + (picture - veil) * brightness[..., None].astype(np.float32))[tuple(window)]
