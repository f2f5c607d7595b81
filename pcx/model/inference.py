"""Plain forward passes at the engine's speed."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pcx.errors import DataError
from pcx.relevance.network import Network
from pcx.relevance.private import own_torch_state, private_copy, weights_version

T = TypeVar("T")
_MADE: WeakKeyDictionary[nn.Module, tuple[Any, dict[Hashable, Any]]] = WeakKeyDictionary()


def remembered(model: nn.Module, key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, kept until the model's weights change. The result must not refer to the model."""
    marks = weights_version(model)
    if model not in _MADE or _MADE[model][0] != marks:
        _MADE[model] = marks, {}
    made = _MADE[model][1]
    if key not in made:
        made[key] = make()
    return made[key]


def fast_inference(model: nn.Module) -> Callable[[Tensor], Any]:
    """The model in evaluation mode, with BatchNorm folded and weights packed."""

    def build() -> Network:
        with torch.inference_mode(False):
            return Network(private_copy(model, None), "input_x_gradient", None)

    network = remembered(model, "inference", build)

    def run(x: Tensor) -> Any:
        try:
            with own_torch_state(network.device):
                return network.infer(x)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise DataError(
                f"The model fails on a batch of shape {tuple(x.shape)} ({x.dtype}): {error}\n"
                "Check that the inputs have a batch axis and the model's preprocessing."
            ) from error

    return run
