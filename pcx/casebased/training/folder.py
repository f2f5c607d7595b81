"""A run folder: what was asked for, how far training has come, and the finished model."""

import codecs
import json
import os
import platform
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import xxhash

from pcx.casebased import checkpoint
from pcx.casebased.network import PrototypeNetwork
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.plan import Recipe
from pcx.errors import StoreError
from pcx.relevance.private import weights_digest
from pcx.store.files import require_match, require_version
from pcx.store.writer import START_OVER
from pcx.support.files import only_writer, replacing
from pcx.support.outputs import Kind, head_of, output, require_replaceable
from pcx.support.tables import write_csv

History = list[dict[str, Any]]
_RECORD = "run.json"
_PROGRESS = "progress.safetensors"
_HISTORY = "history.csv"
_CONFIG = "config.yaml"


class ConfiguredFolder(str):
    """The name of a run folder, with the `config` to keep there once the run has begun."""

    config: bytes


def _is_run_folder(path: Path) -> bool:
    if checkpoint.CHECKPOINT.recognises(path / _PROGRESS):
        return True
    record = head_of(path / _RECORD) if (path / _RECORD).is_file() else b""
    return record.startswith(b'{\n  "format_version"') and b'"first weights"' in record


def _part_of_run(fits: Callable[[bytes], bool] = bool) -> Kind:
    """Many tools use these names, so the rest of the folder has to vouch for such a file."""
    return Kind("part of a run", lambda path: _is_run_folder(path.parent) and fits(head_of(path)))


_KINDS = {
    _RECORD: _part_of_run(),
    _PROGRESS: _part_of_run(),
    _HISTORY: _part_of_run(lambda text: text.startswith(codecs.BOM_UTF8)),
    _CONFIG: _part_of_run(lambda text: b"backbone" in text),
    checkpoint.MODEL_FILE: checkpoint.CHECKPOINT,
}


def require_run_folder(path: Path, config: bytes | None, inputs: Sequence[Path] = ()) -> None:
    """Refuse a folder in which training would replace a foreign file, or one of `inputs`."""
    if path.is_file():
        raise StoreError(f"{path} is a file. A run needs a folder.")
    for name, kind in _KINDS.items():
        if name != _CONFIG or _needs_copy(path, config):
            require_replaceable(path / name, kind, inputs)


def _needs_copy(path: Path, config: bytes | None) -> bool:
    copy = path / _CONFIG
    return config is not None and not (copy.is_file() and copy.read_bytes() == config)


class RunFolder:
    """Keeps a run's record, progress and result on disk. Without a path it keeps nothing."""

    def __init__(self, path: Path | None, model: PrototypeNetwork) -> None:
        self.path = path
        self.model = model
        self._next_save = 0.0

    @classmethod
    @contextmanager
    def opened(
        cls,
        out: str | Path | None,
        model: PrototypeNetwork,
        recipe: Recipe,
        feed: Feed,
        overwrite: bool,
    ) -> Iterator[Self]:
        """Lock the folder `out`, and begin a run there or check that it holds this one."""
        if out is None:
            yield cls(None, model)
            return
        path = Path(out)
        config = out.config if isinstance(out, ConfiguredFolder) else None
        require_run_folder(path, config)
        with only_writer(path / _RECORD):
            folder = cls(path, model)
            folder._begin(path, _run_settings(model, recipe, feed, path), feed.device, overwrite)
            if config is not None and _needs_copy(path, config):
                with output(path / _CONFIG, _KINDS[_CONFIG]) as file:
                    file.write(config)
            yield folder

    def _begin(
        self, path: Path, settings: dict[str, Any], device: torch.device, overwrite: bool
    ) -> None:
        if (path / _RECORD).exists() and (path / _PROGRESS).exists() and not overwrite:
            try:
                record = json.loads((path / _RECORD).read_bytes())
                require_version(record["format_version"], path, checkpoint.FORMAT_VERSION)
                require_match(record["settings"], settings, path, START_OVER)
                return
            except (json.JSONDecodeError, KeyError) as error:
                raise StoreError(f"{path / _RECORD} is damaged. {START_OVER}") from error
        if (path / checkpoint.MODEL_FILE).exists() and not overwrite:
            raise StoreError(f"{path} holds another model. {START_OVER}")
        (path / _PROGRESS).unlink(missing_ok=True)
        libraries = {name: version(name) for name in ("torch", "torchvision", "timm", "numpy")}
        record = {
            "format_version": checkpoint.FORMAT_VERSION,
            "settings": settings,
            "versions": {
                "pcx": version("pcx-xai"),
                "python": platform.python_version(),
                **libraries,
            },
            "hardware": _hardware(device),
        }
        with replacing(path / _RECORD) as file:
            file.write(json.dumps(record, indent=2).encode())
        self.note([], None)  # the first weights were drawn at random too

    def resume(self) -> tuple[History, dict[int, Any]]:
        """The finished steps, and the optimiser's moments. The model gets its weights."""
        if self.path is None:
            return [], {}
        header, tensors = checkpoint.read(self.path / _PROGRESS)
        checkpoint.restore(self.model, header, tensors)
        moments: dict[int, Any] = defaultdict(dict)
        for key, tensor in checkpoint.section(tensors, "optimiser").items():
            number, name = key.split(".")
            moments[int(number)][name] = tensor
        return header["history"], dict(moments)

    def note(self, history: History, optimiser: torch.optim.Optimizer | None) -> None:
        """Save the progress, as long as saving takes under a tenth of the time."""
        start = time.monotonic()
        if self.path is None or start < self._next_save:
            return
        state = optimiser.state_dict()["state"] if optimiser else {}
        moments: dict[str, torch.Tensor] = {}
        for number, tensors in state.items():
            moments |= checkpoint.prefixed(tensors, f"optimiser.{number}")
        checkpoint.write(self.path / _PROGRESS, self.model, moments, history=history)
        self._next_save = start + 10 * (time.monotonic() - start)

    def finish(self, history: History) -> None:
        """Save the history and the finished model."""
        if self.path is not None:
            self._next_save = 0
            self.note(history, None)
            write_csv(pd.DataFrame(history), self.path / _HISTORY, _KINDS[_HISTORY])
            checkpoint.save_model(self.model, self.path)


def _run_settings(
    model: PrototypeNetwork, recipe: Recipe, feed: Feed, path: Path
) -> dict[str, Any]:
    """Collect all that must be the same for a run to be resumed."""
    indices = feed.plain.indices
    spot_checks = indices[np.unique(np.linspace(0, len(indices) - 1, 256).astype(int))]
    digest = xxhash.xxh3_64_hexdigest(feed.plain.checksums_of(spot_checks).tobytes())
    return {
        "model": type(model).__name__,
        **model.extractor.backbone.description(),
        "first weights": _first_weights(model, path),
        **model.settings,
        **recipe.model_dump(),
        "data": f"{len(feed.source.indices)} images, checksum {digest}",
    }


def _first_weights(model: PrototypeNetwork, path: Path) -> str:
    """Identify the weights with which this object began the run at `path`."""
    # An object that was interrupted has trained since, and still belongs to this run.
    by_run = vars(model).setdefault("_first_weights", {})
    run = str(path.absolute())
    if run not in by_run:
        backbone = model.extractor.backbone
        if model.is_trained:
            by_run[run] = weights_digest(model)
        else:
            by_run[run] = "random" if backbone.is_random else weights_digest(backbone)
    return by_run[run]


def _hardware(device: torch.device) -> dict[str, Any]:
    return {
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
    }
