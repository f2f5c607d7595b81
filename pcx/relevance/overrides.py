"""Overriding what a model's `forward` does only to train faster, or to train only some parts.

Autocast, `no_grad`, `detach` and checkpoints do not change the function that is explained.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from pcx.relevance.operations import Call
from pcx.relevance.roles import is_tracked, tensors_in
from pcx.relevance.saved import SavedTensors
from pcx.relevance.switches import INTERPRETING, NO_REENTRANT_CHECKPOINTS

_HALF = (torch.float16, torch.bfloat16)
_SHAPE_QUERIES = frozenset({"size", "dim"})
_TRANSPOSES_AND_DATA = (Tensor.T, Tensor.mT, Tensor.data)  # the only attributes that hand data on


class PlainPass(TorchFunctionMode):
    """A forward pass in float32 and with its caller's gradient mode, whatever the model asks for.

    With `keep_precision`, autocast and casts to half precision stay as they are.
    """

    def __init__(self, keep_precision: bool = False) -> None:
        super().__init__()
        self.saved = SavedTensors()
        self._keep_precision = keep_precision

    def __enter__(self) -> Self:
        self._with_gradients = torch.is_grad_enabled()
        self._exit = ExitStack()
        self._exit.enter_context(NO_REENTRANT_CHECKPOINTS)
        self._exit.callback(INTERPRETING.reset, INTERPRETING.set(True))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._exit.close()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        if name in _SHAPE_QUERIES:
            return function(*args, **kwargs)
        if name == "__get__" and function.__self__ not in _TRANSPOSES_AND_DATA:  # type: ignore[attr-defined]
            return function(*args, **kwargs)
        call = Call(function, args, kwargs)
        tensors = tensors_in((*args, *kwargs.values()))
        if not tensors:
            return self.run(call, tensors)
        with ExitStack() as stack:
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.set_grad_enabled(self._with_gradients))
            if any(tensor.requires_grad for tensor in tensors):
                # The innermost hooks win, so a checkpoint saves nothing and never runs again.
                stack.enter_context(self.saved.hooks())
            if not self._keep_precision:
                call = _without_half_precision(call)
                device = tensors[0].device.type
                if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            return self.run(call, tensors)

    def run(self, call: Call, tensors: list[Tensor]) -> Any:
        """Run one call of the model, whose tensor arguments are `tensors`."""
        if call.function is Tensor.register_hook:  # it would watch or change the relevance
            return RemovableHandle(OrderedDict())
        if call.function is Tensor.retain_grad:
            return None
        return call.run()


@contextmanager
def as_constants() -> Iterator[None]:
    """Within a pass, compute with no rule and no gradient. The results count as constants."""
    with torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def _without_half_precision(call: Call) -> Call:
    if call.function in (Tensor.half, Tensor.bfloat16):
        return Call(Tensor.float, call.args, call.kwargs)
    if call.function in (Tensor.to, Tensor.type):
        args = tuple(map(_single_precision, call.args))
        kwargs = {name: _single_precision(value) for name, value in call.kwargs.items()}
        return Call(call.function, args, kwargs)
    return call


def _single_precision(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value


def cuts_gradient(call: Call) -> bool:
    """Say whether a call only takes a tensor out of autograd's graph."""
    function = call.function
    if function.__name__ == "__get__":
        return function.__self__ is Tensor.data  # type: ignore[attr-defined]
    if function.__name__ == "__set__":
        sets_flag = function.__self__ is Tensor.requires_grad  # type: ignore[attr-defined]
        return sets_flag and is_tracked(call.input)
    if function is Tensor.requires_grad_:
        return is_tracked(call.input)
    return function.__name__ in ("detach", "detach_")


def left_attached(x: Tensor) -> Tensor:
    """Return `x` itself in place of `x.detach()`, so that relevance passes."""
    if x.grad_fn is not None:
        x.grad_fn.metadata["detached"] = True  # type: ignore[index]
    return x


def straight_through(call: Call) -> Call:
    """In the sum `x + (quantised - x).detach()`, keep the second term a constant."""
    terms: list[Any] = [getattr(term, "grad_fn", None) for term in call.args]
    if len(terms) != 2 or None in terms:
        return call
    for position, name in enumerate(("input", "other")):
        node, other = terms[position], terms[1 - position]
        is_detached_difference = node.name().startswith("Sub") and "detached" in node.metadata
        if is_detached_difference and node.next_functions[-1][0] is other:
            return call.constant(position, name)
    return call
