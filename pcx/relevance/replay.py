"""Running only the part of a model above a layer, without cutting the model in two."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pcx.data.batches import Inputs
from pcx.relevance.engine import Engine
from pcx.relevance.layers import Layer
from pcx.relevance.private import own_torch_state
from pcx.relevance.roles import assign, role_of, tensors_in


class Replay(TorchFunctionMode):
    """The model's Python code runs every time, but below the layer it gets remembered results."""

    def __init__(self, engine: Engine, inputs: Inputs, layer: Layer) -> None:
        super().__init__()
        self._engine = engine
        self._inputs = inputs
        self._layer = layer
        self._results: list[Any] = []
        self._versions: list[tuple[Tensor, int]] | None = None  # None until the layer is reached
        self._position: int | None = None  # None above the layer

    def logits(self, keep: Tensor) -> Tensor:
        """The logits with each sample's concepts multiplied by `keep`, `(samples, concepts)`."""
        self._keep = keep
        with own_torch_state(self._engine.device), torch.no_grad():
            network = self._engine.network
            return network.forward(self._inputs, [self._layer.site], intervention=self).logits

    def __enter__(self) -> Any:
        # Code above the layer may have changed a remembered tensor, such as a skip connection.
        if self._versions is None or any(t._version != version for t, version in self._versions):
            self._results, self._versions = [], None
        self._position = 0
        return super().__enter__()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._position is None:
            return function(*args, **(kwargs or {}))
        if self._versions is None:
            self._results.append(function(*args, **(kwargs or {})))
        self._position += 1
        return self._results[self._position - 1]

    def edit(self, output: Tensor) -> Tensor:
        self._position = None
        if self._versions is None:
            self._versions = [(tensor, tensor._version) for tensor in tensors_in(self._results)]
        edited = assign(output.clone(), role_of(output))
        view = self._layer.concepts_first(edited)
        view *= self._keep.view(*self._keep.shape, *[1] * (view.ndim - 2))
        return edited
