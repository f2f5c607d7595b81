"""Whether some scores fall into two groups, with few or none between them."""

from typing import NamedTuple

import numpy as np
from scipy.special import betainc

FEWEST = 3  # on either side of a gap
_VALLEYS = (1, 2, 4, 8, 16)  # half the number of scores that may lie within one
_FLANK = 0.8  # the share of a group that its density is measured on


class Gap(NamedTuple):
    threshold: float
    p_value: float  # before any correction for the search


def widest_gap(scores: np.ndarray) -> Gap:
    """Find the stretch that is emptiest beside both of its flanks.

    Under a density with one peak, no stretch is emptier than both flanks. Spacings are then
    exponential at worst, so that a stretch's share of its width plus a flank's follows a beta law.
    """
    ordered, count = np.sort(scores).astype(np.float64), len(scores)
    below = np.arange(FEWEST, count - FEWEST + 1)[:, None]
    half = np.array(_VALLEYS)
    low, high = below - half, below + half - 1  # the ends of the stretch
    is_valid = (low >= FEWEST - 1) & (high <= count - FEWEST)
    if not is_valid.any():
        return Gap(np.inf, 1.0)
    low, high = low.clip(0, count - 1), high.clip(0, count - 1)
    width, p_values = ordered[high] - ordered[low], np.zeros(low.shape)
    for end, sign, available in ((low, -1, low), (high, 1, count - 1 - high)):
        spacings = np.ceil(_FLANK * available).astype(int)
        flank = np.abs(ordered[end + sign * spacings] - ordered[end])
        share = (flank + 1e-12) / (flank + width + 1e-12)
        p_values = np.maximum(p_values, betainc(spacings.clip(1), 2 * half - 1, share))
    p_values[~is_valid] = 1
    best = np.unravel_index(p_values.argmin(), p_values.shape)
    return Gap((ordered[low[best]] + ordered[high[best]]) / 2, float(p_values[best]))
