"""Concept Relevance Propagation: relevance that has passed through chosen concepts."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcx.data.batches import Inputs, main_input
from pcx.errors import ModelError
from pcx.relevance.engine import Engine
from pcx.relevance.layers import Layer
from pcx.relevance.redirect import nonzero

Masks = Mapping[Layer, Tensor]


class Propagation:
    """One forward pass, shared by any number of conditions. Use it inside `own_torch_state`."""

    def __init__(self, engine: Engine, inputs: Inputs, layers: Sequence[Layer]) -> None:
        self.engine = engine
        self.trace = engine.forward(inputs, layers, to_input=True)
        self._tokens = not main_input(inputs).is_floating_point()
        if not self.trace.source.requires_grad:
            raise ModelError("Heatmaps need floating-point inputs, or tokens that are embedded.")
        self._from_logits: dict[Any, Tensor] = {}

    def activation(self, layer: Layer) -> Tensor:
        return self.trace.recorded[layer.site]

    def mask(self, layer: Layer, concepts: Any) -> Tensor:
        """Ones at these concepts of the layer, zeros elsewhere."""
        ids = whole_numbers(concepts, layer.concepts, f"The concepts of {layer.name!r}")
        activation = self.activation(layer)
        if layer.definition is not None:
            mask = torch.ones(activation.shape, dtype=activation.dtype, device=activation.device)
            for sample in range(len(mask)):
                mask = layer.definition.mask(sample, ids, layer.name)(mask)
            return mask
        mask = torch.zeros_like(activation)
        layer.concepts_first(mask)[:, ids] = 1
        return mask

    def heatmap(self, outputs: Any, masks: Masks, exclude_parallel: bool = True) -> Tensor:
        """Input relevance, summed over channels. `outputs` None starts at the latest layer."""
        source = self.trace.source
        (signal,) = self._signals(outputs, masks, exclude_parallel, [source])
        relevance = signal
        if self.engine.network.rules.is_lrp or self.engine.composite == "input_x_gradient":
            relevance = nonzero(source) * signal
        return relevance.sum(-1 if self._tokens else 1) if relevance.ndim > 2 else relevance

    def relevance(self, outputs: Any, masks: Masks, layers: Sequence[Layer]) -> list[Tensor]:
        """Each of `layers`' concept sums, with relevance that bypasses the masks included."""
        activations = [self.activation(layer) for layer in layers]
        signals = self._signals(outputs, masks, False, activations)
        return [
            layer.flat(self.engine.read(activation, signal)).sum(2)
            for layer, activation, signal in zip(layers, activations, signals, strict=True)
        ]

    def _signals(
        self, outputs: Any, masks: Masks, exclude_parallel: bool, targets: list[Tensor]
    ) -> tuple[Tensor, ...]:
        order = list(self.trace.recorded)
        layers = sorted(masks, key=lambda layer: -order.index(layer.site))
        if outputs is None:
            if not layers:
                raise ModelError("A condition needs a class ('y') or a layer with its concepts.")
            top = self.activation(first := layers.pop(0))
            signal, key = self.engine.start(top, masks[first]), None
        else:
            top = self.trace.logits
            key = tuple(whole_numbers(outputs, self.engine.n_outputs, "The model outputs ('y')"))
            selected = torch.zeros_like(top)
            selected[:, list(key)] = 1
            signal = self.engine.start(top, selected)
        with ExitStack() as stack:
            for layer in layers:
                activation = self.activation(layer)
                if exclude_parallel:
                    signal = self._down_to(layer, top, signal, key) * masks[layer]
                    top, key = activation, None
                else:
                    stack.enter_context(activation.register_hook(masks[layer].mul))
            return torch.autograd.grad(
                top, targets, signal, retain_graph=True, materialize_grads=True
            )

    def _down_to(self, layer: Layer, top: Tensor, signal: Tensor, key: Any) -> Tensor:
        """The way from the logits to a layer is the same for all its concepts, and is gone once."""
        if (key, layer.site) in self._from_logits:
            return self._from_logits[key, layer.site]
        (arrived,) = torch.autograd.grad(
            top, self.activation(layer), signal, retain_graph=True, allow_unused=True
        )
        if arrived is None:
            raise ModelError(
                f"{layer.name!r} runs parallel to another layer of the condition, so no relevance "
                "passes through both. Give each its own condition, or set exclude_parallel=False."
            )
        if key is not None:
            self._from_logits[key, layer.site] = arrived
        return arrived


def whole_numbers(values: Any, limit: int, what: str) -> list[int]:
    ids = np.ravel(values.cpu() if isinstance(values, Tensor) else values)
    if ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= limit):
        raise ModelError(f"{what} are numbered 0 to {limit - 1}, but got {values!r}.")
    return ids.tolist()
