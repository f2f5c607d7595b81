"""A correction as a part of a model. Its numbers are buffers, so the state dict holds them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pcx.errors import ModelError
from pcx.relevance.network import with_part
from pcx.relevance.private import device_of
from pcx.relevance.redirect import detached
from pcx.relevance.signature import parts_of

VERSION = 2  # adds the shift by position
Pooling = Literal["mean", "max"]
_LAYOUT = "_layout"
_NUMBERS = ("vector", "level", "meter", "gate", "matrix", "offset")


def pooled(values: Tensor, pooling: Pooling) -> Tensor:
    """Pool `(samples, concepts, *positions)` to `(samples, concepts)`."""
    flat = values.unsqueeze(-1).flatten(2)
    return flat.mean(2) if pooling == "mean" else flat.amax(2)


def shifted(
    values: Tensor,
    pooling: Pooling,
    vector: Tensor,
    level: Tensor,
    meter: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Move each sample along `vector`, alike at every position, to a projection of `level`.

    The projection is that of the pooled values onto `meter`, by default `vector` itself. `gate`
    holds the weights and then the bias of a linear classifier; only its positives are moved.
    """
    features = pooled(values, pooling)
    step = level - features @ (vector if meter is None else meter)
    if gate is not None:
        step = step * (detached(features) @ gate[:-1] + gate[-1] > 0)
    return values + (step[:, None] * vector).view(*features.shape, *[1] * (values.ndim - 2))


def shifted_by_position(
    values: Tensor, matrix: Tensor, offset: Tensor, gate: Tensor | None = None
) -> Tensor:
    """Map the channels of each position of `(samples, channels, *positions)` by themselves.

    `gate` is as for `shifted`, and reads the mean over the positions.
    """
    mapped = nn.functional.linear(values.movedim(1, -1), matrix, offset).movedim(-1, 1)
    if gate is None:
        return mapped
    is_open = detached(pooled(values, "mean")) @ gate[:-1] + gate[-1] > 0
    return values + (mapped - values) * is_open.view(-1, *[1] * (values.ndim - 1))


@dataclass
class Shift:
    """A forward hook that reads the buffers whose names start with `name`."""

    name: str
    part: int
    batch_axis: int
    axis: int
    pooling: Pooling

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        key, tensor = list(parts_of(output).items())[self.part]
        numbers = {
            name: getattr(module, f"{self.name}_{name}")
            for name in _NUMBERS
            if hasattr(module, f"{self.name}_{name}")
        }
        axes = self.batch_axis, self.axis
        values = tensor.movedim(axes, (0, 1))
        if "matrix" not in numbers:
            moved = shifted(values, self.pooling, **numbers).movedim((0, 1), axes)
        else:
            moved = shifted_by_position(values, **numbers).movedim((0, 1), axes).contiguous()
        return with_part(output, key, moved)


def attach(module: nn.Module, layout: list[int], numbers: Mapping[str, Tensor]) -> None:
    """Add a shift to the output of `module`.

    `layout` is the output's part, its batch axis, its concept axis, and whether to pool by maximum.
    """
    earlier = sum(key.endswith(_LAYOUT) for key in module._buffers)
    name = f"clarc{earlier}"
    device = next(iter(numbers.values())).device
    module.register_buffer(name + _LAYOUT, torch.tensor([VERSION, *layout], device=device))
    for key, tensor in numbers.items():
        module.register_buffer(f"{name}_{key}", tensor)
    part, batch_axis, axis, by_maximum = layout
    module.register_forward_hook(
        Shift(name, part, batch_axis, axis, "max" if by_maximum else "mean")
    )


def restore_shifts(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Give `model` the shifts that a state dict holds."""
    for key in sorted(state.keys() - model.state_dict().keys(), key=lambda key: (len(key), key)):
        owner, _, name = key.rpartition(".")
        if name.startswith("clarc") and name.endswith(_LAYOUT):
            version, *layout = state[key].tolist()
            if version > VERSION:
                raise ModelError(
                    f"{key} has format version {version}, which is newer. Upgrade pcx."
                )
            keys = {part: f"{key.removesuffix(_LAYOUT)}_{part}" for part in _NUMBERS}
            numbers = {
                part: state[buffer].to(device_of(model))
                for part, buffer in keys.items()
                if buffer in state
            }
            attach(model.get_submodule(owner), layout, numbers)
