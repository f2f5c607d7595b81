"""Class Artifact Compensation (Anders et al. 2022; Dreyer et al. 2024), and an oblique form."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pcx.errors import ModelError, PCXError
from pcx.model.checkpoints import read_weights
from pcx.model.concept_model import ConceptModel
from pcx.model.weights import with_weights
from pcx.prototypes.precision import from_deviations
from pcx.relevance.arrangements import AS_RETURNED
from pcx.relevance.private import device_of, unwrapped_copy
from pcx.relevance.shift import attach
from pcx.revise.direction import Direction, find_direction, fit_svm
from pcx.revise.tuning import FineTuning

METHODS = ("oblique", "p-clarc", "reactive", "a-clarc", "rr-clarc")


def correct(
    model: Any,
    layer: str | None,
    data: Any,
    samples: Any,
    *,
    method: str = "oblique",
    steps: int = 500,
    rate: float = 0.1,
    penalty: float = 1.0,
    random_state: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> nn.Module:
    """Make a copy of a model that does not rely on what some samples have in common.

    Parameters
    ----------
    model : nn.Module, ConceptModel or fitted PCX
        A classifier. It is left as it is.
    layer, data, samples
        As for `find_direction`. `samples` may also be a `Direction`, whose settings then apply.
    method : {"oblique", "p-clarc", "reactive", "a-clarc", "rr-clarc"}, default "oblique"
        "p-clarc" moves every input to the clean level along the direction, and "reactive" only
        those in which a classifier finds the artifact. "oblique" moves each only as far as it has
        the artifact. "a-clarc" trains the layers above `layer` with the artifact added, and
        "rr-clarc" with a penalty on the gradient along it.
    steps : int, default 500
        The number of training steps.
    rate : float, default 0.1
        The learning rate, relative to the size of each layer's weights.
    penalty : float, default 1
        The weight of the penalty in "rr-clarc".
    random_state : int, default 0
        The seed for training.
    progress : bool, optional
        Whether long work shows a progress bar. By default as for `model`.
    **options
        Further parameters of `find_direction`.

    Returns
    -------
    nn.Module
        The corrected model, of the same class and in evaluation mode.

    Examples
    --------
    >>> model = nn.Sequential(nn.Identity(), nn.Linear(2, 2, bias=False))
    >>> _ = nn.init.eye_(model[1].weight)
    >>> X = torch.tensor([[0.0, 1.0]] * 8 + [[0.0, 5.0]] * 2)  # the last two have an artifact
    >>> corrected = correct(model, "0", X, [8, 9])
    >>> model(X[9:]).tolist(), corrected(X[9:]).tolist()
    ([[0.0, 5.0]], [[0.0, 1.0]])
    """
    method = _method_name(method)
    if not (steps > 0 and rate > 0 and penalty > 0):
        raise PCXError("steps, rate and penalty must be positive.")
    model = ConceptModel.of(model, progress=progress)
    if isinstance(samples, Direction):
        direction = samples
        _require_same_settings(direction, model, layer, options)
    else:
        direction = find_direction(model, layer, data, samples, **options)
    if progress is None:
        progress = model.progress and direction.concept_model.progress
    with torch.inference_mode(False):
        corrected = unwrapped_copy(model.module).eval()
        vars(corrected).pop("hub_name", None)  # it is no longer the hub's model
        if method in ("a-clarc", "rr-clarc"):
            direction.require_weights(direction.concept_model)  # training starts from its copy
            tuning = FineTuning(direction, penalty if method == "rr-clarc" else None, random_state)
            corrected.load_state_dict(corrected.state_dict() | tuning.run(steps, rate, progress))
        else:
            _project(corrected, direction, method)
    return corrected


def load(model: Any, path: str | Path) -> nn.Module:
    """Load a corrected model from a file of its state dict.

    Parameters
    ----------
    model : nn.Module, ConceptModel or fitted PCX
        A model of the same make as the uncorrected one. It is left as it is.
    path : str or Path

    Returns
    -------
    nn.Module
        The corrected model, in evaluation mode.
    """
    module = ConceptModel.of(model).module
    state = read_weights(Path(path))
    return with_weights(unwrapped_copy(module), state, path, type(module).__name__).eval()


def _method_name(method: str) -> str:
    """The entry of `METHODS` for a spelling such as the papers' "P-ClArC"."""
    names = {name.replace("-", ""): name for name in METHODS} | {"reactivepclarc": "reactive"}
    letters = re.sub(r"[\W_]", "", str(method)).lower()
    if letters not in names:
        raise PCXError(f"method must be one of {', '.join(METHODS)}, not {method!r}.")
    return names[letters]


def _require_same_settings(
    direction: Direction, model: ConceptModel, layer: str | None, options: dict[str, Any]
) -> None:
    direction.require_weights(model)
    if layer not in (None, direction.layer.name):
        raise PCXError(f"The direction lies in {direction.layer.name!r}. Give that layer, or None.")
    if options:
        raise PCXError(f"The direction is found already. Give {list(options)} to find_direction.")


def _project(model: nn.Module, direction: Direction, method: str) -> None:
    """Attach the hook that shifts the layer's output along the direction."""
    layer, layers = direction.layer, direction.extractor.engine.layers
    if layers.calls[layer.site.module] > 1:
        raise ModelError(
            f"{layer.site.module!r} runs several times. Choose a layer that runs once."
        )
    clean = direction.features[direction.clean]
    numbers: dict[str, Any] = {"vector": direction.vector, "level": direction.clean_level}
    if method == "reactive":
        weights, bias = fit_svm(direction.features[direction.given], clean)
        numbers["gate"] = np.append(weights, bias)
    elif method == "oblique":
        weights = _minimum_variance_filter(clean, direction.vector)
        numbers["meter"] = weights
        numbers["level"] = (clean @ weights).mean()
    dtype = next(model.parameters(), torch.empty(0)).dtype
    buffers = {
        name: torch.tensor(value, dtype=dtype, device=device_of(model))
        for name, value in numbers.items()
    }
    if layer.site not in layers.all or layer.arrangement != AS_RETURNED:
        raise ModelError(
            f"{layer.name!r} is no module's output with one row for each sample, so a shift "
            "cannot be attached to it. Choose another layer, or a method that trains."
        )
    parts = [site for site in layers.all if site.module == layer.site.module]
    assert layer.batch_axis is not None and layer.axis is not None
    by_maximum = int(direction.pooling == "max")
    layout = [parts.index(layer.site), layer.batch_axis, layer.axis, by_maximum]
    attach(model.get_submodule(layer.site.module), layout, buffers)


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
