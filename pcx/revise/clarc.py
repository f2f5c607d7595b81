"""Class Artifact Compensation (Anders et al. 2022; Dreyer et al. 2024), and an oblique form."""

from typing import Any

import numpy as np
from torch import nn

from pcx.prototypes.precision import from_deviations
from pcx.revise.copies import attach_shift, copy_of
from pcx.revise.direction import Direction, fit_svm
from pcx.revise.training import Schedule
from pcx.revise.tuning import FineTuning

METHODS = ("oblique", "p-clarc", "reactive", "a-clarc", "rr-clarc")


def along(
    model: nn.Module, direction: Direction, method: str, schedule: Schedule, penalty: float
) -> nn.Module:
    """A copy of the model that is corrected along one direction."""
    if method in ("a-clarc", "rr-clarc"):
        direction.require_weights(direction.concept_model)  # training starts from its copy
        tuning = FineTuning(direction, penalty if method == "rr-clarc" else None, schedule.seed)
        return copy_of(model, tuning.run(schedule.by_default(500, 0.1)))
    corrected = copy_of(model)
    _project(corrected, direction, method)
    return corrected


def _project(model: nn.Module, direction: Direction, method: str) -> None:
    """Attach the hook that shifts the layer's output along the direction."""
    clean = direction.features[direction.clean]
    numbers: dict[str, Any] = {"vector": direction.vector, "level": direction.clean_level}
    if method == "reactive":
        weights, bias = fit_svm(direction.features[direction.given], clean)
        numbers["gate"] = np.append(weights, bias)
    elif method == "oblique":
        weights = _minimum_variance_filter(clean, direction.vector)
        numbers["meter"] = weights
        numbers["level"] = (clean @ weights).mean()
    attach_shift(model, direction.extractor.engine, direction.layer, numbers, direction.pooling)


def _minimum_variance_filter(clean: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """The linear function that gives 1 for `vector`, and varies least among clean samples.

    Ordinary samples also differ along the vector itself. Reading that, as P-ClArC does, takes
    useful evidence away with the artifact.
    """
    count, channels = clean.shape
    deviations = (clean - clean.mean(0, dtype=np.float64)) / np.sqrt(count)
    ridge = np.square(deviations).sum() / (count + channels) or 1.0
    weights = from_deviations(deviations, np.full(channels, ridge), None).times(vector)
    return weights / (weights @ vector)
