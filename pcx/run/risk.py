"""How often accepted predictions are wrong, as more of them are accepted."""

from numbers import Real

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from pcx.errors import DataError, PCXError

RISK_COLUMNS = ["threshold", "coverage", "risk", "risk_at_most"]
_CONFIDENCE = 0.95
_NO_LABELS = (
    "The risk is measured on held-out samples with labels. Pass some, or calibrate on them."
)


def risk_coverage(p_error: np.ndarray, is_wrong: np.ndarray) -> pd.DataFrame:
    """A row for each threshold on `p_error`. `is_wrong` is NaN for samples without a label."""
    known = ~np.isnan(is_wrong)
    if not known.any():
        raise DataError(_NO_LABELS)
    thresholds, level = np.unique(p_error[known], return_inverse=True)
    accepted = np.bincount(level).cumsum()
    errors = np.bincount(level, is_wrong[known]).cumsum()
    right = accepted - errors
    clopper_pearson = betaincinv(errors + 1, np.maximum(right, 1), _CONFIDENCE)
    bound = np.where(right > 0, clopper_pearson, 1.0)
    columns = thresholds, accepted / known.sum(), errors / accepted, bound
    return pd.DataFrame(dict(zip(RISK_COLUMNS, columns, strict=True)))


def of_calibration(table: pd.DataFrame | None) -> pd.DataFrame:
    """The table that `calibrate` has left, if its samples had labels."""
    if table is None:
        raise DataError(_NO_LABELS)
    return table.copy()


def threshold_for(table: pd.DataFrame, risk: float) -> float:
    """The largest threshold whose risk is, with some confidence, at most `risk`."""
    if not (isinstance(risk, Real) and 0 < risk < 1):
        raise PCXError(f"risk must lie between 0 and 1, such as 0.02, not {risk!r}.")
    safe = table[table["risk_at_most"] <= risk]
    if safe.empty:
        raise DataError(
            f"These samples vouch for a risk of {table['risk_at_most'].min():.2%} at best, not "
            f"{risk:.2%}. Accept more risk, or give more labelled samples."
        )
    return float(safe["threshold"].max())
