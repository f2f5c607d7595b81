"""One protocol for all methods: each batch is explained once, and every metric reads that."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcx.data.annotations import Regions, open_annotations, visible
from pcx.data.batches import Batch, main_input
from pcx.data.classes import require_matching_labels
from pcx.data.labels import NO_LABEL
from pcx.data.sources import Indexed
from pcx.errors import DataError, PCXError
from pcx.evaluation.explanations.faithfulness import PERTURBATIONS, deletion, perturbation
from pcx.evaluation.explanations.overlap import Threshold, coverage, pointing_game, selected
from pcx.evaluation.explanations.results import PART, ExplanationResults, Pictures
from pcx.evaluation.explanations.robustness import NotApplicable, jpeg_stability, misalignment
from pcx.evaluation.explanations.sanity import randomisation
from pcx.interpretation import Explained, Method, Topics
from pcx.support.devices import CPU, host_array

_SAMPLES_TO_CHECK_LABELS = 50
RegionsOf = Callable[[int], Regions]  # from a data set index


class Scoring(NamedTuple):
    """How every method is scored: the parameters of `explanation_benchmark`."""

    metrics: Sequence[str]
    top: int
    probed: int
    threshold: Threshold


class Case(NamedTuple):
    """What a metric may read of one batch."""

    explained: Explained
    labels: np.ndarray | None
    regions: list[Regions] | None
    units: int
    threshold: Threshold
    fill: Tensor

    def annotated(self) -> list[Regions]:
        """Give the regions of each sample, for a metric that cannot do without them."""
        if self.regions is None:
            raise NotApplicable("no annotations were given")
        return self.regions


def _pointing(case: Case) -> pd.DataFrame:
    rows, explained = [], case.explained
    for maps, weights, (mask, _) in zip(
        explained.maps, explained.weights, case.annotated(), strict=True
    ):
        # A method that names no unit points nowhere.
        maps = maps[weights > 0] if weights.any() else maps[:1] * 0
        rows.append(
            {
                f"pointing_{kind}": pointing_game(maps, [mask] * len(maps), kind).mean()
                for kind in ("peak", "mask", "energy")
                if mask is not None
            }
        )
    return pd.DataFrame(rows)


def _coverage(case: Case) -> pd.DataFrame:
    rows = []
    for heat, (whole, parts) in zip(case.explained.combined.numpy(), case.annotated(), strict=True):
        masks = {f"{PART}{name}": mask for name, mask in parts.items()}
        masks |= {} if whole is None else {"object_iou": whole}
        rows.append({k: coverage(heat, mask, case.threshold)[0] for k, mask in masks.items()})
    return pd.DataFrame(rows)


def _perturbation(case: Case) -> pd.DataFrame:
    each = perturbation(case.explained, case.units)
    focused = each[list(PERTURBATIONS)]
    dual = each.drop(columns=focused.columns)
    means = {"perturbation": focused.mean(axis=1), "perturbation_dual": dual.mean(axis=1)}
    return each.add_prefix("perturbation_").assign(**means)


METRICS: dict[str, Callable[[Case], pd.DataFrame]] = {
    "pointing": _pointing,
    "coverage": _coverage,
    "perturbation": _perturbation,
    "deletion": lambda c: pd.DataFrame({"deletion": deletion(c.explained, c.units, fill=c.fill)}),
    "jpeg": lambda c: jpeg_stability(c.explained, c.labels).add_prefix("jpeg_"),
    "misalignment": lambda c: misalignment(c.explained, c.labels).add_prefix("misalignment_"),
    "randomisation": lambda c: randomisation(c.explained).add_prefix("randomised_"),
}


@torch.inference_mode(False)
def explanation_benchmark(
    methods: Mapping[str, Method],
    test: Any,
    annotations: Any = None,
    *,
    train: Any = None,
    metrics: Sequence[str] = tuple(METRICS),
    test_samples: int = 100,
    top: int = 10,
    probed: int = 1,
    threshold: Threshold = "otsu",
    random_state: int = 0,
    progress: bool | None = None,
) -> ExplanationResults:
    """Score each method's explanations of the same random test images.

    Parameters
    ----------
    methods : mapping of str to Method
        The methods by name. Each has its own model and settings.
    test : tensor, tuple, Dataset, DataLoader or path
        Images that can be read by index, without random augmentation.
    annotations : path or array of shape (samples, height, width), optional
        A folder (CUB-200's layout, trimaps or masks), or object masks of the inputs' size.
    train : tensor, tuple, Dataset, DataLoader or path, optional
        Methods that are not fitted yet learn from this.
    metrics : list of str, optional
        Some of "pointing", "coverage", "perturbation", "deletion", "jpeg", "misalignment" and
        "randomisation". By default all.
    test_samples : int, default 100
        The most images to draw from `test`.
    top : int, default 10
        The number of each image's units that are mapped.
    probed : int, default 1
        The number of those that are perturbed and deleted.
    threshold : {"otsu", "mean", "quantile"} or float, default "otsu"
        As for `coverage`.
    random_state : int, default 0
        Decides which images are drawn.
    progress : bool, optional
        Whether long work, fitting included, shows a progress bar. By default as for each method.

    Returns
    -------
    ExplanationResults
        The scores of each method and sample, with tables and figures.
    """
    metrics = [metrics] if isinstance(metrics, str) else metrics
    if unknown := [name for name in metrics if name not in METRICS]:
        raise PCXError(f"There is no metric {unknown[0]!r}. These are: {', '.join(METRICS)}.")
    given = list(methods.values()) if isinstance(methods, Mapping) else []
    if not given or not all(isinstance(method, Method) for method in given):
        raise PCXError("methods must map names to methods, as in {'PCX': Concepts(model)}.")
    if min(test_samples, top, probed) < 1:
        raise PCXError("test_samples, top and probed must be at least 1.")
    selected(np.zeros((1, 1)), threshold)  # mistakes should not cost a pass
    if isinstance(annotations, str | Path):
        annotations = open_annotations(annotations)
    sources = {name: _sampled(m, test, test_samples, random_state) for name, m in methods.items()}
    regions = {name: _regions(annotations, source) for name, source in sources.items()}
    for method in methods.values():
        if method.needs_fit and train is not None:
            with _showing_progress(method, progress):
                method.fit(train)
        method.require_fitted()
    scoring = Scoring(metrics, top, probed, threshold)
    results = ExplanationResults()
    for name, method in methods.items():
        with _showing_progress(method, progress):
            _add_scores(results, name, method, sources[name], regions[name], scoring)
    return results


@contextmanager
def _showing_progress(method: Method, progress: bool | None) -> Iterator[None]:
    """Override the method's own setting for a while. A copy would leave the method unfitted."""
    before = method.concept_model.progress
    method.concept_model.progress = before if progress is None else progress
    try:
        yield
    finally:
        method.concept_model.progress = before


def _add_scores(
    results: ExplanationResults,
    name: str,
    method: Method,
    source: Indexed,
    regions_of: RegionsOf | None,
    scoring: Scoring,
) -> None:
    example = main_input(source.example(64)).float().cpu()
    display = method.display(source, example)
    mean_colour = example.mean((0, 2, 3))

    def score(batch: Batch) -> tuple[Explained, pd.DataFrame]:
        labels = method.class_map(example).numbers(batch)
        method.class_map(example).require_known(labels, batch.indices)
        explained = method.explain(main_input(batch.inputs), scoring.top, display)
        case = Case(
            explained,
            labels=None if (labels == NO_LABEL).any() else labels,
            regions=None if regions_of is None else list(map(regions_of, batch.indices)),
            units=scoring.probed,
            threshold=scoring.threshold,
            fill=mean_colour,
        )
        about = pd.DataFrame({"method": name, "index": batch.indices, "label": labels})
        about["prediction"] = explained.labels.numpy()
        if source.files:
            about["file"] = [source.files[index] for index in batch.indices]
        parts = [about]
        for metric in scoring.metrics:
            try:
                parts.append(METRICS[metric](case))
            except NotApplicable as reason:
                results.not_applicable[name, metric] = str(reason)
        return explained, pd.concat(parts, axis=1)

    frames = []
    pictures = results.pictures[name] = Pictures([], [])
    # The metrics change images on the CPU, wherever the model runs.
    for _, (explained, frame) in method.concept_model.run(source, score, name, CPU):
        frames.append(frame)
        pictures.add([display(x) for x in explained.inputs], explained.combined.numpy())
    samples = pd.concat(frames)
    if len(samples) >= _SAMPLES_TO_CHECK_LABELS:
        require_matching_labels(samples["label"].to_numpy(), samples["prediction"].to_numpy())
    if isinstance(method, Topics) and (samples["label"] != NO_LABEL).all():
        results.completeness[name] = method.completeness(source)
    results.samples = pd.concat([results.samples, samples], ignore_index=True)


def _sampled(method: Method, data: Any, count: int, seed: int) -> Indexed:
    source = method.open(data)
    if not isinstance(source, Indexed) or source.is_random:
        raise DataError("Test images must be read by index and without random augmentation.")
    return source.sampled(count, np.random.default_rng(seed))


def _regions(annotations: Any, source: Indexed) -> RegionsOf | None:
    if annotations is None:
        return None
    if not hasattr(annotations, "regions"):
        if len(annotations) != len(source.dataset):
            raise DataError(f"There are {len(annotations)} masks for {len(source.dataset)} images.")
        pointing_game(main_input(source.example())[0, 0].abs(), annotations[source.indices[0]])
        return lambda index: visible(host_array(annotations[index]).squeeze() > 0, {})
    files, preprocessing = source.files, source.preprocessing
    if not files or preprocessing is None:
        raise DataError(
            "Annotations in a folder need image files whose transform only resizes, crops and "
            "normalises. Pass the images' folder, or masks of the inputs' size as an array."
        )
    annotations.regions(Path(files[source.indices[0]]), preprocessing)
    return lambda index: annotations.regions(Path(files[index]), preprocessing)
