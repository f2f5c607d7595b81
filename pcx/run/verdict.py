"""From explained rows to a verdict on each."""

import warnings
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import expit

from pcx.data.classes import NO_CLASS
from pcx.data.labels import NO_LABEL
from pcx.data.rows import Rows
from pcx.errors import PCXError
from pcx.prototypes.matching import NO_PROTOTYPE
from pcx.results import Prediction
from pcx.run.fit import Fit


def check_rate(rate: Any) -> None:
    """Refuse a false-alarm rate that is no share."""
    if not (isinstance(rate, Real) and 0 < float(rate) < 1):
        raise PCXError(f"false_alarm_rate must lie between 0 and 1, such as 0.05, not {rate!r}.")


def judge(
    rows: Rows, files: np.ndarray | None, fit: Fit, names: list[str], false_alarm_rate: float
) -> Prediction:
    """The verdict on each row. `files` are the rows' image files, if they have any."""
    check_rate(false_alarm_rate)
    if not fit.calibration.can_flag(false_alarm_rate):
        warnings.warn(
            f"{len(fit.calibration.scores)} calibration samples are too few to flag anything at a "
            f"false-alarm rate of {false_alarm_rate}. Calibrate on more, or raise the rate.",
            stacklevel=3,
        )
    labels, vectors, found = rows.prediction, rows.relevance, fit.assess(rows)
    if fit.score is None:
        reasons = fit.tests.reasons(found.tests, fit.is_held_out)
        lacks_prototypes = (found.match.prototype == NO_PROTOTYPE) & fit.tests.needs_prototypes
        reasons = np.where(lacks_prototypes, "the predicted class has no prototypes", reasons)
    else:
        reasons = np.full(len(rows), f"strange by the score {fit.score.title}")
    reasons = np.where(labels != NO_LABEL, reasons, "the input gives NaN or infinite values")
    p_values = fit.calibration.p_values(found.scores)
    is_outlier = p_values <= false_alarm_rate
    prototype_names, marks = fit.notes.of_samples(labels, found.match.prototype)
    unknown = np.full(len(rows), np.nan)
    has_certainty = rows.table.has("samples/log_odds")  # a store of format version 1 has not
    has_confidence = has_certainty and rows.value is None
    names = ["" if name == NO_CLASS else name for name in names]
    return Prediction(
        index=rows.index,
        file=np.full(len(rows), None) if files is None else files,
        label=labels,
        class_name=np.array([names[label] if label >= 0 else "" for label in labels], object),
        confidence=expit(rows.column("log_odds").astype(float)) if has_confidence else unknown,
        p_error=fit.error_model(rows, found.scores) if has_certainty else unknown,
        outside_output=rows.column("outside_output") if has_certainty else np.full(len(rows), -1),
        prototype=found.match.prototype,
        prototype_name=prototype_names,
        mark=marks,
        log_likelihood=found.match.log_likelihood,
        outlier_score=found.scores,
        p_value=p_values,
        is_outlier=is_outlier,
        reason=np.where(is_outlier, reasons, "").astype(object),
        relevance=vectors,
        tests=found.tests,
        target=rows.number if not fit.tests.needs_prototypes else None,
        value=rows.value,
        input_box=rows.box,
        mask=rows.mask,
        test_names=tuple(fit.tests.names),
        calibration=fit.calibration.kind,
    )
