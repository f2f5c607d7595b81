"""Finding a model's weights among a checkpoint's keys, whatever wrapped it in training."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pcx.errors import ModelError
from pcx.model.checkpoints import Checkpoint
from pcx.relevance.shift import restore_shifts

# What parallel training, compiling, sharding and gradient checkpointing put into keys.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# Names of what training keeps beside a network. Any other key may be a layer of a larger one.
_TRAINING_ONLY = re.compile(
    r"loss|criteri|metric|accuracy|confusion|class_weight|pos_weight|n_averaged"
    r"|(^|_)(acc|auc|auroc|ce|bce|f1|precision|recall|train|val|valid|test|epoch|step)\d*(_|$)",
    re.IGNORECASE,
)
_SHIFT = re.compile(r"(^|\.)clarc\d+_\w+$")  # `restore_shifts` adds these to the model
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Candidate:
    """The weights under one prefix, with the model's keys."""

    prefix: str
    state: dict[str, Tensor]
    wrong_keys: int  # missing or unexpected
    wrong_shapes: int
    beside: list[str]  # the state dict's keys outside the prefix

    @property
    def faults(self) -> tuple[int, int]:
        return self.wrong_keys, self.wrong_shapes

    @property
    def fits(self) -> bool:
        return self.faults == (0, 0)


def with_weights(model: nn.Module, checkpoint: Checkpoint, path: Any, name: str) -> nn.Module:
    """Load a checkpoint into `model`. `path` and `name` only serve the messages."""
    best, *others = _ranked(model, checkpoint)
    rivals = [other for other in others if other.fits and not _same(other, best)]
    if rivals and best.prefix != checkpoint.prefix:
        prefixes = [candidate.prefix.removesuffix(".") for candidate in (best, *rivals)]
        raise ModelError(
            f"{path} holds several networks that fit {name}, with different weights, under "
            f"{', '.join(map(repr, dict.fromkeys(prefixes)))}. Name one after the file, as in "
            f"{checkpoint.path}:{prefixes[0]}"
        )
    try:
        restore_shifts(model, best.state)
        model.load_state_dict(best.state)
    except (RuntimeError, AttributeError) as error:
        raise ModelError(
            f"{path} does not fit {name}. Name the model that the weights were saved "
            f"from. {str(error)[:400]}"
        ) from error
    copies = tuple(other.prefix for other in others if other.fits)
    unused = [key for key in best.beside if not key.startswith(copies)]
    if unused:
        warnings.warn(
            f"{name} got the weights under {best.prefix!r} in {path}. {len(unused):,} other "
            f"tensor(s) are not used, such as {', '.join(unused[:_NAMES_SHOWN])}. If they took "
            "part in the prediction, build the whole model in FILE.py:FUNCTION.",
            stacklevel=3,
        )
    return model


def weights_for(model: nn.Module, checkpoint: Checkpoint) -> Candidate:
    """Find the weights that come closest to fitting `model`."""
    return _ranked(model, checkpoint)[0]


def _ranked(model: nn.Module, checkpoint: Checkpoint) -> list[Candidate]:
    wanted = model.state_dict()
    candidates = []
    for place, saved in checkpoint.states.items():
        state = saved if _pruned_keys(wanted) else _with_masks_applied(saved)
        # A network may hold its own average, so the inner one takes its keys first.
        taken: set[str] = set()
        prefixes = dict.fromkeys(["", *_prefixes(wanted, state)])
        for prefix in sorted(prefixes, key=len, reverse=True):
            free = {key: tensor for key, tensor in state.items() if key not in taken}
            candidate = _candidate(wanted, free, place, prefix)
            candidates.append(candidate)
            if candidate.fits:
                taken.update(key for key in state if key.startswith(prefix))
    return sorted(candidates, key=lambda found: (found.faults, found.prefix != checkpoint.prefix))


def _pruned_keys(state: dict[str, Any]) -> list[str]:
    """List the keys that `torch.nn.utils.prune` has split into `KEY_orig` and `KEY_mask`."""
    keys = [key.removesuffix("_orig") for key in state if key.endswith("_orig")]
    return [key for key in keys if f"{key}_mask" in state and key not in state]


def _with_masks_applied(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    state = dict(saved)
    for key in _pruned_keys(saved):
        if saved[f"{key}_orig"].shape == saved[f"{key}_mask"].shape:
            state[key] = state.pop(f"{key}_orig") * state.pop(f"{key}_mask")
    return state


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _prefixes(wanted: dict[str, Any], state: dict[str, Tensor]) -> Iterator[str]:
    """Yield every prefix that stands before the model's first key."""
    first = _unwrapped(next(iter(wanted), ""))
    for key in state:
        if _unwrapped(key).endswith(first):
            parts = key.split(".")
            for cut in range(len(parts)):
                if _unwrapped(".".join(parts[cut:])) == first:
                    yield "".join(f"{part}." for part in parts[:cut])


def _candidate(
    wanted: dict[str, Any], saved: dict[str, Tensor], place: str, prefix: str
) -> Candidate:
    models_keys = {_unwrapped(key): key for key in wanted}
    models_parts = {key.split(".")[0] for key in models_keys}
    inside = {key.removeprefix(prefix): saved[key] for key in saved if key.startswith(prefix)}
    state = {}
    for key, tensor in inside.items():
        plain = _unwrapped(key)
        part = plain.split(".")[0]
        if part in models_parts or not _TRAINING_ONLY.search(part):
            renamed = key if key in wanted else models_keys.get(plain, plain)
            is_taken = renamed != key and (renamed in inside or renamed in state)
            state[key if is_taken else renamed] = tensor
    wrong_keys = [
        key
        for key in state.keys() ^ wanted.keys()
        if not (key.endswith("num_batches_tracked") or _SHIFT.search(key))
    ]
    wrong_shapes = [
        key
        for key in state.keys() & wanted.keys()
        if not nn.parameter.is_lazy(wanted[key]) and state[key].shape != wanted[key].shape
    ]
    beside = [
        place + key
        for key in saved
        if not key.startswith(prefix) and not any(map(_TRAINING_ONLY.search, key.split(".")))
    ]
    return Candidate(place + prefix, state, len(wrong_keys), len(wrong_shapes), beside)


def _same(one: Candidate, other: Candidate) -> bool:
    return one.state.keys() == other.state.keys() and all(
        tensor is other.state[key] or torch.equal(tensor, other.state[key])
        for key, tensor in one.state.items()
    )
