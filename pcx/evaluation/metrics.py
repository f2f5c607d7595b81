"""How well scores single out OOD samples and wrong predictions. Only ranks matter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pcx.errors import DataError
from pcx.support.devices import host_array

_SEPARATION = ("auroc", "aupr_in", "aupr_out", "ood_accepted_at_95", "id_flagged_at_95")
METRICS = (*_SEPARATION, "aurc")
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
    return {name: float(values[METRICS.index(name)]) for name in _SEPARATION}


def aurc(scores: Any, is_wrong: Any, *, excess: bool = False) -> float:
    """Measure how well a score rejects errors first: the area under the risk-coverage curve.

    Samples are accepted from the lowest score up, and those with equal scores together. The area
    is the mean, over all samples, of the error rate among the accepted once that sample is.

    Parameters
    ----------
    scores : array-like of shape (n_samples,)
        A higher score is rejected earlier, so negate a confidence.
    is_wrong : array-like of bool, of shape (n_samples,)
        Whether each sample is an error.
    excess : bool, default=False
        Whether to subtract the area of a perfect order, which accepts the errors last and one by
        one. The result is also known as E-AURC.

    Returns
    -------
    float
        The area in percent. Lower is better, and a constant score gives the error rate.

    Examples
    --------
    >>> from pcx.evaluation import aurc
    >>> scores, is_wrong = [0.1, 0.2, 0.3, 0.9], [False, False, True, False]
    >>> round(aurc(scores, is_wrong), 2)  # the mean of 0/1, 0/2, 1/3 and 1/4
    14.58
    >>> round(aurc(scores, is_wrong, excess=True), 2)
    8.33
    """
    values = _checked(scores)
    errors = _checked_errors(is_wrong, len(values))
    distinct, ranks = np.unique(values, return_inverse=True)
    levels = len(distinct)
    area = _risk_area(_counts(ranks[None], levels), _counts(ranks[None], levels, errors[None]))
    if excess:
        area -= _risk_area(np.ones((1, len(errors))), np.sort(errors)[None])
    return 100 * float(area[0])


def resampled(
    id_scores: Any, ood_sets: Sequence[Any], resamples: int, seed: int = 0, is_wrong: Any = None
) -> np.ndarray:
    """Compute metrics `(sets, 1 + resamples, metrics)`: as measured, then for bootstrap resamples.

    Every set meets the same resamples of the in-distribution scores, so their mean is valid too.
    `is_wrong` marks the in-distribution samples that `aurc` counts as errors, like the OOD ones.
    """
    inside = _checked(id_scores)
    if is_wrong is None:
        is_wrong = np.zeros(len(inside), dtype=bool)
    errors = _checked_errors(is_wrong, len(inside))
    results = []
    for number, outside in enumerate(map(_checked, ood_sets), 1):
        distinct, ranks = np.unique(np.r_[inside, outside], return_inverse=True)
        levels = len(distinct)
        id_ranks, ood_ranks = np.split(ranks, [len(inside)])
        id_rng = np.random.default_rng([seed, 0])
        ood_rng = np.random.default_rng([seed, number])
        parts = [_from_ranks(id_ranks[None], errors[None], ood_ranks[None], levels)]
        step = max(1, _VALUES_AT_ONCE // len(ranks))
        for start in range(0, resamples, step):
            count = min(step, resamples - start)
            id_draws = _bootstrap(len(inside), count, id_rng)
            ood_draws = _bootstrap(len(outside), count, ood_rng)
            parts.append(
                _from_ranks(id_ranks[id_draws], errors[id_draws], ood_ranks[ood_draws], levels)
            )
        results.append(np.vstack(parts))
    return np.array(results)


def _bootstrap(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw the positions of `count` resamples with replacement, one in each row."""
    return rng.integers(size, size=(count, size))


def _checked(scores: Any) -> np.ndarray:
    values = host_array(scores).astype(np.float64).ravel()
    if not len(values) or np.isnan(values).any():
        raise DataError("Each set of scores needs at least one, and no score may be NaN.")
    return values


def _checked_errors(is_wrong: Any, count: int) -> np.ndarray:
    errors = host_array(is_wrong).ravel()
    if len(errors) != count or not np.isin(errors, (0, 1)).all():
        raise DataError(
            f"is_wrong must be True or False for each of the {count} scores, as "
            f"`predictions != labels` is. It has {len(errors)} values of type {errors.dtype}."
        )
    return errors.astype(bool)


def _counts(ranks: np.ndarray, levels: int, where: np.ndarray | None = None) -> np.ndarray:
    """Count how often each rank occurs in each row, by default at all positions."""
    cells = ranks + levels * np.arange(len(ranks))[:, None]
    counted = cells.ravel() if where is None else cells[where]
    return np.bincount(counted, minlength=levels * len(ranks)).reshape(-1, levels)


def _from_ranks(
    id_ranks: np.ndarray, is_wrong: np.ndarray, ood_ranks: np.ndarray, levels: int
) -> np.ndarray:
    inside, outside = _counts(id_ranks, levels), _counts(ood_ranks, levels)
    below = inside.cumsum(1) - inside / 2  # a tie counts half
    auroc = (outside * below).sum(1) / (inside.sum(1) * outside.sum(1))
    aupr_in, accepted = _sweep(inside, outside)
    aupr_out, flagged = _sweep(outside[:, ::-1], inside[:, ::-1])
    risk_area = _risk_area(inside + outside, _counts(id_ranks, levels, is_wrong) + outside)
    return 100 * np.column_stack([auroc, aupr_in, aupr_out, accepted, flagged, risk_area])


def _risk_area(samples: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Compute each row's AURC from the numbers of samples and of errors at each level."""
    accepted = samples.cumsum(1)
    risk = errors.cumsum(1) / np.maximum(accepted, 1)
    return (samples * risk).sum(1) / accepted[:, -1]


def _sweep(positives: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute AUPR and the FPR at 95 % TPR, as the threshold passes one level after another."""
    true, false = positives.cumsum(1), negatives.cumsum(1)
    precision = np.where(true + false > 0, true / np.maximum(true + false, 1), 1)
    before = np.hstack([np.ones((len(true), 1)), precision[:, :-1]])
    area = (positives * (precision + before)).sum(1) / (2 * true[:, -1])
    reached = (20 * true >= 19 * true[:, -1:]).argmax(1)
    return area, false[np.arange(len(false)), reached] / false[:, -1]
