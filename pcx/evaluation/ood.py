"""The OOD benchmark: one pass over the images serves every detector."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from zennit.core import Composite

from pcx.data.classes import Classes, require_class_folders, require_matching_labels
from pcx.data.labels import NO_LABEL
from pcx.data.rows import Rows
from pcx.data.sources import Indexed, Source
from pcx.errors import DataError, ModelError, PCXError
from pcx.evaluation.ood_results import MEAN, OODResults, Scores
from pcx.extraction.filling import Extraction
from pcx.interpretation import CODE
from pcx.model.concept_model import ConceptModel
from pcx.model.tasks import BuiltIn, Classification, Embedding, task_of
from pcx.model.tasks.names import name_of
from pcx.prototypes.scores.catalogue import default_names, score_of, title_of
from pcx.prototypes.scores.protocol import Score, checked_scores, fitted_copy


def ood_benchmark(
    models: Any,
    train: Any,
    test: Any,
    ood: Mapping[str, Any],
    *,
    detectors: Any = None,
    layer: str | Sequence[str] | None = None,
    composite: str | Composite | None = None,
    classes: Classes = None,
    cache: str | Path | None = None,
    resamples: int = 500,
    device: str | torch.device | None = None,
    precision: str | None = None,
    progress: bool | None = None,
) -> OODResults:
    """Fit detectors on training data, and see how well they tell foreign data from ordinary data.

    One pass over each data set serves every score.

    Parameters
    ----------
    models : nn.Module, ConceptModel, fitted PCX, or a dict of them by name
    train, test
        Anything that `PCX.fit` takes. Folders get each model's own preprocessing. If `test` has
        labels that match the classes, `aurc` counts its misclassified samples as errors too.
    ood : dict
        Foreign data sets by name.
    detectors : list, or dict by title
        Each is a name (built in, or of pytorch-ood), a pair of a pytorch-ood name and its
        arguments, a `Score`, or a pytorch-ood object, which makes passes of its own. By default
        all built-in scores that suit the model.
    layer, composite, classes, device, precision, progress : optional
        As for `ConceptModel`. By default those of each model.
    cache : str or Path, optional
        A folder in which passes are kept, and reused when model and data are the same.
    resamples : int, default 500
        The bootstrap samples behind the intervals.

    Returns
    -------
    OODResults
    """
    if not isinstance(ood, Mapping) or not ood or MEAN in ood:
        raise DataError(f"ood must map at least one name, other than {MEAN!r}, to its data.")
    if not isinstance(models, Mapping):
        models = {_name_of(ConceptModel.of(models)): models}
    detectors = None if detectors is None else _by_title(detectors)
    if len(models) > 1 and any(map(_is_detector_object, (detectors or {}).values())):
        raise PCXError("A detector object belongs to one model. Benchmark the models one by one.")
    results, is_wrong = {}, {}
    for name, given in models.items():
        model = ConceptModel.of(
            given,
            layers=layer,
            composite=composite,
            classes=classes,
            device=device,
            precision=precision,
            progress=progress,
        )
        folder = Path(cache, quote(name, safe="")) if cache else None
        sets = {"test": test} | {f"ood {title}": data for title, data in ood.items()}
        scores, misclassified = _measure(model, train, sets, detectors, folder)
        if misclassified is not None:
            is_wrong[name] = misclassified
        for title, (inside, *outside) in scores.items():
            results[name, title] = Scores(inside, dict(zip(ood, outside, strict=True)))
    return OODResults(results, resamples, is_wrong)


def _measure(
    model: ConceptModel,
    train: Any,
    sets: Mapping[str, Any],
    detectors: Mapping[str, Any] | None,
    folder: Path | None,
) -> tuple[dict[str, list[np.ndarray]], np.ndarray | None]:
    """Each detector's scores for each of the sets, and which of the first are misclassified."""

    def path_of(title: str) -> Path | None:
        return None if folder is None else folder / f"{quote(title, safe=' ')}.h5"

    _require_task(model, detectors)
    training = Extraction(model, model.open_training(train), "label", keep_outputs=True)
    _require_task(training.model, detectors)  # the data has settled "auto"
    sources = [training.model.open(data) for data in sets.values()]
    are_indexed = all(isinstance(source, Indexed) for source in (training.source, *sources))
    if not are_indexed and not all(map(_reads_rows, (detectors or {}).values())):
        raise DataError("CODE and detector objects read the data again, so it is no stream.")
    # It is a cache, so a pass for other weights or data is made again, not refused.
    training_rows = training.fill(path_of("train"), overwrite="if different").rows()
    passes = [
        Extraction(training.model, source, "prediction", keep_outputs=True, adapt=False)
        .fill(path_of(title), overwrite="if different")
        .rows()
        for title, source in zip(sets, sources, strict=True)
    ]
    for title, rows in zip(sets, passes, strict=True):
        if not np.array_equal(rows.index, rows.table.sample_indices):
            raise DataError(
                f"The benchmark compares samples, but the task does not give each of {title!r} "
                "exactly one target. Compare the rows of run.predict with ood_metrics instead."
            )
    if detectors is None:
        detectors = _by_title(default_names(training_rows.head() is not None))
    scores = {}
    for title, detector in detectors.items():
        if _reads_rows(detector):
            fitted = fitted_copy(detector, training_rows)
            scores[title] = [checked_scores(fitted, rows) for rows in passes]
        else:
            scores[title] = _scores_on_images(detector, training.model, training.source, sources)
    return scores, _misclassified(passes[0], sources[0], training)


