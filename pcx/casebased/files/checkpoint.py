"""pcx's own checkpoint: a safetensors file, whose header describes the model in JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from pcx.casebased.model import CaseBasedModel
from pcx.casebased.parts.sources import SourcePatches
from pcx.errors import StoreError
from pcx.relevance.shift import restore_shifts
from pcx.store.files import FORMAT_VERSION, require_version
from pcx.support.files import replacing

MODEL_FILE = "model.safetensors"
Tensors = Mapping[str, Tensor]


def save_model(model: CaseBasedModel, path: Path) -> None:
    """To a `.safetensors` file, or into a folder."""
    path = path if path.suffix.lower() == ".safetensors" else path / MODEL_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    write(path, model, {})


def write(path: Path, model: CaseBasedModel, more: Tensors, **notes: Any) -> None:
    similarity = model.similarity
    header = {
        "format_version": FORMAT_VERSION,
        "model": next(c.__name__ for c in type(model).__mro__ if c.__module__.startswith("pcx.")),
        "backbone": model.extractor.backbone.description(),
        "settings": model.settings,
        "similarity": {
            "type": type(similarity).__name__,
            "activation": similarity.activation,
            "epsilon": similarity.epsilon,
            "rounding": getattr(similarity, "rounding", None),
        },
        "class_names": model.class_names,
        "is_trained": model.is_trained,
        **notes,
    }
    parts = {"model": model.state_dict(), "sources": model.sources.state() if model.sources else {}}
    tensors = {f"{part}.{k}": v for part, own in parts.items() for k, v in own.items()} | dict(more)
    plain = torch.contiguous_format
    tensors = {k: v.detach().to("cpu", memory_format=plain, copy=True) for k, v in tensors.items()}
    with replacing(path) as file:
        file.write(safetensors.torch.save(tensors, {"pcx": json.dumps(header, default=int)}))


def read(path: Path) -> tuple[dict[str, Any], Tensors]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["pcx"])
            require_version(header["format_version"], path)
            return header, {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (OSError, KeyError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise StoreError(
            f"{path} is not a checkpoint of pcx, or is damaged or cut short ({error}). Restore "
            "it, or train again."
        ) from error


def section(tensors: Tensors, name: str) -> dict[str, Tensor]:
    return {k.removeprefix(f"{name}."): v for k, v in tensors.items() if k.startswith(f"{name}.")}


def restore(model: CaseBasedModel, header: dict[str, Any], tensors: Tensors) -> None:
    load_weights(model, section(tensors, "model"))
    sources = section(tensors, "sources")
    model.sources = SourcePatches(**sources) if sources else None
    model.class_names, model.is_trained = header["class_names"], header["is_trained"]


def load_weights(model: CaseBasedModel, state: Tensors) -> None:
    """Pruning changes the shapes of similarity and head, so theirs are taken from `state`."""
    for name in ("similarity", "head"):
        part = getattr(model, name)
        for key, tensor in section(state, name).items():
            old = getattr(part, key)
            new = old.new_empty(tensor.shape)
            setattr(part, key, nn.Parameter(new) if isinstance(old, nn.Parameter) else new)
    restore_shifts(model, state)
    counters = {k: v for k, v in model.state_dict().items() if k.endswith("num_batches_tracked")}
    model.load_state_dict(counters | dict(state))
