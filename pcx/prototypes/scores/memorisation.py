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
_FEW_ERRORS = 0.002
_MOST_HIDDEN_ERROR, _HIDDEN_FOR_A_DISAGREEMENT = 0.03, 0.3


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


def trust_in_numbers(log_odds: np.ndarray, is_correct: np.ndarray) -> tuple[float, float]:
    """For a regression: the share of the expected errors that training shows, and the rest."""
    expected, shown = float(expit(-log_odds).mean()), 1 - float(is_correct.mean())
    return min(1.0, (shown + _FEW_ERRORS) / (expected + _FEW_ERRORS)), max(0.0, expected - shown)


def trust_in_features(disagreement: float) -> float:
    """From 0 to 1, given the share of samples whose nearest neighbour is of another class.

    Features in which neighbours still differ in class have not memorised it.
    """
    return disagreement**2 / (disagreement**2 + _HALF_TRUST_AT_DISAGREEMENT**2)


def hidden_error(trust: float, disagreement: float) -> float:
    """The error rate to assume on training samples besides what they show.

    Where neighbours agree even at the first depth, the task is easy and nothing is hidden.
    """
    return (1 - trust) * min(_MOST_HIDDEN_ERROR, _HIDDEN_FOR_A_DISAGREEMENT * disagreement)
