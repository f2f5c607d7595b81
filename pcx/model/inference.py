"""Plain forward passes at the engine's speed, for models that outlive any one call."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pcx.model.concept_model import ConceptModel
from pcx.relevance.engine import input_error
from pcx.relevance.network import Network
from pcx.relevance.private import own_torch_state, private_copy
from pcx.support.devices import is_out_of_memory

T = TypeVar("T")


def remembered[T](model: nn.Module, key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, kept until the model's weights change. The result must not refer to the model."""
    return ConceptModel._shared(model).cached(key, make)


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
            if is_out_of_memory(error):
                raise
            raise input_error(x, error) from error

    return run
