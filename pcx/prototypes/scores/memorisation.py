"""How far training samples can stand in for new ones, in tests that depend on the class.

A network that has memorised its samples has pushed many of them just beyond its decision
boundary, and none onto it. New samples do fall there, so cross-fitting flags too many.
"""

import numpy as np
from scipy.special import expit

_LOWEST = 0.03  # the share of leads that is raised to the next, so that a few cannot decide
_CLOSE = 0.1  # of the median lead
_SUPPORT_FOR_A_CLOSE_CALL = 6.0  # the ratio in networks that have not memorised
_HALF_TRUST_AT_SUPPORT, _HALF_TRUST_AT_DISAGREEMENT = 0.08, 0.02


def trust_in_predictions(leads: np.ndarray) -> float:
    """From 0 to 1, given how far each training sample's best logit leads its second.

    The share of support vectors bounds the leave-one-out error. Here it is the effective share of
    samples that carry the softmax loss. Close calls explain some of it; the rest is memorised.
    """
    leads = leads.astype(np.float64)
    raised = np.maximum(leads, np.quantile(leads, _LOWEST))
    losses = np.exp(raised.min() - raised) * expit(raised)  # in proportion to expit(-raised)
    support = losses.sum() ** 2 / np.square(losses).sum() / len(leads)
    close_calls = np.mean(leads < _CLOSE * np.median(leads))
    unexplained = max(0.0, support - _SUPPORT_FOR_A_CLOSE_CALL * close_calls)
    return float(1 / (1 + (unexplained / _HALF_TRUST_AT_SUPPORT) ** 2))


def trust_in_features(predictions: np.ndarray, neighbour: np.ndarray) -> float:
    """From 0 to 1. Features in which neighbours still differ in class have not memorised it."""
    disagreement = np.mean(predictions != predictions[neighbour])
    return float(disagreement**2 / (disagreement**2 + _HALF_TRUST_AT_DISAGREEMENT**2))
