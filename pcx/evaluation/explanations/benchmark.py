"""One protocol for all methods: each batch is explained once, and every metric reads that."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcx.data.annotations import Regions, open_annotations, visible
from pcx.data.batches import NO_LABEL, label_array, main_input
from pcx.data.classes import label_problem
from pcx.data.sources import Indexed
from pcx.errors import DataError, PCXError
from pcx.evaluation.explanations.faithfulness import PERTURBATIONS, deletion, perturbation
from pcx.evaluation.explanations.overlap import Threshold, coverage, pointing_game, selected
from pcx.evaluation.explanations.results import PART, ExplanationResults, Pictures
from pcx.evaluation.explanations.robustness import NotApplicable, jpeg_stability, misalignment
from pcx.evaluation.explanations.sanity import randomisation
from pcx.interpretation import Explained, Method, Topics
from pcx.support.progress import progress_bar


class Case(NamedTuple):
    """What a metric may read of one batch."""

    explained: Explained
    labels: np.ndarray | None
    regions: list[Regions] | None
    units: int
    threshold: Threshold
    fill: Tensor

    def annotated(self) -> list[Regions]:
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
    progress: bool = True,
) -> ExplanationResults:
    """Score each method's explanations of the same random `test_samples` images.

    `annotations` is a folder (CUB-200's layout, trimaps or masks), or object masks
    `(samples, height, width)` of the inputs' size. Methods that are not fitted yet learn from
    `train`. Each image's `top` units are mapped, and the first `probed` perturbed and deleted.
    """
    metrics = [metrics] if isinstance(metrics, str) else metrics
    if unknown := [name for name in metrics if name not in METRICS]:
        raise PCXError(f"There is no metric {unknown[0]!r}. These are: {', '.join(METRICS)}.")
    if not (
        isinstance(methods, Mapping)
        and methods
        and all(isinstance(m, Method) for m in methods.values())
    ):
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
            method.fit(train)
        method.require_fitted()
    results = ExplanationResults()
    for name, method in methods.items():
        source, frames = sources[name], []
        example = main_input(source.example(64)).float().cpu()
        display, fill = method.display(source, example), example.mean((0, 2, 3))
        pictures = results.pictures[name] = Pictures([], [])
        with progress_bar(name, progress, total=source.size) as bar:
            for batch in source.batches(torch.device("cpu")):
                explained = method.explain(main_input(batch.inputs), top, display)
                labels, own = label_array(batch), regions[name]
                method.class_map(explained.inputs).require_known(labels, batch.indices)
                case = Case(
                    explained, None if (labels == NO_LABEL).any() else labels,
                    own and [own(index) for index in batch.indices], probed, threshold, fill,
                )  # fmt: skip
                known = {
                    "method": name,
                    "index": batch.indices,
                    "label": labels,
                    "prediction": explained.labels.numpy(),
                }
                known |= {"file": [source.files[i] for i in batch.indices]} if source.files else {}
                parts = [pd.DataFrame(known)]
                for metric in metrics:
                    try:
                        parts.append(METRICS[metric](case))
                    except NotApplicable as reason:
                        results.not_applicable[name, metric] = str(reason)
                frames.append(pd.concat(parts, axis=1))
                pictures.add([display(x) for x in explained.inputs], explained.combined.numpy())
                bar.update(len(labels))
        frame = pd.concat(frames)
        if len(frame) >= 50 and (
            problem := label_problem(*frame[["label", "prediction"]].to_numpy().T)
        ):
            raise DataError(problem)
        if isinstance(method, Topics) and (frame["label"] != NO_LABEL).all():
            results.completeness[name] = method.completeness(source)
        results.samples = pd.concat([results.samples, frame], ignore_index=True)
    return results


def _sampled(method: Method, data: Any, count: int, seed: int) -> Indexed:
    source = method.open(data)
    if not isinstance(source, Indexed) or source.is_random:
        raise DataError("Test images must be read by index and without random augmentation.")
    return source.sampled(count, np.random.default_rng(seed))


def _regions(annotations: Any, source: Indexed) -> Any:
    """A function from a data set index to its regions, or None."""
    if annotations is None:
        return None
    if not hasattr(annotations, "regions"):
        if len(annotations) != len(source.dataset):
            raise DataError(f"There are {len(annotations)} masks for {len(source.dataset)} images.")
        pointing_game(main_input(source.example())[0, 0].abs(), annotations[source.indices[0]])
        return lambda index: visible(np.asarray(annotations[index]).squeeze() > 0, {})
    files, preprocessing = source.files, source.preprocessing
    if not files or preprocessing is None:
        raise DataError(
            "Annotations in a folder need image files whose transform only resizes, crops and "
            "normalises. Pass the images' folder, or masks of the inputs' size as an array."
        )
    annotations.regions(Path(files[source.indices[0]]), preprocessing)
    return lambda index: annotations.regions(Path(files[index]), preprocessing)
