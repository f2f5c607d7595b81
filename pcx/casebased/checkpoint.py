"""The checkpoint of pcx: a safetensors file, whose header describes the model in JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from pcx.casebased.network import PrototypeNetwork
from pcx.casebased.parts.sources import SourcePatches
from pcx.errors import StoreError
from pcx.relevance.shift import restore_shifts
from pcx.store.files import require_version
from pcx.support.outputs import Kind, output

FORMAT_VERSION = 1  # of checkpoints and run folders; stores have their own
MODEL_FILE = "model.safetensors"
Tensors = Mapping[str, Tensor]


def _is_checkpoint(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "pcx" in (file.metadata() or {})
    except OSError, safetensors.SafetensorError:
        return False


CHECKPOINT = Kind("a checkpoint", _is_checkpoint)


def save_model(model: PrototypeNetwork, path: Path) -> None:
    """Write the model to a `.safetensors` file, or into a folder."""
    if path.suffix.lower() != ".safetensors":
        path = path / MODEL_FILE
    write(path, model, {})


def write(path: Path, model: PrototypeNetwork, extra_tensors: Tensors, **notes: Any) -> None:
    """Write a checkpoint, with further tensors and with `notes` in its header."""
    similarity = model.similarity
    # A user's subclass is stored as the model of pcx that it extends.
    kind = next(cls for cls in type(model).__mro__ if cls.__module__.startswith("pcx."))
    header = {
        "format_version": FORMAT_VERSION,
        "model": kind.__name__,
        "backbone": model.extractor.backbone.description(),
        "settings": model.settings,
        "similarity": {
            "type": type(similarity).__name__,
            "activation": similarity.activation,
            "epsilon": similarity.epsilon,
            "rounding": similarity.rounding,
        },
        "class_names": model.class_names,
        "is_trained": model.is_trained,
        **notes,
    }
    tensors = prefixed(model.state_dict(), "model")
    if model.sources is not None:
        tensors |= prefixed(model.sources.state(), "sources")
    tensors.update(extra_tensors)
    tensors = {
        key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in tensors.items()
    }
    with output(path, CHECKPOINT) as file:
        file.write(safetensors.torch.save(tensors, {"pcx": json.dumps(header, default=int)}))


def read(path: Path) -> tuple[dict[str, Any], Tensors]:
    """Read a checkpoint's header and tensors."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["pcx"])
            require_version(header["format_version"], path, FORMAT_VERSION)
            return header, {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (OSError, KeyError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise StoreError(
            f"{path} is not a checkpoint of pcx, or is damaged or cut short ({error}). Restore "
            "it, or train again."
        ) from error


def section(tensors: Tensors, name: str) -> dict[str, Tensor]:
    """Select the tensors whose keys start with `name` and a dot, and take that prefix off."""
    prefix = f"{name}."
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(prefix)
    }


def prefixed(tensors: Tensors, name: str) -> dict[str, Tensor]:
    """Put `name` and a dot before each key: the reverse of `section`."""
    return {f"{name}.{key}": tensor for key, tensor in tensors.items()}


def restore(model: PrototypeNetwork, header: dict[str, Any], tensors: Tensors) -> None:
    """Give the model a checkpoint's weights, source patches and class names."""
    load_weights(model, section(tensors, "model"))
    sources = section(tensors, "sources")
    model.sources = SourcePatches(**sources) if sources else None
    model.class_names = header["class_names"]
    model.is_trained = header["is_trained"]


def load_weights(model: PrototypeNetwork, state: Tensors) -> None:
    """Load a state dict, in which pruning may have changed the shapes of similarity and head."""
    for name in ("similarity", "head"):
        part = getattr(model, name)
        for key, tensor in section(state, name).items():
            old = getattr(part, key)
            new = old.new_empty(tensor.shape)
            setattr(part, key, nn.Parameter(new) if isinstance(old, nn.Parameter) else new)
    restore_shifts(model, state)
    # Older files of other tools lack BatchNorm's counters.
    counters = {k: v for k, v in model.state_dict().items() if k.endswith("num_batches_tracked")}
    model.load_state_dict(counters | dict(state))
