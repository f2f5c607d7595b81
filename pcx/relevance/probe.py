"""What a model does with made-up inputs. That tells models apart that share their weights."""

import math
from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from pcx.data.batches import Inputs, main_input, map_tensors
from pcx.errors import PCXError
from pcx.relevance.engine import Engine
from pcx.relevance.network import Network
from pcx.relevance.private import is_out_of_memory, own_torch_state
from pcx.relevance.shrinking import cropped, small_passes
from pcx.relevance.state import Place, differences, state_of

_SAMPLES = 2  # some models cannot run on one
_ONLY_INPUT = ""
_LOOSEST = 1e-2  # of all tolerances, as a share of the largest logit
_REFUSALS = (PCXError, RuntimeError, TypeError, ValueError, LookupError, AssertionError)


class Recipe(TypedDict):
    """How to make one input tensor."""

    shape: list[int]
    dtype: str
    low: float
    high: float


class Probe(TypedDict):
    """Made-up inputs and all their logits, in a form that JSON can hold."""

    tensors: dict[str, Recipe]
    options: dict[str, Any]  # the inputs that are no tensors
    device: str
    logits: list[float]
    # For values from 0 to 1, whatever the data. With these, probes compare without a model.
    unit_logits: NotRequired[list[float] | None]


def probe_of(engine: Engine, example: Inputs) -> Probe | None:
    """Run inputs with the form and range of `example`. None if the model refuses those."""
    if engine.is_cropped:
        example = cropped(example)
    inputs = {_ONLY_INPUT: example} if isinstance(example, Tensor) else example
    samples = len(main_input(example))
    tensors = {name: _recipe(x, samples) for name, x in inputs.items() if isinstance(x, Tensor)}
    options = {name: x for name, x in inputs.items() if isinstance(x, str | int | float | None)}
    logits = _logits(engine.network, _made_up(tensors, options))
    if logits is None:
        return None
    return Probe(
        tensors=tensors,
        options=options,
        device=engine.device.type,
        logits=logits,
        unit_logits=_logits(engine.network, _made_up(_in_unit_range(tensors), options)),
    )


def are_of_one_model(first: Probe, second: Probe) -> bool | None:
    """Say whether two probes show the same behaviour. None if they have no inputs in common."""
    if first["options"] != second["options"]:
        return None
    tolerance = _tolerance(first["device"], second["device"])
    if first["tensors"] == second["tensors"]:
        return _are_close(first["logits"], second["logits"], tolerance)
    ours, theirs = first.get("unit_logits"), second.get("unit_logits")
    if ours and theirs and _in_unit_range(first["tensors"]) == _in_unit_range(second["tensors"]):
        return _are_close(ours, theirs, tolerance)
    return None


def behaves_as(network: Network, probe: Probe) -> bool:
    """Say whether a model gives the logits that the probed one gave, apart from rounding."""
    inputs = _made_up(probe["tensors"], probe["options"])
    logits = _logits(network, inputs)
    if logits is None:
        return False
    tolerance = _tolerance(network.device.type, probe["device"])
    if _are_close(logits, probe["logits"], tolerance):
        return True
    widened = tolerance + 10 * _rounding(network, inputs, logits)
    return _are_close(logits, probe["logits"], min(widened, _LOOSEST))


def _rounding(network: Network, inputs: Inputs, logits: list[float]) -> float:
    """How far the logits move with the inputs' last digit. Some networks magnify that."""
    nudged = map_tensors(inputs, lambda x: x * (1 + 2e-7) if x.is_floating_point() else x)
    change = np.abs(np.subtract(_logits(network, nudged) or logits, logits)).max()
    return float(change / (np.abs(logits).max() or 1))


def starts_with(network: Network, shape: Sequence[int], first_logits: list[float]) -> bool:
    """Compare with a probe of format version 1: the first logits for one wave of this shape."""
    logits = _logits(network, _wave([1, *shape]))
    return logits is None or _are_close(logits[: len(first_logits)], first_logits, _LOOSEST)


def written_by_forward(engine: Engine) -> set[Place]:
    """Find the attributes that every pass writes anew, such as kept features or a counter."""
    network = engine.network
    other = map_tensors(engine.pair, lambda x: _values(_recipe(x, _SAMPLES)))
    states = []
    with own_torch_state(engine.device), small_passes():
        for inputs in (engine.pair, other):
            try:
                network.plain_output(inputs)
            except _REFUSALS:
                return set()
            states.append(state_of(network.model, by_buffer=True))
    return differences(*states)


def _recipe(x: Tensor, samples: int) -> Recipe:
    values = x.detach().cpu().double()
    values = values[values.isfinite()]
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    if x.is_floating_point() and low == high:  # a blank sample would show little of the model
        high += 1
    shape = [_SAMPLES, *x.shape[1:]] if x.shape[:1] == (samples,) else list(x.shape)
    return Recipe(shape=shape, dtype=str(x.dtype).removeprefix("torch."), low=low, high=high)


def _in_unit_range(tensors: dict[str, Recipe]) -> dict[str, Recipe]:
    return {name: {**recipe, "low": 0.0, "high": 1.0} for name, recipe in tensors.items()}


def _tolerance(device: str, other_device: str) -> float:
    return 1e-4 if device == other_device else 1e-3


def _wave(shape: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(shape), dtype=torch.float64).mul(0.37).sin().view(tuple(shape))


def _values(recipe: Recipe) -> Tensor:
    values = recipe["low"] + (recipe["high"] - recipe["low"]) * (_wave(recipe["shape"]) + 1) / 2
    dtype = getattr(torch, recipe["dtype"])
    return (values if dtype.is_floating_point else values.round()).to(dtype)


def _made_up(tensors: dict[str, Recipe], options: dict[str, Any]) -> Inputs:
    inputs = {name: _values(recipe) for name, recipe in tensors.items()}
    return inputs.get(_ONLY_INPUT, inputs | options)


def _logits(network: Network, inputs: Inputs) -> list[float] | None:
    with own_torch_state(network.device), small_passes():
        try:
            logits = network.forward(inputs, []).logits
        except _REFUSALS as error:
            if is_out_of_memory(error):
                raise
            return None
    return logits.detach().nan_to_num(0.0, 0.0, 0.0).flatten().tolist()


def _are_close(now: list[float], stored: list[float], tolerance: float) -> bool:
    limit = tolerance * np.abs(stored).max()
    return len(now) == len(stored) and np.allclose(now, stored, rtol=0, atol=limit)
