"""How well outlier scores separate OOD from in-distribution samples. Only ranks matter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pcx.errors import DataError

METRICS = ("auroc", "aupr_in", "aupr_out", "ood_accepted_at_95", "id_flagged_at_95")
_VALUES_AT_ONCE = 2_000_000


def ood_metrics(id_scores: Any, ood_scores: Any) -> dict[str, float]:
    """In percent, for scores that are higher for stranger samples.

    `aupr_in` and `aupr_out` are trapezoid areas with that side as the positive class. "FPR at 95 %
    TPR" has two meanings: `ood_accepted_at_95` when 95 % of in-distribution samples are kept, and
    `id_flagged_at_95` when 95 % of OOD samples are caught.
    """
    return dict(zip(METRICS, resampled(id_scores, [ood_scores], 0)[0, 0].tolist(), strict=True))


def resampled(id_scores: Any, ood_sets: Sequence[Any], resamples: int, seed: int = 0) -> np.ndarray:
    """Metrics `(sets, 1 + resamples, metrics)`: as measured, then for bootstrap resamples.

    Every set meets the same resamples of the in-distribution scores, so their mean is valid too.
    """
    inside, results = _checked(id_scores), []
    for number, outside in enumerate(map(_checked, ood_sets), 1):
        levels, ranks = np.unique(np.r_[inside, outside], return_inverse=True)
        sides = list(zip(np.split(ranks, [len(inside)]), (0, number), strict=True))
        generators = [np.random.default_rng([seed, stream]) for _, stream in sides]
        parts = [_from_counts(*(_counts(own[None], len(levels)) for own, _ in sides))]
        step = max(1, _VALUES_AT_ONCE // len(ranks))
        for start in range(0, resamples, step):
            draws = (
                own[generator.integers(len(own), size=(min(step, resamples - start), len(own)))]
                for (own, _), generator in zip(sides, generators, strict=True)
            )
            parts.append(_from_counts(*(_counts(draw, len(levels)) for draw in draws)))
        results.append(np.vstack(parts))
    return np.array(results)


def _checked(scores: Any) -> np.ndarray:
    values = np.asarray(scores, dtype=np.float64).ravel()
    if not len(values) or np.isnan(values).any():
        raise DataError("Each side needs at least one score, and no score may be NaN.")
    return values


def _counts(ranks: np.ndarray, levels: int) -> np.ndarray:
    """For each row of ranks, how often each occurs."""
    offsets = levels * np.arange(len(ranks))[:, None]
    return np.bincount((ranks + offsets).ravel(), minlength=levels * len(ranks)).reshape(-1, levels)


def _from_counts(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    below = inside.cumsum(1) - inside / 2  # a tie counts half
    auroc = (outside * below).sum(1) / (inside.sum(1) * outside.sum(1))
    aupr_in, accepted = _sweep(inside, outside)
    aupr_out, flagged = _sweep(outside[:, ::-1], inside[:, ::-1])
    return 100 * np.column_stack([auroc, aupr_in, aupr_out, accepted, flagged])


def _sweep(positives: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """AUPR, and FPR at 95 % TPR, as the threshold takes in one level after another."""
    true, false = positives.cumsum(1), negatives.cumsum(1)
    precision = np.where(true + false > 0, true / np.maximum(true + false, 1), 1)
    before = np.hstack([np.ones((len(true), 1)), precision[:, :-1]])
    area = (positives * (precision + before)).sum(1) / (2 * true[:, -1])
    reached = (20 * true >= 19 * true[:, -1:]).argmax(1)
    return area, false[np.arange(len(false)), reached] / false[:, -1]
