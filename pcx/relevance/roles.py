"""What each tensor of a forward pass stands for.

Autograd only knows which tensors lie above a recorded layer. Rules also need to know which
depend on the input at all and which are gates, so such tensors carry a `Role`.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from pcx.relevance.axes import Layout


class Gate(IntEnum):
    """How surely a tensor only weights the other factor of a product."""

    NO = 0
    MAYBE = 1  # a smooth activation: the gate of a gated MLP, a signal elsewhere
    YES = 2  # a sigmoid, a softmax, an inverse deviation


class Role(NamedTuple):
    gate: Gate = Gate.NO
    layout: Layout = Layout()  # where its channels lie, in a pass that follows them
    made_by: tuple[Tensor, Tensor | None] | None = None  # weight and bias, for a layer's raw output


def role_of(value: Any) -> Role | None:
    return getattr(value, "_pcx_role", None)


def assign(tensor: Tensor, role: Role | None) -> Tensor:
    tensor._pcx_role = role  # type: ignore[attr-defined]
    return tensor


def gate_of(value: Any) -> Gate:
    role = role_of(value)
    return role.gate if role else Gate.NO


def layout_of(value: Any) -> Layout:
    role = role_of(value)
    return role.layout if role else Layout()


def is_tracked(value: Any) -> bool:
    """Say whether relevance will be sent to this value."""
    return isinstance(value, Tensor) and value.requires_grad


def is_data(value: Any) -> bool:
    """Say whether this value depends on the model's input."""
    return role_of(value) is not None or is_tracked(value)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
