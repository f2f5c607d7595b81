"""Control of the false discovery rate."""

import numpy as np
from scipy.stats import false_discovery_control


def adjusted(p_values: np.ndarray, hypotheses: int) -> np.ndarray:
    """Benjamini and Hochberg's adjusted p-values, for the smallest of so many `hypotheses`."""
    if not len(p_values):
        return np.zeros(0)
    rest = np.ones(max(0, hypotheses - len(p_values)))
    return false_discovery_control(np.r_[p_values, rest])[: len(p_values)]
