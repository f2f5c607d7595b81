"""Rules for the operations that are not linear, by the name of their torch function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import torch
from torch import Tensor

from pcx.errors import ModelError
from pcx.relevance.redirect import pass_relevance, redirect, rows_in_use
from pcx.relevance.roles import Gate, gate_of, is_data, is_tracked


@dataclass(slots=True)
class Call:
    """One call of a torch function."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    keep_zeros: bool = False  # whether zero activations may hold relevance

    def run(self) -> Any:
        """Call the function with its arguments."""
        return self.function(*self.args, **self.kwargs)

    def get(self, position: int, name: str, default: Any = None) -> Any:
        """Return an argument, whether it was given by position or by name."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def set(self, position: int, name: str, value: Any) -> "Call":
        """Return the same call with one argument replaced."""
        if position >= len(self.args):
            return replace(self, kwargs={**self.kwargs, name: value})
        return replace(self, args=(*self.args[:position], value, *self.args[position + 1 :]))

    def constant(self, position: int, name: str) -> "Call":
        """Return the same call, with no relevance for one argument."""
        value = self.get(position, name)
        return self.set(position, name, value.detach()) if is_tracked(value) else self

    @property
    def input(self) -> Any:
        """The first argument."""
        return self.get(0, "input")


Rule = Callable[[Call], Any]


def elementwise(call: Call) -> Tensor:
    """Hand each element's relevance to the same element of the input."""
    if not is_tracked(call.input):
        return call.run()
    return pass_relevance(call.input, call.constant(0, "input").run(), call.keep_zeros)


def product(call: Call) -> Tensor:
    """A gate gets no relevance; two factors of equal standing get half each."""
    first = call.input
    second = call.get(1, "other", call.kwargs.get("mat2"))
    if not (is_data(first) and is_data(second)):
        return call.run()
    is_elementwise = "mul" in call.function.__name__ and "mat" not in call.function.__name__
    gate = _find_gate(first, second, broadcast=is_elementwise)
    if gate is None:
        return _shared(call.run(), [first, second])
    return call.constant(gate, ("input", "other")[gate]).run()


def addcmul(call: Call) -> Tensor:
    """Treat `input + value * tensor1 * tensor2` as a sum and a `product`."""
    factors = Call(torch.mul, (call.get(1, "tensor1"), call.get(2, "tensor2")), {})
    return torch.add(call.input, product(factors), alpha=call.kwargs.get("value", 1))


def einsum(call: Call) -> Tensor:
    """Apply the rule of `product` to the operands that depend on the input."""
    equation, *operands = call.args
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = list(operands[0])
    data = [i for i, operand in enumerate(operands) if is_data(operand)]
    if len(data) < 2:
        return call.run()
    gate = _find_gate(*(operands[i] for i in data), broadcast=False) if len(data) == 2 else None
    if gate is None:
        return _shared(call.run(), [operands[i] for i in data])
    operands[data[gate]] = operands[data[gate]].detach()
    return torch.einsum(equation, *operands)


def _find_gate(*factors: Tensor, broadcast: bool) -> int | None:
    """Find which of two factors is the gate, or return None if they are of equal standing.

    A sure gate comes first, then the factor that is broadcast, then a possible gate.
    """
    standing = []
    for factor in factors:
        smallness = -factor.numel() if broadcast else 0
        standing.append((gate_of(factor) == Gate.YES, smallness, gate_of(factor)))
    return None if standing[0] == standing[1] else standing.index(max(standing))


def _shared(y: Tensor, factors: list[Tensor]) -> Tensor:
    """Return the product `y`, with its relevance split equally among its factors."""
    before = {factor.grad_fn for factor in factors}
    waiting = [y.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in before:
            metadata = cast(dict[str, bool], node.metadata)  # torch's stubs call it a method
            metadata["shared"] = True  # tells the graph check that it has its rule
            waiting += [source for source, _ in node.next_functions]
    count = len(factors)
    return redirect(y, y, lambda gradient: gradient / count) if y.requires_grad else y


def quotient(call: Call) -> Tensor:
    """A denominator only rescales the signal above it."""
    if is_data(call.input):
        call = call.constant(1, "other")
    return call.run()


def attention(call: Call) -> Any:
    """Apply CP-LRP: the attention weights are constants, and the values get all relevance."""
    return call.constant(0, "query").constant(1, "key").run()


def grid_sample(call: Call) -> Tensor:
    """Where a map is read is a constant, so the values there get all relevance."""
    return call.constant(1, "grid").run()


def roi_align(call: Call) -> Tensor:
    """The regions are constants. Only those that have a signal cost time in a backward pass."""
    call = call.constant(1, "rois")
    if not is_tracked(call.input):
        return call.run()
    x, regions = call.input.detach().requires_grad_(), call.get(1, "rois")

    def pullback(signal: Tensor) -> Tensor:
        rows = rows_in_use(signal)
        if not len(rows):
            return torch.zeros_like(x)
        with torch.enable_grad():
            y = call.set(0, "input", x).set(1, "rois", regions[rows]).run()
        return torch.autograd.grad(y, x, signal[rows])[0]

    return redirect(call.input, call.constant(0, "input").run(), pullback)


def glu(call: Call) -> Tensor:
    """Give all relevance to the signal half, and none to the gate."""
    signal, gate = call.input.chunk(2, call.get(1, "dim", -1))
    return signal * gate.detach().sigmoid()


def layer_norm(call: Call) -> Tensor:
    """Run LayerNorm with its deviation as a constant."""
    shape = call.get(1, "normalized_shape")
    axes = 1 if isinstance(shape, int) else len(shape)
    dims = tuple(range(-axes, 0))
    y = _standardised(call.input, dims, call.get(4, "eps", 1e-5))
    return _affine(y, call.get(2, "weight"), call.get(3, "bias"))


def group_norm(call: Call) -> Tensor:
    """Run GroupNorm with its deviations as constants."""
    return _grouped(call, call.get(1, "num_groups"), 2, call.get(4, "eps", 1e-5))


def instance_norm(call: Call) -> Tensor:
    """Run InstanceNorm with its deviations as constants."""
    if not call.get(5, "use_input_stats", True):
        return call.run()
    return _grouped(call, call.input.shape[1], 3, call.get(7, "eps", 1e-5))


def _grouped(call: Call, groups: int, weight_position: int, eps: float) -> Tensor:
    x = call.input
    y = _standardised(x.reshape(len(x), groups, -1), (-1,), eps).reshape(x.shape).movedim(1, -1)
    weight, bias = call.get(weight_position, "weight"), call.get(weight_position + 1, "bias")
    return _affine(y, weight, bias).movedim(-1, 1)


def _standardised(x: Tensor, dims: tuple[int, ...], eps: float) -> Tensor:
    """Standardise with the deviation as a constant, which makes this a linear layer."""
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.detach().square().mean(dims, keepdim=True) + eps).rsqrt()


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def cosine_similarity(call: Call) -> Tensor:
    """Run the cosine as a scalar product, with both lengths as constants."""
    dim, eps = call.get(2, "dim", 1), call.get(3, "eps", 1e-8)
    vectors = torch.broadcast_tensors(call.get(0, "x1"), call.get(1, "x2"))
    first, second = (x / x.detach().norm(dim=dim, keepdim=True).clamp_min(eps) for x in vectors)
    products = first * second
    if is_data(call.get(0, "x1")) and is_data(call.get(1, "x2")):
        products = _shared(products, [first, second])
    return products.sum(dim)


