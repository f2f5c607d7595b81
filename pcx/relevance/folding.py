"""Folding BatchNorm into the layer before it, by data flow.

A pass that sees BatchNorm read a layer's raw output proposes the fold. Later passes use it, and
withdraw it as soon as anything else reads that output, so control flow cannot make it wrong.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pcx.errors import ModelError
from pcx.relevance.operations import Call
from pcx.relevance.roles import is_data, role_of
from pcx.relevance.weights import shared


class FoldsChanged(Exception):
    """The pass must start again, since the set of folds has changed."""


class Fold(NamedTuple):
    weight: Tensor
    bias: Tensor
    layer_bias: Tensor | None
    running_mean: Tensor


class Folds:
    def __init__(self) -> None:
        self._active: dict[Tensor, Fold] = {}
        self._proposed: dict[Tensor, Fold] = {}
        self._refused: set[Tensor] = set()
        # Weights that the model computes in each pass, by their place. None if they have varied.
        self._computed: dict[tuple[int, str, torch.Size], nn.Parameter | None] = {}

    def with_steady_weights(self, call: Call, position: int) -> Call:
        """Return a layer's call, with a parameter for each weight that is always computed alike.

        Folds go by the parameter, and a masked or standardised weight is a new tensor each time.
        `position` counts the layers that ran before.
        """
        for index, name in ((1, "weight"), (2, "bias")):
            value = call.get(index, name)
            if value is None or isinstance(value, nn.Parameter) or is_data(value):
                continue
            key = position, name, value.shape
            steady = self._computed.setdefault(key, nn.Parameter(value, requires_grad=False))
            if steady is not None and steady.dtype == value.dtype and torch.equal(steady, value):
                call = call.set(index, name, steady)
            else:
                self._computed[key] = None
        return call

    def apply(self, call: Call) -> Call:
        """Return a layer's call with its BatchNorm folded in, if it has one."""
        weight = call.get(1, "weight")
        fold = self._active.get(weight)
        if fold is None:
            return call
        if call.get(2, "bias") is not fold.layer_bias:
            self._withdraw(weight)
        return call.set(1, "weight", fold.weight).set(2, "bias", fold.bias)

    def absorbs(self, norm: Call, layer: Call | None) -> bool:
        """Say whether this BatchNorm is already folded into its input.

        `layer` is the latest call of the layer that made the input.
        """
        role = role_of(norm.input)
        mean = norm.get(1, "running_mean")
        if norm.get(5, "training", False) or mean is None:
            raise ModelError(
                "A BatchNorm layer uses the statistics of its batch, so a prediction depends on "
                "the other samples. Give it running statistics (track_running_stats=True)."
            )
        if role is None or role.made_by is None:
            return False
        weight, bias = role.made_by
        fold = self._active.get(weight)
        if fold is not None:
            if fold.running_mean is not mean:
                self._withdraw(weight)
            return True
        constant = isinstance(weight, nn.Parameter) and isinstance(bias, nn.Parameter | None)
        channels_first = weight.ndim > 2 or norm.input.ndim == 2
        if layer and constant and channels_first and weight not in self._refused:
            self._proposed[weight] = _fold(layer, norm)
        return False

    def note_reader(self, tensor: Tensor) -> None:
        """Note that something other than a BatchNorm has read `tensor`."""
        role = role_of(tensor)
        if role and role.made_by and role.made_by[0] in self._active:
            self._withdraw(role.made_by[0])

    def keep_apart(self, weight: Tensor) -> None:
        self._refused.add(weight)
        self._active.pop(weight, None)

    def finish_pass(self) -> bool:
        """Put the proposed folds to use, and say whether there were any."""
        proposed = self._proposed
        self._proposed = {}
        self._active.update(proposed)
        return bool(proposed)

    def _withdraw(self, weight: Tensor) -> None:
        self.keep_apart(weight)
        self._proposed = {}
        raise FoldsChanged


def _fold(layer: Call, norm: Call) -> Fold:
    weight, bias = layer.get(1, "weight"), layer.get(2, "bias")
    mean, variance = norm.get(1, "running_mean"), norm.get(2, "running_var")
    gain, shift = norm.get(3, "weight"), norm.get(4, "bias")
    scale = (variance + norm.get(7, "eps", 1e-5)).rsqrt()
    if gain is not None:
        scale = scale * gain
    spatial = (1,) * (weight.ndim - 2)
    if "transpose" in layer.function.__name__:  # weights are (in, out / groups, ...)
        groups = len(scale) // weight.shape[1]
        per_weight = scale.view(groups, -1, *spatial).repeat_interleave(len(weight) // groups, 0)
    else:
        per_weight = scale.view(-1, 1, *spatial)
    folded_bias = (-mean if bias is None else bias - mean) * scale
    if shift is not None:
        folded_bias = folded_bias + shift
    return Fold(shared(weight * per_weight, "folded"), folded_bias, bias, mean)