def _require_task(model: ConceptModel, detectors: Mapping[str, Any] | None) -> None:
    task = task_of(model.task)
    if isinstance(task, BuiltIn) and not isinstance(task, Classification):
        raise ModelError(
            f"The benchmark compares one class for each sample, but the task is {name_of(task)}. "
            "Compare the rows of run.predict with ood_metrics instead."
        )
    if isinstance(task, Embedding) and not all(map(_reads_rows, (detectors or {}).values())):
        raise ModelError(
            "CODE and detector objects read the model's own logits, but the task is embedding. "
            "Leave them out."
        )


def _misclassified(rows: Rows, test: Source, training: Extraction) -> np.ndarray | None:
    """Which test samples contradict their label. None without labels that match the classes."""
    labels, classes = rows.table.labels, training.extractor.classes
    try:
        if (labels == NO_LABEL).any() and isinstance(test, Indexed) and not test.files:
            for batch in test.batches(torch.device("cpu")):
                classes.numbers(batch)  # the pass has left out labels that cannot be read
        if (labels == NO_LABEL).all():
            return None
        require_class_folders(training.source.class_names or classes.names, test.class_names)
        classes.require_known(labels, rows.index)
        require_matching_labels(labels, rows.prediction)
    except DataError as problem:
        warnings.warn(
            f"aurc counts only OOD samples as errors, as it cannot use the test labels. {problem}",
            stacklevel=4,
        )
        return None
    return (labels != NO_LABEL) & (labels != rows.prediction)


def _scores_on_images(
    detector: Any, model: ConceptModel, train: Source, sources: list[Source]
) -> list[np.ndarray]:
    if detector is CODE:
        return list(map(CODE(model).fit(train).outlier_scores, sources))
    from pcx.evaluation.pytorch_ood import scores_on_images  # it needs the extra

    assert model.class_map is not None
    return scores_on_images(detector, train, model.class_map, sources)


def _by_title(given: Any) -> dict[str, Any]:
    """Each detector as a `Score`, unless it needs the images."""
    if isinstance(given, str | Score):
        given = [given]
    titled = given if isinstance(given, Mapping) else {title_of(each): each for each in given}
    if len(titled) < len(given):
        raise PCXError("Two detectors have the same name. Pass a mapping from titles to detectors.")
    return {title: _detector(each) for title, each in titled.items()}


def _detector(given: Any) -> Any:
    if isinstance(given, str) and given.upper() == "CODE":
        return CODE
    return given if _is_detector_object(given) else score_of(given)


def _is_detector_object(given: Any) -> bool:
    """Whether this has pytorch-ood's interface."""
    return hasattr(given, "requires_fit") and not isinstance(given, type)


def _reads_rows(detector: Any) -> bool:
    return detector is not CODE and not _is_detector_object(detector)


def _name_of(model: ConceptModel) -> str:
    return getattr(model.module, "hub_name", type(model.module).__name__)
