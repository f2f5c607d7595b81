"""The state dicts in a weights file, read without running any code from it."""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from pcx.errors import ModelError
from pcx.support.pickles import Refused, unpickle

_REMEDY = "Save them with torch.save(model.state_dict(), path)."
# Pickle rebuilds ordinary values by calling classes, or functions from these places.
_VALUE_PACKAGES = {"collections", "datetime", "functools", "numpy", "torch"}
_PICKLE_HELPERS = {"_codecs", "_operator", "copy_reg", "copyreg"}
_VALUE_BUILTINS = {"bytearray", "bytes", "complex", "frozenset", "getattr", "slice", "xrange"}


@dataclass(frozen=True)
class Checkpoint:
    """The state dicts of a file, by where they lie in it, such as "" or "state_dict."."""

    path: Path
    states: dict[str, dict[str, Tensor]]
    prefix: str | None  # of the network that the user picked

    @property
    def largest(self) -> dict[str, Tensor]:
        return max(self.states.values(), key=len)


def read_weights(path: Path) -> Checkpoint:
    """Read a weights file. For `FILE:PREFIX`, keep only the keys that start with the prefix."""
    prefix = None
    if not path.is_file() and ":" in path.name:
        name, _, prefix = path.name.rpartition(":")
        path = path.parent / name
        if prefix and not prefix.endswith("."):
            prefix += "."
    if not path.is_file():
        raise ModelError(f"There is no weights file {path}. Check the path.")
    states = dict(_state_dicts(_load(path), "", set()))
    if not states:
        raise ModelError(f"{path} does not hold a model's weights. {_REMEDY}")
    if prefix is None:
        return Checkpoint(path, states, prefix)
    chosen = {
        place: {key: value for key, value in state.items() if (place + key).startswith(prefix)}
        for place, state in states.items()
    }
    if not any(chosen.values()):
        starts = {place + key.split(".")[0] for place, state in states.items() for key in state}
        raise ModelError(
            f"No key in {path} starts with {prefix!r}. Its keys start with "
            f"{', '.join(sorted(starts)[:8])}."
        )
    return Checkpoint(path, {place: state for place, state in chosen.items() if state}, prefix)


def _load(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # other objects lie beside the weights
            return unpickle(path.read_bytes(), _stand_in)
    except Refused as refused:
        raise ModelError(
            f"Loading {path} could run code: it calls for {refused}. pcx reads only plain "
            f"weights. {_REMEDY}"
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        raise ModelError(
            f"{path} is damaged, or holds objects whose loading could run code. pcx reads only "
            f"plain weights. {_REMEDY}"
        ) from error


class _Ignored(dict[Any, Any]):
    """Stands in for any object. It keeps the items of a mapping, and forgets all else."""

    __hash__ = object.__hash__  # type: ignore[assignment]  # the object may have been a key

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass


def _stand_in(module: str, name: str) -> type:
    """Nothing runs either way, but a file that wants a foreign function called is suspect."""

    def refuse(*arguments: Any) -> None:
        raise Refused(f"{module}.{name}")

    is_class = name.rpartition(".")[2].lstrip("_")[:1].isupper()
    is_known = name in _VALUE_BUILTINS or module.split(".")[0] in _VALUE_PACKAGES | _PICKLE_HELPERS
    return type("Ignored", (_Ignored,), {} if is_class or is_known else {"__init__": refuse})


def _state_dicts(item: Any, place: str, seen: set[int]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Find the named tensors in nested mappings and lists."""
    if not isinstance(item, Mapping | list | tuple) or id(item) in seen:
        return
    seen.add(id(item))
    parts = dict(item.items() if isinstance(item, Mapping) else enumerate(item))
    named = {key: value for key, value in parts.items() if isinstance(key, str)}
    tensors = {key: value for key, value in named.items() if isinstance(value, Tensor)}
    if tensors:
        yield place, tensors
    for key, value in parts.items():
        if isinstance(key, str | int):
            yield from _state_dicts(value, f"{place}{key}.", seen)
