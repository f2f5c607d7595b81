"""Sees every torch function that a forward pass calls, and gives each its rule."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from pcx.relevance import graph, operations
from pcx.relevance.axes import RECURRENT_LAYERS, AxisTracer, Operation
from pcx.relevance.composites import SITES, WEIGHTED, RuleBook
from pcx.relevance.folding import Folds
from pcx.relevance.kernels import Kernels
from pcx.relevance.operations import GATES, RULES, Call
from pcx.relevance.order import may_reorder
from pcx.relevance.overrides import PlainPass, cuts_gradient, left_attached, straight_through
from pcx.relevance.redirect import redirect
from pcx.relevance.roles import (
    Gate,
    Role,
    assign,
    gate_of,
    is_data,
    is_tracked,
    layout_of,
    role_of,
    tensors_in,
)
from pcx.relevance.signature import Squash
from pcx.relevance.sparse import sparse_pullback
from pcx.relevance.zennit_rules import CallModule, apply_rule

_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "truediv"})
_SQUASHING = frozenset({"softmax", "log_softmax", "sigmoid", "log_sigmoid", "hardsigmoid"})
_MATRIX_PRODUCTS = frozenset({"matmul", "rmatmul", "mm", "bmm", "addmm", "einsum", "tensordot"})
_SHAPE_FROM_OTHER = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})
_TRANSPOSES = (Tensor.T, Tensor.mT)  # the only attributes that hand data on
_WATCHERS = frozenset({"register_hook", "retain_grad"})


@cache
def _parse(name: str) -> tuple[str, bool]:
    """Return an operation's plain name, and whether this spelling of it works in place."""
    plain = name.strip("_").removeprefix("special_")
    if name.startswith("__") and plain[1:] in {*_ARITHMETIC, "matmul"}:  # __iadd__, __rsub__, ...
        if plain.startswith("i"):
            return plain[1:], True
        return ("mul" if plain == "rmul" else plain), False
    has_trailing_underscore = name.endswith("_") and not name.endswith("__")
    return plain, plain == "setitem" or has_trailing_underscore


