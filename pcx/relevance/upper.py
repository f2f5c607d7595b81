"""Changing a layer's output from outside, in a model of any make."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from pcx.data.batches import Inputs, main_input, map_tensors, take, with_shared
from pcx.relevance.engine import Engine
from pcx.relevance.layers import Layer
from pcx.relevance.network import INPUT, Site, with_part
from pcx.relevance.signature import module_parts

Edit = Callable[[Tensor], Tensor]


@contextmanager
def editing(model: nn.Module, site: Site, edit: Edit, before_hooks: bool) -> Iterator[None]:
    """For one pass, `edit` replaces the output at `site`, before or after the module's hooks."""
    calls = count()

    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        if next(calls) != site.call:
            return None
        return with_part(output, site.part, edit(module_parts(output)[site.part]))

    def input_hook(module: nn.Module, args: Any) -> Any:
        return (edit(args[0]), *args[1:]) if next(calls) == site.call else None

    module = model.get_submodule(site.module)
    if site.part == INPUT:
        handle = module.register_forward_pre_hook(input_hook)
    else:
        handle = module.register_forward_hook(hook, prepend=before_hooks)
    with handle:
        yield


class Watch:
    """An edit that changes nothing, but keeps the layer's `values` as the start of gradients."""

    values: Tensor

    def __call__(self, values: Tensor) -> Tensor:
        self.values = values.detach().requires_grad_()
        return self.values


class UpperNetwork:
    """The part of `model` above a layer, as a function of that layer's output.

    The model is not cut. Below the layer it runs on one sample, whose output is thrown away.
    `model` is a copy of the engine's, and may be trained.
    """

    before_hooks = False  # whether the layer's forward hooks count as lying above it

    def __init__(self, model: nn.Module, engine: Engine, layer: Layer, example: Inputs) -> None:
        self.model = model
        self.layer = layer
        self._network = engine.network
        self._place = partial(engine.network.place, fast=False)
        example = with_shared(example, engine.network.shared_keys)
        self._one_sample = take(example, slice(1))
        self.stands_alone = not layer.bypassed and self._agrees(example)

    def _agrees(self, example: Inputs) -> bool:
        """The model may carry the batch's size, or a mask, past the layer."""
        three = take(example, [-1, 0, -1])
        seen = []

        def keep(values: Tensor) -> Tensor:
            seen.append(values.clone())
            return values

        with torch.no_grad():
            expected = self.edited(three, keep)
            try:
                found = self(seen[0])
            except RuntimeError:
                return False
        alike = found.shape == expected.shape and torch.allclose(found, expected, atol=1e-4)
        return alike and isinstance(example, Tensor)

    def __call__(self, values: Tensor) -> Tensor:
        """Logits for values `(samples, concepts, *positions)` of the layer."""
        return self.edited(self._one_sample, lambda _: values, len(values))

    def edited(self, inputs: Inputs, edit: Edit, samples: int = 0) -> Tensor:
        """Logits of a whole pass, in which `edit` changes the layer's values."""
        layer = self.layer

        def in_model_layout(output: Tensor) -> Tensor:
            assert layer.batch_axis is not None and layer.axis is not None
            arranged = layer.arrangement.apply(output, len(main_input(inputs)))
            changed = edit(layer.concepts_first(arranged))
            changed = changed.movedim((0, 1), (layer.batch_axis, layer.axis))
            changed = layer.arrangement.undo(changed, output)
            return changed.clone(memory_format=torch.contiguous_format)

        with editing(self.model, layer.site, in_model_layout, self.before_hooks):
            return self._network.plain_logits(self.model, map_tensors(inputs, self._place), samples)
