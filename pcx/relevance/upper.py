"""Changing a layer's output from outside, in a model of any make."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from pcx.data.batches import Inputs, map_tensors
from pcx.relevance.engine import Engine
from pcx.relevance.layers import Layer
from pcx.relevance.network import Site, with_part
from pcx.relevance.signature import parts_of, plain_logits


@contextmanager
def editing(
    model: nn.Module, site: Site, edit: Callable[[Tensor], Tensor], before_own: bool
) -> Iterator[None]:
    """For one pass, `edit` replaces the output at `site`, before or after the module's hooks."""
    calls = count()

    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        if next(calls) != site.call:
            return None
        return with_part(output, site.part, edit(parts_of(output)[site.part]))

    with model.get_submodule(site.module).register_forward_hook(hook, prepend=before_own):
        yield


class UpperNetwork:
    """The part of `model` above a layer, as a function of that layer's output.

    The model is not cut. Below the layer it runs on one sample, whose output is thrown away.
    `model` is a copy of the engine's, and may be trained.
    """

    before_own_hooks = False

    def __init__(self, model: nn.Module, engine: Engine, layer: Layer, example: Inputs) -> None:
        self.model, self.layer, self._output = model, layer, engine.network.output
        self._place = lambda inputs: map_tensors(inputs, partial(engine.network.place, fast=False))
        self._one = map_tensors(example, lambda x: x[:1] if x.ndim else x)
        self.stands_alone = not layer.bypassed and self._agrees(example)

    def _agrees(self, example: Inputs) -> bool:
        """The model may carry the batch's size, or a mask, past the layer."""
        three, seen = map_tensors(example, lambda x: x[[-1, 0, -1]] if x.ndim else x), []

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
        return self.edited(self._one, lambda _: values, len(values))

    def edited(self, inputs: Inputs, edit: Callable[[Tensor], Tensor], samples: int = 0) -> Tensor:
        """Logits of a whole pass, in which `edit` changes the layer's values."""
        layer = self.layer

        def in_model_layout(output: Tensor) -> Tensor:
            assert layer.batch_axis is not None and layer.axis is not None
            changed = edit(layer.concepts_first(output))
            changed = changed.movedim((0, 1), (layer.batch_axis, layer.axis))
            return changed.clone(memory_format=torch.contiguous_format)

        with editing(self.model, layer.site, in_model_layout, self.before_own_hooks):
            return plain_logits(self.model, self._place(inputs), self._output, samples)