class Interpreter(PlainPass):
    """The state of one forward pass."""

    def __init__(
        self,
        rules: RuleBook,
        folds: Folds,
        kernels: Kernels | None,
        dtype: torch.dtype | None,
        to_input: bool,
        samples: int = 1,
    ) -> None:
        super().__init__(keep_precision=dtype is not None)
        self.rules = rules
        self.folds = folds
        self.dtype = dtype
        self.to_input = to_input
        self.kernels = kernels
        self.axes: AxisTracer | None = None  # only a survey follows the channels
        self.running: list[tuple[str, nn.Module]] = [("", nn.Identity())]
        self.samples = samples
        self.may_have_reordered = False
        self.shifts_input = False
        self.paused = False
        self.skips_zeros = False  # whether backward signals will be mostly zero
        self.layers_run = 0
        self.last_dense: tuple[Tensor, Tensor, Tensor | None] | None = None
        self.embedded: Tensor | None = None  # where the relevance of token inputs is read
        self.squashed: list[Squash] = []
        self.squashed_maps: list[Squash] | None = None  # a list, if they are to be kept
        self._layer_calls: dict[Tensor, Call] = {}

    @contextmanager
    def pause(self) -> Iterator[None]:
        was_paused = self.paused
        self.paused = True
        try:
            yield
        finally:
            self.paused = was_paused

    def run(self, call: Call, tensors: list[Tensor]) -> Any:
        """Run one call of the model under its rule."""
        if self.paused:
            return call.run()
        name, in_place = _parse(call.function.__name__)
        if name == "set_grad_enabled" and torch.is_grad_enabled():
            return None  # a backbone frozen with no_grad still carries relevance
        read = tensors_in(call.args[:1]) if name in _SHAPE_FROM_OTHER else tensors
        data = [tensor for tensor in read if is_data(tensor)]
        if not data or name.endswith("_like") or name.startswith("new_") or name in _WATCHERS:
            return super().run(call, tensors)
        if cuts_gradient(call):
            # Only within an autograd.Function are gradients off, and there the cut is harmless.
            attached = torch.is_grad_enabled() or not is_tracked(call.input)
            return left_attached(call.input) if attached else call.run()
        if name in ("numpy", "array"):
            return call.constant(0, "input").run()
        if not self.may_have_reordered:
            self.may_have_reordered = may_reorder(name, call, read[0], self.samples)
        if name == "add":
            call = straight_through(call)
        if name in WEIGHTED:
            call = self.folds.with_steady_weights(call, self.layers_run)
        call.keep_zeros = self.rules.keep_zeros
        in_place = in_place or call.kwargs.get("inplace", False)
        if in_place:
            self.saved.protect(read[0])
        role = self._role(name, call, data)
        output = self._run(name, call, data, in_place)
        if self.layers_run and _compares_with_centres(name, data, output):
            self.layers_run += 1
        if name in RECURRENT_LAYERS:
            graph.mark_recurrent(each.grad_fn for each in tensors_in([output]))
        written = read[0] if name == "setitem" else output
        self._assign_roles(name, call, data, written, role, in_place)
        return output

    def _run(self, name: str, call: Call, data: list[Tensor], in_place: bool) -> Any:
        rule = self._rule(name, call, data)
        if name in WEIGHTED or (name in _MATRIX_PRODUCTS and len(data) == 1):
            self.layers_run += 1
        if name in WEIGHTED:
            weight = call.get(1, "weight")
            self._layer_calls[weight] = call.set(0, "input", None)
            call = self.folds.apply(call)
            self.last_dense = None
            if name == "linear" and call.input.ndim == 2:
                self.last_dense = call.input.detach(), call.get(1, "weight"), call.get(2, "bias")
            if self.kernels is not None and isinstance(weight, nn.Parameter):
                if self.skips_zeros and rule is None and is_tracked(call.input):
                    pullback = sparse_pullback(call)
                    if pullback is not None:
                        y = self.kernels.tuned(call.constant(0, "input"), None, True).run()
                        return redirect(call.input, y, pullback)
                call = self.kernels.tuned(call, self.dtype, not is_tracked(call.input))
        elif name == "batch_norm":
            made_by = (role_of(call.input) or Role()).made_by
            layer = None if made_by is None else self._layer_calls[made_by[0]]
            if self.folds.absorbs(call, layer):
                # A new object, so that a later reader of the raw output is still noticed.
                return call.input.clone() if call.input.requires_grad else call.input.detach()
        elif name == "embedding" and self.to_input and self.embedded is None:
            if gate_of(call.input) != Gate.NO:  # these tokens are not the main input
                return call.run()
            self.embedded = call.run().requires_grad_()
            return self.embedded.clone()
        elif name in ("view", "view_as") and not call.input.is_contiguous():
            return _view(call)

        squashes = None
        if name in _SQUASHING:
            squashes = self.squashed if call.input.squeeze().ndim <= 2 else self.squashed_maps
        # In place on a view, autograd would hide the operation from the check for missing rules.
        hidden = in_place and is_tracked(call.input) and call.input._base is not None
        if rule is None and squashes is None and (not hidden or name in ("setitem", "copy")):
            return call.run()
        target = call.input
        if in_place:
            call = _out_of_place(call)
        output = call.run() if rule is None else rule(call)
        if squashes is not None:
            squashes.append(Squash(call.input, output, self.layers_run))
        return target.copy_(output) if in_place else output

    def _rule(self, name: str, call: Call, data: list[Tensor]) -> operations.Rule | None:
        tracked = any(tensor.requires_grad for tensor in data)
        if name in SITES and self.rules.composite is not None:
            weight = call.get(1, "weight") if name in WEIGHTED else None
            key = weight if isinstance(weight, nn.Parameter) else self.running[-1]
            hook, owner = self.rules.for_site(name, key, *self.running[-1])
            if hook is not None and is_tracked(call.input) and len(data) == 1:
                position = {"relu": None, "batch_norm": 3}.get(name, 1)
                return lambda call: self._with_hook(hook, call, owner, position)
        if not (tracked and self.rules.is_lrp):
            return None
        # Arithmetic before the first layer is preprocessing, which must not absorb relevance.
        preprocessing = name in _ARITHMETIC and not self.layers_run and self.embedded is None
        if preprocessing and len(data) == 1 and data[0] is call.input:
            self.shifts_input |= name in ("add", "sub")
            return _preprocess
        if self.rules.keep_zeros and name in ("relu", "leaky_relu"):
            return operations.elementwise
        return RULES.get(name)

    def _with_hook(self, hook: Any, call: Call, owner: nn.Module, position: int | None) -> Tensor:
        x = call.input
        y = call.constant(0, "input").run()
        return apply_rule(hook, CallModule(call, owner, position), x, y, self.rules.is_lrp)

    def _role(self, name: str, call: Call, data: list[Tensor]) -> Role | None:
        if name in WEIGHTED:
            return Role(made_by=(call.get(1, "weight"), call.get(2, "bias")))
        if name in ("embedding", "embedding_bag"):
            return Role()
        if name == "pow":
            exponent = call.get(1, "exponent")
            if isinstance(exponent, int | float):
                return Role(Gate.YES if exponent < 0 else Gate.NO)
        if name in GATES and data[0].is_floating_point():  # clamped tokens are no gate
            return Role(GATES[name])
        # Reshaping or rescaling a gate leaves it a gate; mixing it with other values does not.
        mixes = name in ("relu", "mean", "sum") or "norm" in name or "pool" in name
        if name in ("div", "truediv") and len(data) == 2:
            return Role(gate_of(data[0]))
        return Role(gate_of(data[0]) if len(data) == 1 and not mixes else Gate.NO)

    def _assign_roles(
        self,
        name: str,
        call: Call,
        data: list[Tensor],
        output: Any,
        role: Role | None,
        in_place: bool,
    ) -> None:
        """Give the outputs their role."""
        outputs = tensors_in([output])
        if not outputs or (output is data[0] and not in_place):
            return
        if name != "batch_norm":
            for tensor in data:
                self.folds.note_reader(tensor)
        layouts = []
        if self.axes is not None:
            operation = Operation(name, call.get, [(x, layout_of(x)) for x in data])
            layouts = self.axes.follow(operation, outputs, self.layers_run)
        for place, tensor in enumerate(outputs):
            if role is not None and layouts:
                role = role._replace(layout=layouts[place])
            assign(tensor, None if tensor.dtype == torch.bool else role)
            if in_place and tensor._base is not None and not is_data(tensor._base):
                assign(tensor._base, Role())


def _compares_with_centres(name: str, data: list[Tensor], output: Any) -> bool:
    """Say whether an operation stands in for a dense layer, as in a cosine or a distance head."""
    if len(data) != 1:
        return False
    if name in ("sub", "subtract", "rsub", "mul"):  # each vector is broadcast against all centres
        return output.numel() > data[0].numel()
    return name in ("cosine_similarity", "cdist", "pairwise_distance")


def _out_of_place(call: Call) -> Call:
    """Change an in-place call to leave its input alone, so that a rule can still read it."""

    def function(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return call.function(x.clone(), *args, **kwargs)

    function.__name__ = call.function.__name__
    x = assign(call.input.clone(), role_of(call.input))
    return replace(call, function=function).set(0, "input", x)


def _preprocess(call: Call) -> Tensor:
    y = call.run()
    if y.shape != call.input.shape:
        return y
    return operations.pass_relevance(call.input, y, keep_zeros=True)


def _view(call: Call) -> Tensor:
    """Run `view`, also on a channels-last tensor in a model written for contiguous ones."""
    try:
        return call.run()
    except RuntimeError:
        return call.set(0, "input", call.input.contiguous()).run()
