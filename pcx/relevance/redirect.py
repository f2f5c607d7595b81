"""The one trick of the engine: keep a forward value, and swap its gradient.

Relevance is read as activation times this modified gradient. Linear operations then follow the
epsilon rule by themselves, and only the others need code.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Pullback = Callable[[Tensor], Tensor]

# Stands in for an activation of exactly zero, which could not hold relevance otherwise.
TINY = 2.0**-50


class Redirect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, boxed: list[Tensor], pullback: Pullback) -> Tensor:
        ctx.pullback = pullback
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.pullback(gradient), None, None


def redirect(x: Tensor, y: Tensor, pullback: Pullback) -> Tensor:
    """Return the value `y`, with a gradient that reaches `x` through `pullback`."""
    # Boxed, or autograd would treat the result as a view and forbid in-place use.
    return Redirect.apply(x, [detached(y)], pullback)


def detached(x: Tensor) -> Tensor:
    """Detach `x` even within a model's forward pass, where relevance passes through `detach`."""
    with torch._C.DisableTorchFunction():
        return x.detach()


def nonzero(x: Tensor) -> Tensor:
    x = detached(x)
    return x.masked_fill(x == 0, TINY)


def pass_relevance(x: Tensor, y: Tensor, keep_zeros: bool = False) -> Tensor:
    """Apply the pass rule: each element of `x` gets the relevance of the same element of `y`."""
    ratio = nonzero(y) / nonzero(x) if keep_zeros else detached(y) / detached(x)
    ratio.nan_to_num_(0.0, 0.0, 0.0)
    return redirect(x, y, lambda gradient: gradient * ratio)


def rows_in_use(signal: Tensor) -> Tensor:
    """The numbers of the rows that are not all zero."""
    rows = signal.flatten(1)
    return ((rows.amax(1) != 0) | (rows.amin(1) != 0)).nonzero()[:, 0]
