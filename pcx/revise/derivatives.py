"""Second derivatives, which some of torch's fused kernels lack."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from pcx.errors import ModelError

_SIGNS_OF_NO_DERIVATIVE = ("derivative for", "Double backwards", "differentiate twice")


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = functional.relu6(input + 3) / 6
    return input.copy_(result) if inplace else result


def _max_pool2d(*args: Any, **kwargs: Any) -> Tensor:
    """On MPS, only the kernel that keeps the indices has a second derivative."""
    return functional.max_pool2d_with_indices(*args, **kwargs)[0]


_EQUIVALENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.hardsigmoid: _hardsigmoid,
    functional.max_pool2d: _max_pool2d,
}


class _PlainKernels(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _EQUIVALENTS.get(func, func)(*args, **(kwargs or {}))


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """Run a forward pass with kernels that give the same values, and have second derivatives."""
    with sdpa_kernel(SDPBackend.MATH), _PlainKernels():
        yield


@contextmanager
def naming_missing_derivatives() -> Iterator[None]:
    """Turn torch's error for a missing derivative into one that names the remedy."""
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _SIGNS_OF_NO_DERIVATIVE):
            raise
        raise ModelError(
            f"Training needs a derivative that an operation above the layer lacks ({error}). "
            "Choose a later layer, or another method."
        ) from error
