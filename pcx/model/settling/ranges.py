"""The ranges, references and tolerances of a regression."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from pcx.errors import DataError
from pcx.model.tasks import Regression
from pcx.prototypes.kernel_ridge import left_out_errors

_GROSS = 10  # median deviations
_SURE = 20.0  # the log-odds of being right, where no label says otherwise
_PRIOR_SAMPLES = 20  # how many samples all ranges together count for, in each one's rate of hits


def unreferenced(outputs: int) -> Regression:
    """A regression that explains the plain outputs, to learn the real one from."""
    lowest = np.full(outputs, np.finfo(np.float32).min, float)
    return Regression(
        ranges=2,
        references=lowest,
        tolerances=np.zeros(outputs),
        borders=lowest[:, None],
        hit_odds=np.zeros(2 * outputs),
    )


class Observed(NamedTuple):
    """Some training samples."""

    values: np.ndarray  # (samples, outputs), as predicted
    labels: np.ndarray | None  # likewise
    features: np.ndarray  # a table's columns, or else the last features


def with_ranges(task: Regression, observed: Observed, capacity: float) -> Regression:
    """Fill the task in. `capacity` is the model's number of weights for each training sample."""
    values, labels, features = observed
    outputs = np.arange(values.shape[1])
    if len(values) < 2 * task.ranges or (np.ptp(values, axis=0) == 0).any():
        raise DataError(
            f"Ranges need {2 * task.ranges} samples or more, with predictions that differ. Check "
            "the data and the model's weights."
        )
    references = _for_each("reference", task.reference, values.mean(0))
    borders = np.quantile(values, np.arange(1, task.ranges) / task.ranges, axis=0).T
    borders[outputs, np.abs(borders - references[:, None]).argmin(1)] = references
    spread = values.std(0) if labels is None else _spread_of_labels(values, labels)
    tolerances = _for_each("tolerance", task.tolerance, spread / 2)
    hit_odds = np.full(len(outputs) * task.ranges, _SURE)
    if labels is not None:
        is_known, is_hit = ~np.isnan(labels), np.abs(values - labels) <= tolerances
        # A model with room to memorise is not believed to beat a learner that is cross-validated.
        fair_hits = (left_out_errors(features, labels) <= tolerances).sum(0)
        doubt = min(capacity, 1) * (fair_hits < is_hit.sum(0))
        is_hit = (1 - doubt) * is_hit + doubt * is_known * fair_hits / is_known.sum(0).clip(1)
        classes = outputs * task.ranges + (values[..., None] >= borders).sum(2)
        known, hits = (
            np.bincount(classes.ravel(), x.ravel(), len(hit_odds)) for x in (is_known, is_hit)
        )
        overall = np.repeat((is_hit.sum(0) + 0.5) / (is_known.sum(0) + 1), task.ranges)
        hit_odds = logit((hits + _PRIOR_SAMPLES * overall) / (known + _PRIOR_SAMPLES))
    return replace(
        task, references=references, tolerances=tolerances, borders=borders, hit_odds=hit_odds
    )


def relevance_at(reference: float, values: np.ndarray, relevance: np.ndarray) -> np.ndarray:
    """Each concept's usual relevance where the output is `reference`, by a straight line.

    Where relevance adds up to the output, what is left of it adds up to the output minus the
    reference. At the mean output, this is the mean relevance.
    """
    deviations = values - values.mean()
    slopes = deviations @ relevance / (deviations @ deviations or 1)
    return relevance.mean(0) + slopes * (reference - values.mean())


def _for_each(name: str, given: object, default: np.ndarray) -> np.ndarray:
    if given is None:
        return default.astype(float)
    if np.size(given) not in (1, len(default)):  # type: ignore[arg-type]
        raise DataError(f"{name} needs one value, or one for each of {len(default)} outputs.")
    return np.full(len(default), given, float)


def _spread_of_labels(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    known = np.ma.masked_invalid(labels)
    # Gross errors among the labels must not widen the tolerance that is to find them.
    deviations = np.abs(known - np.ma.median(known, axis=0))
    limit = _GROSS * np.ma.median(deviations, axis=0)
    spread = np.ma.masked_where((deviations > limit) & (limit > 0), known).std(0).filled(0)
    error = np.ma.median(np.abs(values - known), axis=0).filled(0)
    if (is_off := (error > 1.5 * spread) & (spread > 0)).any():
        output = is_off.argmax()
        raise DataError(
            f"The labels do not seem to be what the model predicts: they are "
            f"{known[:, output].mean():.3g} +- {spread[output]:.3g}, and its output {output} is "
            f"{values[:, output].mean():.3g} +- {values[:, output].std():.3g}. Give them on the "
            "scale that it was trained on, or fit without them (unlabelled=True, --unlabelled). "
            "Labels that say what is present must be 0 or 1."
        )
    return np.where(spread > 0, spread, values.std(0))