def power_pool(call: Call) -> Tensor:
    """Share each window's relevance in proportion to the powers of its values."""
    x = call.input.detach().requires_grad_()
    y = call.set(0, "input", x).run()

    def pullback(signal: Tensor) -> Tensor:
        (gradient,) = torch.autograd.grad(y, x, signal, retain_graph=True)
        return gradient.nan_to_num(0.0, 0.0, 0.0)  # a window of zeros has no slope

    return redirect(call.input, y, pullback)


def _each(names: str, value: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


GATES: dict[str, Gate] = {
    **_each("sigmoid expit hardsigmoid softmax softmin exp rsqrt reciprocal", Gate.YES),
    **_each("silu gelu mish tanh erf hardtanh relu6 clamp clip hardswish softplus", Gate.MAYBE),
}

RULES: dict[str, Rule] = {
    **_each("silu gelu mish hardswish elu selu celu softplus softsign", elementwise),
    **_each("sigmoid expit hardsigmoid log_sigmoid tanh hardtanh relu6 threshold", elementwise),
    **_each("clamp clip clamp_min clamp_max hardshrink softshrink tanhshrink", elementwise),
    **_each("rms_norm normalize local_response_norm", elementwise),
    **_each("pow square sqrt", elementwise),
    **_each("lp_pool1d lp_pool2d lp_pool3d", power_pool),
    **_each("mul multiply matmul bmm mm", product),
    **_each("div divide truediv true_divide", quotient),
    **_each("scaled_dot_product_attention multi_head_attention_forward", attention),
    "addcmul": addcmul,
    "cosine_similarity": cosine_similarity,
    "einsum": einsum,
    "glu": glu,
    "grid_sample": grid_sample,
    "roi_align": roi_align,
    "layer_norm": layer_norm,
    "group_norm": group_norm,
    "instance_norm": instance_norm,
}

# Rules for whole modules, and further autograd nodes whose own gradient is their rule.
MODULE_RULES: set[type] = set()
TRUSTED_NODES: set[str] = set()


def register_rule(
    operation: Callable[..., Any] | type | str, rule: Literal["pass", "linear"] = "pass"
) -> None:
    """Tell pcx how relevance flows through an operation that it does not know.

    The rule holds for every model, until the process ends.

    Parameters
    ----------
    operation : callable, type or str
        A torch function, or its name as an error gave it. "pass" also takes an `nn.Module` class,
        and "linear" an `autograd.Function`.
    rule : {"pass", "linear"}, default="pass"
        "pass" hands each element's relevance to the same element of the input. "linear" declares
        that the operation is linear in its input, so that its gradient is the epsilon rule.

    Raises
    ------
    ModelError
        If the rule is unknown, or does not take this kind of operation.
    """
    name = operation if isinstance(operation, str) else operation.__name__
    is_class = isinstance(operation, type)
    is_module = isinstance(operation, type) and issubclass(operation, torch.nn.Module)
    if rule == "linear" and not is_module:
        TRUSTED_NODES.add(plain_name(name))
    elif rule == "pass" and is_module:
        MODULE_RULES.add(cast(type, operation))
    elif rule == "pass" and not is_class:
        RULES[name.strip("_")] = elementwise
    else:
        raise ModelError(
            f"Cannot register {rule!r} for {name}. 'pass' takes a torch function or an nn.Module "
            "class; 'linear' takes a torch function or an autograd.Function."
        )


def plain_name(name: str) -> str:
    """Give a function and its autograd node one spelling, as for max_pool2d and MaxPool2D."""
    return name.replace("_", "").lower()
