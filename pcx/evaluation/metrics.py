"""How well outlier scores separate OOD from in-distribution samples. Only ranks matter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pcx.errors import DataError
from pcx.support.devices import host_array

METRICS = ("auroc", "aupr_in", "aupr_out", "ood_accepted_at_95", "id_flagged_at_95")
_VALUES_AT_ONCE = 2_000_000


def ood_metrics(id_scores: Any, ood_scores: Any) -> dict[str, float]:
    """Measure how well outlier scores separate OOD from in-distribution samples.

    Parameters
    ----------
    id_scores : array-like of shape (n_id_samples,)
        The scores of in-distribution samples. Higher must mean stranger.
    ood_scores : array-like of shape (n_ood_samples,)
        The scores of out-of-distribution samples.

    Returns
    -------
    dict of str to float
        Five metrics, in percent. The last two are the two meanings of "FPR at 95 % TPR".

        - `auroc`: the area under the ROC curve.
        - `aupr_in`, `aupr_out`: the trapezoid area under the precision-recall curve, with that
          side as the positive class.
        - `ood_accepted_at_95`: the OOD samples accepted when 95 % of the others are kept.
        - `id_flagged_at_95`: the in-distribution samples flagged when 95 % of the OOD samples
          are caught.

    Examples
    --------
    >>> from pcx.evaluation import ood_metrics
    >>> metrics = ood_metrics([0.1, 0.2, 0.3, 0.6], [0.5, 0.9])
    >>> metrics["auroc"], metrics["id_flagged_at_95"]
    (87.5, 25.0)
    """
    values = resampled(id_scores, [ood_scores], resamples=0)[0, 0]
    return dict(zip(METRICS, values.tolist(), strict=True))


def resampled(id_scores: Any, ood_sets: Sequence[Any], resamples: int, seed: int = 0) -> np.ndarray:
    """Compute metrics `(sets, 1 + resamples, metrics)`: as measured, then for bootstrap resamples.

    Every set meets the same resamples of the in-distribution scores, so their mean is valid too.
    """
    inside = _checked(id_scores)
    results = []
    for number, outside in enumerate(map(_checked, ood_sets), 1):
        distinct, ranks = np.unique(np.r_[inside, outside], return_inverse=True)
        levels = len(distinct)
        id_ranks, ood_ranks = np.split(ranks, [len(inside)])
        id_rng = np.random.default_rng([seed, 0])
        ood_rng = np.random.default_rng([seed, number])
        parts = [_from_counts(_counts(id_ranks[None], levels), _counts(ood_ranks[None], levels))]
        step = max(1, _VALUES_AT_ONCE // len(ranks))
        for start in range(0, resamples, step):
            count = min(step, resamples - start)
            id_counts = _counts(_bootstrap(id_ranks, count, id_rng), levels)
            ood_counts = _counts(_bootstrap(ood_ranks, count, ood_rng), levels)
            parts.append(_from_counts(id_counts, ood_counts))
        results.append(np.vstack(parts))
    return np.array(results)


def _bootstrap(values: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` resamples with replacement, one in each row."""
    return values[rng.integers(len(values), size=(count, len(values)))]


def _checked(scores: Any) -> np.ndarray:
    values = host_array(scores).astype(np.float64).ravel()
    if not len(values) or np.isnan(values).any():
        raise DataError("Each side needs at least one score, and no score may be NaN.")
    return values


def _counts(ranks: np.ndarray, levels: int) -> np.ndarray:
    """Count how often each rank occurs in each row."""
    offsets = levels * np.arange(len(ranks))[:, None]
    return np.bincount((ranks + offsets).ravel(), minlength=levels * len(ranks)).reshape(-1, levels)


def _from_counts(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    below = inside.cumsum(1) - inside / 2  # a tie counts half
    auroc = (outside * below).sum(1) / (inside.sum(1) * outside.sum(1))
    aupr_in, accepted = _sweep(inside, outside)
    aupr_out, flagged = _sweep(outside[:, ::-1], inside[:, ::-1])
    return 100 * np.column_stack([auroc, aupr_in, aupr_out, accepted, flagged])


def _sweep(positives: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute AUPR and the FPR at 95 % TPR, as the threshold passes one level after another."""
    true, false = positives.cumsum(1), negatives.cumsum(1)
    precision = np.where(true + false > 0, true / np.maximum(true + false, 1), 1)
    before = np.hstack([np.ones((len(true), 1)), precision[:, :-1]])
    area = (positives * (precision + before)).sum(1) / (2 * true[:, -1])
    reached = (20 * true >= 19 * true[:, -1:]).argmax(1)
    return area, false[np.arange(len(false)), reached] / false[:, -1]
