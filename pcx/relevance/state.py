"""All that a model's behaviour can depend on, read without running the model."""

import inspect
from collections.abc import Collection, Hashable, Mapping
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import xxhash
from torch import Tensor, nn

from pcx.relevance.checksums import checksum

Place = tuple[Hashable, ...]  # the attribute names and keys that lead to a value
State = dict[Place, Any]

WEIGHTS: Place = ("all parameters",)
_BUFFERS: Place = ("all buffers",)
_PLAIN = (str, int, bytes, type(None), Enum, type)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# torch's own bookkeeping. That includes `training`, since a private copy is always in eval mode.
# Lightning's trainer is no part of a copy either.
_NOT_ATTRIBUTES = frozenset({*vars(nn.Module()), "_trainer"})
# Objects that are no modules, such as a configuration, are opened to this depth.
_MAX_DEPTH = 4


def state_of(model: nn.Module, skip: Collection[Place] = (), by_buffer: bool = False) -> State:
    """List a model's modules, attributes, hooks and tensors, but for those at the places `skip`.

    All buffers share one checksum, which is faster, unless `by_buffer` is set.
    """
    reader = _Reader(skip)
    reader.read_module(model, ())
    state = reader.state
    state[WEIGHTS] = checksum(reader.parameters)
    if by_buffer:
        for place, buffer in reader.buffers.items():
            state[place] = _form(buffer), checksum([buffer])
    else:
        state[_BUFFERS] = checksum(reader.buffers.values())
    return state


def differences(first: State, second: State) -> set[Place]:
    """Find the places whose values differ, or that only one of two states has."""
    changed = {place for place in first.keys() & second.keys() if first[place] != second[place]}
    return changed | (first.keys() ^ second.keys())


class _Reader:
    def __init__(self, skip: Collection[Place]) -> None:
        self.state: State = {}
        self.parameters: list[Tensor] = []
        self.buffers: dict[Place, Tensor] = {}
        self._skip = skip
        self._seen: dict[int, Place] = {}

    def read_module(self, module: nn.Module, place: Place) -> None:
        if id(module) in self._seen:
            self.state[place] = self._seen[id(module)]
            return
        self._seen[id(module)] = place
        parameters = {name: _form(value) for name, value in module._parameters.items()}
        self.state[place] = type(module), tuple(module._modules), parameters
        self.parameters += [value for value in module._parameters.values() if value is not None]
        for name, child in module._modules.items():
            if child is not None:
                self.read_module(child, (*place, name))
        for name, buffer in module._buffers.items():
            if buffer is not None and (*place, name) not in self._skip:
                self.buffers[*place, name] = buffer
        for name, value in vars(module).items():
            if name not in _NOT_ATTRIBUTES or (name in _HOOKS and value):
                self._read(value, (*place, name), 0)

    def _read(self, value: Any, place: Place, depth: int) -> None:
        if place in self._skip:
            return
        if isinstance(value, _PLAIN):
            self.state[place] = value
        elif isinstance(value, nn.Module):
            self.read_module(value, place)
        elif parts := _parts(value, depth):
            self.state[place] = type(value), getattr(value, "__code__", None)
            for name, part in parts.items():
                self._read(part, (*place, name), depth + 1)
        else:
            self.state[place] = self._whole(value, place, depth)

    def _whole(self, value: Any, place: Place, depth: int) -> Any:
        """Describe a value as one thing that `==` can compare."""
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, float | complex | np.generic):
            return repr(value)  # NaN equals nothing
        if isinstance(value, Tensor):
            return _form(value), checksum([value])
        if isinstance(value, np.ndarray):
            return value.shape, xxhash.xxh3_64_intdigest(value.tobytes())
        if isinstance(value, set | frozenset):
            return frozenset(value)
        if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
            return [self._item(item, (*place, i), depth + 1) for i, item in enumerate(value)]
        if isinstance(value, Mapping):
            return type(value), None
        return type(value), id(value)  # the object itself might keep the model alive

    def _item(self, item: Any, place: Place, depth: int) -> Any:
        """Describe an item of a list. It gets no place of its own, because lists may grow."""
        if isinstance(item, _PLAIN):
            return item
        outer, self.state = self.state, {}
        self._read(item, place, depth)
        inner, self.state = self.state, outer
        return inner


def _parts(value: Any, depth: int) -> Mapping[Hashable, Any]:
    """Give what a mapping, a function or another object holds, by name."""
    if depth >= _MAX_DEPTH or isinstance(value, Tensor | tuple | list) or inspect.ismodule(value):
        return {}
    if isinstance(value, dict):
        return dict(value)
    if inspect.ismethod(value):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.isfunction(value):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        parts: dict[Hashable, Any] = {name: content_of(cell) for name, cell in cells}
        return parts | {"default arguments": value.__defaults__}
    return dict(getattr(value, "__dict__", {}))


def content_of(cell: Any) -> Any:
    """Give the value of a closure's variable, or None if it has none yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _form(tensor: Tensor | None) -> Any:
    if tensor is None or nn.parameter.is_lazy(tensor):
        return None
    return tensor.shape, tensor.dtype, tensor.device
