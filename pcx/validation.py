"""From new samples to a verdict on each."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from pcx.binding import REFIT, Binding
from pcx.data.preprocessing import require_normalisation
from pcx.data.transfer import sent_ahead
from pcx.prototypes.bank import NO_PROTOTYPE
from pcx.prototypes.fitting import Fit
from pcx.results import Prediction
from pcx.store.files import require_match
from pcx.store.reader import RelevanceStore
from pcx.support.progress import progress_bar


class Rows(NamedTuple):
    """Samples with their predicted classes, and their relevance for those."""

    indices: np.ndarray
    labels: np.ndarray
    vectors: np.ndarray
    totals: np.ndarray
    files: np.ndarray | None = None


def predicted_rows(binding: Binding, data: Any, progress: bool) -> Rows:
    if isinstance(data, RelevanceStore):
        keys = ("weights", "composite", "classes", "concepts", "output")
        own = {key: binding.store.fingerprint[key] for key in keys}
        require_match(data.fingerprint, own, data.path, REFIT)
        axis = data.concept_axis(binding.layer)
        require_match(
            {"concept_axis": axis}, {"concept_axis": binding.concept_axis}, data.path, REFIT
        )
        require_normalisation(
            binding.store.description["normalisation"], data.description["normalisation"]
        )
        vectors, totals = data.as_predicted(binding.layer, np.arange(len(data)))
        return Rows(data.indices, np.array(data.predictions), vectors, totals, data.files)
    source = binding.open(data)
    extractor, parts = binding.extractor(source.example()), []
    with progress_bar("Predicting", progress and source.size != 1, total=source.size) as bar:
        device = extractor.engine.device
        for _, batch in sent_ahead(source.batches(device), device):
            parts.append((batch.indices, *extractor.predicted(batch)))
            bar.update(len(batch.indices))
    rows = Rows(*map(np.concatenate, zip(*parts, strict=True)))
    return (
        rows._replace(files=np.array(source.files, object)[rows.indices]) if source.files else rows
    )


def judge(rows: Rows, fit: Fit, names: list[str], false_alarm_rate: float) -> Prediction:
    if not fit.calibration.can_flag(false_alarm_rate):
        warnings.warn(
            f"{len(fit.calibration.scores)} calibration samples are too few to flag anything at a "
            f"false-alarm rate of {false_alarm_rate}. Calibrate on more, or raise the rate.",
            stacklevel=3,
        )
    match = fit.bank.match(rows.labels, rows.vectors)
    scores = fit.bank.scores(rows.labels, match.distance, rows.totals)
    p_values = fit.calibration.p_values(scores)
    flagged = p_values <= false_alarm_rate
    reasons = np.select(
        [match.prototype == NO_PROTOTYPE, flagged],
        ["the predicted class has no prototypes", "unlike the prototypes of its class"],
        "",
    )
    prototype_names, marks = fit.notes.of_samples(rows.labels, match.prototype)
    return Prediction(
        index=rows.indices,
        file=np.full(len(scores), None) if rows.files is None else rows.files,
        label=rows.labels,
        class_name=np.array([names[label] for label in rows.labels], object),
        prototype=match.prototype,
        prototype_name=prototype_names,
        mark=marks,
        log_likelihood=match.log_likelihood,
        outlier_score=scores,
        p_value=p_values,
        is_outlier=flagged,
        reason=reasons.astype(object),
        relevance=rows.vectors,
        calibration=fit.calibration.kind,
    )
