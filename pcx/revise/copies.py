"""Corrected copies of a model: making them, and loading them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pcx.errors import ModelError
from pcx.model.checkpoints import read_weights
from pcx.model.concept_model import ConceptModel
from pcx.model.weights import with_weights
from pcx.relevance.arrangements import AS_RETURNED
from pcx.relevance.engine import Engine
from pcx.relevance.layers import Layer
from pcx.relevance.private import device_of, unwrapped_copy
from pcx.relevance.shift import Pooling, attach


def copy_of(model: nn.Module, weights: Mapping[str, Tensor] | None = None) -> nn.Module:
    """A copy in evaluation mode, with some other `weights`."""
    copy = unwrapped_copy(model).eval()
    vars(copy).pop("hub_name", None)  # it is no longer the hub's model
    if weights:
        copy.load_state_dict(copy.state_dict() | dict(weights))
    return copy


def can_shift(engine: Engine, layer: Layer) -> bool:
    """Whether the layer is a module's output that comes once, with one row for each sample."""
    is_output = layer.site in engine.layers.all and layer.arrangement == AS_RETURNED
    return is_output and engine.layers.calls[layer.site.module] == 1


def attach_shift(
    model: nn.Module,
    engine: Engine,
    layer: Layer,
    numbers: Mapping[str, Any],
    pooling: Pooling = "mean",
) -> None:
    """Give a model the hook that shifts a layer's output."""
    if not can_shift(engine, layer):
        raise ModelError(
            f"{layer.name!r} runs several times, or is no module's output with one row for each "
            "sample, so a shift cannot be attached to it. Choose another layer, or a method that "
            "trains."
        )
    dtype = next(model.parameters(), torch.empty(0)).dtype
    buffers = {
        name: torch.as_tensor(value, dtype=dtype, device=device_of(model)).contiguous()
        for name, value in numbers.items()
    }
    parts = [site for site in engine.layers.all if site.module == layer.site.module]
    assert layer.batch_axis is not None and layer.axis is not None
    layout = [parts.index(layer.site), layer.batch_axis, layer.axis, int(pooling == "max")]
    attach(model.get_submodule(layer.site.module), layout, buffers)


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
