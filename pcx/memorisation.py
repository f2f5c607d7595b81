"""Calibrating a network that has memorised its training images.

Such a network treats its training images differently from new ones, so cross-fitted scores are
too low. Strongly changed views of the training images score much like new images.
"""

from collections.abc import Callable

import numpy as np
import torch

from pcx.binding import Binding
from pcx.data.batches import NO_LABEL, main_input, map_tensors
from pcx.data.sources import Indexed
from pcx.data.views import are_photos, changed_view
from pcx.errors import DataError
from pcx.prototypes.calibration import Calibration
from pcx.prototypes.fitting import Fit, Views
from pcx.store.reader import RelevanceStore
from pcx.support.progress import progress_bar

_PERFECT = 0.997  # training accuracy from which memorising is suspected
_PROBE_VIEWS, _MOST_VIEWS = 64, 1_000
_STRENGTHS = (1.0, 0.5, 0.0)
_STILL_RECOGNISED = 0.85  # views that are misclassified more often do not show the same class
_MEMORISED = 0.3  # share of views above the 95th percentile of their originals


def may_have_memorised(store: RelevanceStore) -> bool:
    labelled = store.labels != NO_LABEL
    return bool(labelled.any() and (store.labels == store.predictions)[labelled].mean() >= _PERFECT)


def _training_photos(binding: Binding) -> Indexed | None:
    try:
        if binding.model is None or not binding.has_pictures:
            return None
    except DataError:  # a store whose image folder has moved
        return None
    return binding.training if are_photos(main_input(binding.training.example(8))) else None


def fit_with_views(
    fit: Callable[[Views | None], tuple[Fit, np.ndarray]],
    binding: Binding,
    seed: int,
    progress: bool,
) -> Fit:
    """Call `fit`, and correct its calibration by changed views where memorising is suspected."""
    store = binding.store
    source = _training_photos(binding) if may_have_memorised(store) else None
    if source is None:
        return fit(None)[0]
    extractor = binding.extractor(source.example())
    order = np.random.default_rng(seed).permutation(len(store))[:_MOST_VIEWS]
    generator = torch.Generator().manual_seed(seed)

    def views_of(rows: np.ndarray, strength: float) -> Views:
        batches, parts = source.batches_of(store.indices[rows], extractor.engine.device), []
        for batch in progress_bar("Scoring changed views", progress, batches):
            x = main_input(batch.inputs)
            view = changed_view(x, strength, generator)
            inputs = map_tensors(batch.inputs, lambda t, x=x, view=view: view if t is x else t)  # type: ignore[misc]
            parts.append(extractor.predicted(batch._replace(inputs=inputs)))
        return Views(rows, *map(np.concatenate, zip(*parts, strict=True)))

    for strength in _STRENGTHS:
        probe = views_of(order[:_PROBE_VIEWS], strength)
        if (probe.labels == store.predictions[probe.rows]).mean() >= _STILL_RECOGNISED:
            break
    else:
        return fit(None)[0]
    result, scores = fit(probe)
    if (result.calibration.p_values(scores) <= 0.05).mean() < _MEMORISED:
        # New images lie somewhere between the training images and their views: take the middle.
        shift = max(float(np.median(scores - result.outlier_score[probe.rows])), 0) / 2
        result.calibration = Calibration("cross-fitted, shifted", result.calibration.scores + shift)
        return result
    if len(order) > _PROBE_VIEWS:
        rest = views_of(order[_PROBE_VIEWS:], strength)
        result, scores = fit(Views(*map(np.concatenate, zip(probe, rest, strict=True))))
    result.calibration = Calibration("cross-fitted views", scores)
    return result
