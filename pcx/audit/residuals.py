"""Gross errors in the labels of a regression."""

import numpy as np
from scipy.stats import norm, t

from pcx.audit.discoveries import adjusted
from pcx.prototypes.matching import by_class

FEWEST_IN_A_RANGE = 20
_ORDINARY = t(6)  # the null; residuals have heavier tails than a Gaussian by nature


def gross_errors(
    residuals: np.ndarray, values: np.ndarray, ranges: np.ndarray, rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """For one output, each label's adjusted p-value and its probability of being wrong.

    Both are NaN where it cannot be judged. Each range has its own spread.
    """
    standard, scales = np.full((2, len(residuals)), np.nan)
    for _, rows in by_class(ranges):
        if len(rows := rows[np.isfinite(residuals[rows])]) >= FEWEST_IN_A_RANGE:
            deviations = residuals[rows] - np.median(residuals[rows])
            # The upper quartile, since labels at a floor or a ceiling are often hit exactly.
            scale = np.quantile(np.abs(deviations), 0.75) / _ORDINARY.ppf(0.875)
            scales[rows] = max(scale, 0.01 * values.std())
            standard[rows] = deviations / scales[rows]
    p_values, is_judged = np.full(len(residuals), np.nan), np.isfinite(standard)
    if not is_judged.any():
        return p_values, p_values
    p_values[is_judged] = adjusted(2 * _ORDINARY.sf(np.abs(standard[is_judged])), 0)
    share = (np.sum(p_values <= rate) + 0.1) / (is_judged.sum() + 1)
    # A wrong label has nothing to do with its prediction.
    spread = np.hypot(values.std(), np.nanstd(values + residuals))
    wrong = share * np.maximum(norm.pdf(residuals, 0, spread), norm.pdf(3) / spread)
    return p_values, wrong / (wrong + (1 - share) * _ORDINARY.pdf(standard) / scales)
