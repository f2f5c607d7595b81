"""Concept Relevance Propagation: relevance that has passed through chosen concepts."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn import functional

from pcx.data.batches import Inputs, main_input
from pcx.errors import DataError, ModelError, UnsupportedOperationError
from pcx.relevance import graph
from pcx.relevance.bases import part_of
from pcx.relevance.engine import Engine
from pcx.relevance.layers import Layer
from pcx.relevance.redirect import nonzero

Condition = Mapping[str, Any]
Masks = Mapping[Layer, Tensor]


class Propagation:
    """One forward pass, shared by any number of conditions. Use it inside `own_torch_state`.

    With a `floor`, heatmaps are read at that feature map and enlarged to the image. With a
    `centre`, they are about the input's distance from that, unless the model centres it itself.
    """

    def __init__(
        self,
        engine: Engine,
        inputs: Inputs,
        layers: Mapping[str, Layer],
        floor: Layer | None = None,
        centre: np.ndarray | None = None,
    ) -> None:
        self.engine, self.layers, self._floor, self._centre = engine, layers, floor, centre
        recorded = [*layers.values(), *([floor] if floor else [])]
        self.trace = engine.forward(inputs, recorded, to_input=floor is None)
        if not self.trace.logits.isfinite().all():
            raise DataError(
                "This input gives NaN or infinite values, so it has no heatmap. Check the input "
                "and the model's weights."
            )
        network = engine.network
        is_embedded = not main_input(inputs).is_floating_point() and network.integer_scale is None
        self._channel_axis = -1 if is_embedded else network.input_axis
        if not (floor or self.trace.source.requires_grad):
            raise UnsupportedOperationError(
                "Heatmaps need inputs that the model computes with, or tokens that it embeds. "
                "Convert these inputs to floating point before the model."
            )
        self._from_logits: dict[Any, Tensor] = {}

    def activation(self, layer: Layer) -> Tensor:
        return self.trace.recorded[layer.site]

    def mask(self, layer: Layer, concepts: Any) -> Tensor:
        """The share of each neuron that belongs to these concepts: for channels, one or zero."""
        ids = whole_numbers(concepts, layer.concepts, f"The concepts of {layer.name!r}")
        activation = self.activation(layer)
        if layer.basis is not None:
            channels = layer.concepts_first(activation.detach())
            shares = part_of(layer.basis, channels, ids) / channels
            mask = torch.empty_like(activation)
            layer.concepts_first(mask).copy_(shares.masked_fill(channels == 0, 0))
            return mask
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
        source = self.trace.source if self._floor is None else self.activation(self._floor)
        (signal,) = self._signals(outputs, masks, exclude_parallel, [source])
        if self._floor is not None:
            coarse = self.engine.read(source, signal).sum(1, keepdim=True)
            fine = functional.interpolate(coarse, self.trace.source.shape[-2:], mode="bicubic")
            return fine[:, 0] * (coarse.numel() / fine.numel())
        relevance = signal
        if self.engine.network.rules.is_lrp or self.engine.composite == "input_x_gradient":
            relevance = nonzero(source) * signal
            if self._centre is not None and not self.trace.shifts_input:
                relevance = relevance - signal.new_tensor(self._centre) * signal
        if self._channel_axis is None or relevance.ndim <= 2:
            return relevance
        return relevance.sum(self._channel_axis)

    def conditional(self, condition: Condition, exclude_parallel: bool = True) -> Tensor:
        """The heatmap for a condition such as `{"y": [281], "layer4": [7, 9]}`."""
        masks = {
            self.layers[name]: self.mask(self.layers[name], concepts)
            for name, concepts in condition.items()
            if name != "y"
        }
        return self.heatmap(condition.get("y"), masks, exclude_parallel)

    def neuron_heatmaps(self, layer: Layer, concepts: np.ndarray, positions: np.ndarray) -> Tensor:
        """For each input of the batch, what drives one concept at one flat position; -1 is all."""
        activation = self.activation(layer).detach()
        mask = torch.zeros_like(activation)
        by_sample = layer.concepts_first(mask).movedim(1, -1)
        for sample, (concept, position) in enumerate(zip(concepts, positions, strict=True)):
            place: tuple[int, ...] = ()
            if position >= 0 and layer.definition is None:
                grid = by_sample.shape[1:-1]
                place = tuple(map(int, np.unravel_index(min(position, grid.numel() - 1), grid)))
            if layer.has_channels:
                by_sample[sample][place][..., concept] = 1
            else:
                whole = layer.concepts_first(self.mask(layer, concept)).movedim(1, -1)
                by_sample[sample][place] = whole[sample][place]
        # A neuron's relevance is its activation, which may be negative.
        return self.heatmap(None, {layer: mask * activation.sign()})

    def direction_heatmap(self, layer: Layer, vector: np.ndarray) -> Tensor:
        """What drives a layer's positive activations along `vector`."""
        activation = self.activation(layer)
        mask = (activation > 0).to(activation.dtype)
        layer.concepts_first(mask).movedim(1, -1).mul_(mask.new_tensor(vector))
        return self.heatmap(None, {layer: mask}).relu()

    def feeding(self, layer: Layer) -> list[Layer]:
        """Those of the recorded layers that feed this one with none of the others in between."""
        top = self.activation(layer).grad_fn
        assert top is not None
        others = {
            node: each
            for each in self.layers.values()
            if (node := self.activation(each).grad_fn) not in (top, None)
        }
        return [others[node] for node in graph.below(top, stop_at=others) if node in others]

    def relevance(self, outputs: Any, masks: Masks, layers: Sequence[Layer]) -> list[Tensor]:
        """Each of `layers`' concept sums, with relevance that bypasses the masks included."""
        activations = [self.activation(layer) for layer in layers]
        signals = self._signals(outputs, masks, False, activations)
        return [
            self.engine.concept_relevance(layer, activation, signal).sum(2)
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
            first = layers.pop(0)
            top = self.activation(first)
            signal, key = self.engine.start(top, masks[first]), None
        else:
            top, weights = self.trace.weighted_by(self._output_weights(outputs))
            digest = xxhash.xxh3_128_digest(weights.detach().cpu().contiguous().numpy().data)
            signal, key = self.engine.start(top, weights), (weights.ndim, digest)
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

    def _output_weights(self, outputs: Any) -> Tensor:
        """`outputs` lists model outputs, or is floating-point weights for the logits or scores."""
        if isinstance(outputs, Tensor) and outputs.is_floating_point():
            return outputs
        weights = torch.zeros_like(self.trace.logits)
        weights[:, whole_numbers(outputs, self.engine.n_outputs, "The model outputs ('y')")] = 1
        return weights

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
