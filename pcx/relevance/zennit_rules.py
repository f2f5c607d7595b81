"""Running a zennit rule inside the modified gradient."""

from collections.abc import Callable
from typing import Any

import torch
import zennit.core
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle
from zennit.core import BasicHook, Hook
from zennit.rules import Pass

from pcx.relevance.gamma import SignedGamma
from pcx.relevance.operations import Call
from pcx.relevance.redirect import Pullback, nonzero, pass_relevance, redirect

# Their rules are known to be linear in the relevance, element by element.
_LINEARISABLE = ("zennit.rules", "pcx.relevance.gamma", "pcx.relevance.prp")


class CallModule(nn.Module):
    """A torch function call in the form that zennit rules act on: a module with parameters."""

    def __init__(self, call: Call, owner: nn.Module, weight_position: int | None) -> None:
        super().__init__()
        self._call = call
        self.is_dense = call.function is functional.linear
        self._owner: list[nn.Module] = []
        self._positions: dict[str, int] = {}
        if weight_position is not None:
            self._positions = {"weight": weight_position, "bias": weight_position + 1}
        for name, position in self._positions.items():
            value = call.get(position, name)
            self.register_parameter(name, None if value is None else nn.Parameter(value, False))
        self._owner.append(owner)  # in a list, so that it does not count as a submodule

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not self._owner:
                raise
            return getattr(self._owner[0], name)  # a user's rule may ask for stride or padding

    def forward(self, x: Tensor) -> Tensor:
        call = self._call.set(0, "input", x)
        for name, position in self._positions.items():
            call = call.set(position, name, getattr(self, name))
        return call.run()


def apply_rule(rule: Hook, module: nn.Module, x: Tensor, y: Tensor, is_lrp: bool) -> Tensor:
    """Return `y`, which is `module(x)`, with the backward pass of `rule`."""
    if not is_lrp:
        return redirect(x, y, _through_hook(rule, module, x))
    if type(rule) is Pass:
        return pass_relevance(x, y, keep_zeros=True)
    if type(rule) is SignedGamma and isinstance(module, CallModule) and module.is_dense:
        return redirect(
            x, y, rule.through_dense(x.detach(), y.detach(), module.weight, module.bias)
        )
    if isinstance(rule, BasicHook) and type(rule).__module__ in _LINEARISABLE:
        return redirect(x, y, _linearised(rule, module, x.detach(), y))
    hook = _through_hook(rule, module, x)
    outputs, inputs = nonzero(y), nonzero(x)
    return redirect(x, y, lambda gradient: hook(gradient * outputs) / inputs)


def _through_hook(rule: Hook, module: nn.Module, x: Tensor) -> Pullback:
    """Let zennit itself run any rule on this one call."""
    hook = rule.copy()
    handles = hook.register(module)
    x = x.detach().clone().requires_grad_()
    try:
        y = module(x.clone())
    finally:
        for handle in handles:
            if isinstance(handle, RemovableHandle):  # the others would clear the hook's state
                handle.remove()

    def pullback(signal: Tensor, _alive: Hook = hook) -> Tensor:  # zennit holds hooks weakly
        return torch.autograd.grad(y, x, signal, retain_graph=True)[0]

    return pullback


def _linearised(rule: BasicHook, module: nn.Module, x: Tensor, y: Tensor) -> Pullback:
    """Prepare one of zennit's rules, so that all that does not depend on relevance is done once.

    Each is a sum of terms `after * backward(before * relevance)`. The factors are read off the
    rule's own functions, and terms that vanish (negative inputs after a ReLU) are dropped.
    """
    inputs, outputs, live = [], [], []
    for on_input, on_parameters, on_output in zip(
        rule.input_modifiers, rule.param_modifiers, rule.output_modifiers, strict=True
    ):
        term = on_input(x).detach()
        live.append(bool(term.amax() > 0) or bool(term.amin() < 0))
        # All-zero samples give the same output, so one of them is enough.
        inputs.append(term.requires_grad_() if live[-1] else term[:1])
        with _modified(rule, module, on_parameters) as modified:
            outputs.append(on_output(modified.forward(inputs[-1])))
    with torch.no_grad():
        before = rule.gradient_mapper(nonzero(y), outputs)
        before = [before] if isinstance(before, Tensor) else before
        picks = torch.eye(len(inputs), dtype=x.dtype, device=x.device)
        activations = nonzero(x)
        terms = [
            (outputs[k], inputs[k], before[k], rule.reducer(inputs, picks[k]) / activations)
            for k in range(len(inputs))
            if live[k] and not _only_selects(rule, k)
        ]

    def pullback(gradient: Tensor) -> Tensor:
        parts = [
            torch.autograd.grad(output, term, gradient * factor, retain_graph=True)[0] * after
            for output, term, factor, after in terms
        ]
        return sum(parts[1:], parts[0]) if parts else torch.zeros_like(x)

    return pullback


def _only_selects(rule: BasicHook, term: int) -> bool:
    """Say whether a term has no part in the result, like the plain output in the gamma rule."""
    count = len(rule.input_modifiers)
    return bool(rule.reducer(torch.ones(count), torch.eye(count)[term]) == 0)


def _modified(rule: BasicHook, module: nn.Module, modifier: Callable[..., Any]) -> Any:
    if hasattr(zennit.core, "ParamMod"):
        return zennit.core.ParamMod.ensure(modifier)(module)
    return zennit.core.mod_params(module, modifier, rule.param_keys, rule.require_params)  # 0.4
