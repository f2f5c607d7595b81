"""An estimator's parameters as the plain values that a run file holds, and back."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pcx.data.preprocessing import Preprocessing
from pcx.errors import StoreError
from pcx.store.reader import RelevanceStore


class _NotPlain(Exception):
    """The value is code, such as a composite or a transform."""


def plain_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Those parameters that a file can hold. Others have to be given again when it is loaded."""
    plain = {}
    for name, value in parameters.items():
        try:
            plain[name] = _encoded(value)
        except _NotPlain:
            continue
    return plain


def restored_parameters(settings: Mapping[str, Any], store: RelevanceStore) -> dict[str, Any]:
    """The parameters of a saved run, without those that would be harmful or useless here."""
    parameters = {name: _decoded(value) for name, value in settings.items()}
    # A file must not make pcx send the model to another machine, or write over another file.
    if parameters.pop("address", None) not in (None, "local"):
        parameters.pop("backend", None)
    if not _holds(parameters.get("store"), store):
        parameters.pop("store", None)
    if not _is_available(parameters.get("device")):
        parameters.pop("device", None)
    if "layer" not in parameters:  # format version 1
        if isinstance(parameters["n_prototypes"], list):
            parameters["n_prototypes"] = dict(parameters["n_prototypes"])
        parameters["classes"] = store.classes.outputs
        parameters["composite"] = store.fingerprint["composite"]
        parameters["precision"] = store.fingerprint["precision"]
    return parameters


def _encoded(value: Any) -> Any:
    """A value that JSON holds. A list starts with the name of its type."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Path | torch.device):
        return ["path" if isinstance(value, Path) else "device", str(value)]
    if isinstance(value, Preprocessing):
        return ["preprocessing", asdict(value)]
    if isinstance(value, Mapping):
        return ["dict", [[_encoded(key), _encoded(item)] for key, item in value.items()]]
    if isinstance(value, list | tuple | range):
        return ["tuple" if isinstance(value, tuple) else "list", list(map(_encoded, value))]
    raise _NotPlain


def _decoded(value: Any) -> Any:
    match value:
        case ["path", str(text)]:
            return Path(text)
        case ["device", str(text)]:
            return torch.device(text)
        case ["preprocessing", dict(fields)]:
            return Preprocessing(**fields)
        case ["dict", list(pairs)]:
            return {_decoded(key): _decoded(item) for key, item in pairs}
        case ["tuple", list(items)]:
            return tuple(map(_decoded, items))
        case ["list", list(items)]:
            return list(map(_decoded, items))
    return value


def _holds(path: str | Path | None, store: RelevanceStore) -> bool:
    try:
        return path is None or RelevanceStore(path).id == store.id
    except StoreError:
        return False


def _is_available(device: str | torch.device | None) -> bool:
    try:
        torch.empty(0, device=device)
    except RuntimeError, AssertionError:
        return False
    return True
