"""A run folder: what was asked for, how far training has come, and the finished model."""

import json
import os
import platform
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import xxhash

from pcx import __version__
from pcx.casebased.files import checkpoint
from pcx.casebased.model import CaseBasedModel
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.plan import Recipe
from pcx.errors import StoreError
from pcx.relevance.private import weights_digest
from pcx.store.files import FORMAT_VERSION, require_match, require_version
from pcx.store.writer import START_OVER
from pcx.support.files import only_writer, replacing
from pcx.support.tables import write_csv

History = list[dict[str, Any]]
_RECORD, _PROGRESS = "run.json", "progress.safetensors"


class RunFolder:
    """Without a path it keeps nothing."""

    def __init__(self, path: Path | None, model: CaseBasedModel) -> None:
        self.path, self.model, self._next_save = path, model, 0.0

    @classmethod
    @contextmanager
    def opened(
        cls,
        out: str | Path | None,
        model: CaseBasedModel,
        recipe: Recipe,
        feed: Feed,
        overwrite: bool,
    ) -> Iterator[Self]:
        if out is None:
            yield cls(None, model)
            return
        path = Path(out)
        if path.is_file():
            raise StoreError(f"{path} is a file. A run needs a folder.")
        path.mkdir(parents=True, exist_ok=True)
        with only_writer(path / _RECORD):
            folder = cls(path, model)
            folder._begin(path, _asked(model, recipe, feed, path), feed.device, overwrite)
            yield folder

    def _begin(
        self, path: Path, asked: dict[str, Any], device: torch.device, overwrite: bool
    ) -> None:
        if (path / _RECORD).exists() and (path / _PROGRESS).exists() and not overwrite:
            try:
                record = json.loads((path / _RECORD).read_bytes())
                require_version(record["format_version"], path)
                require_match(record["settings"], asked, path, START_OVER)
                return
            except (json.JSONDecodeError, KeyError) as error:
                raise StoreError(f"{path / _RECORD} is damaged. {START_OVER}") from error
        if (path / checkpoint.MODEL_FILE).exists() and not overwrite:
            raise StoreError(f"{path} holds another model. {START_OVER}")
        (path / _PROGRESS).unlink(missing_ok=True)
        libraries = {name: version(name) for name in ("torch", "torchvision", "timm", "numpy")}
        record = {
            "format_version": FORMAT_VERSION,
            "settings": asked,
            "versions": {"pcx": __version__, "python": platform.python_version(), **libraries},
            "hardware": {
                "system": platform.platform(),
                "cores": os.cpu_count(),
                "threads": torch.get_num_threads(),
                "instructions": torch.backends.cpu.get_cpu_capability(),
                "device": torch.cuda.get_device_name(device)
                if device.type == "cuda"
                else str(device),
            },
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

    def note(self, history: History, optimiser: Any) -> None:
        """Save the progress, as long as saving takes under a tenth of the time."""
        start = time.monotonic()
        if self.path is None or start < self._next_save:
            return
        state = optimiser.state_dict()["state"] if optimiser else {}
        moments = {f"optimiser.{n}.{k}": v for n, own in state.items() for k, v in own.items()}
        checkpoint.write(self.path / _PROGRESS, self.model, moments, history=history)
        self._next_save = start + 10 * (time.monotonic() - start)

    def finish(self, history: History) -> None:
        if self.path is not None:
            self._next_save = 0
            self.note(history, None)
            write_csv(pd.DataFrame(history), self.path / "history.csv")
            self.model.save(self.path)


def _asked(model: CaseBasedModel, recipe: Recipe, feed: Feed, path: Path) -> dict[str, Any]:
    plain, backbone = feed.plain, model.extractor.backbone
    # An object that was interrupted has trained since, and still belongs to this run.
    starts = vars(model).setdefault("_first_weights", {})
    if (key := str(path.absolute())) not in starts:
        fresh = "random" if backbone.is_random else weights_digest(backbone)
        starts[key] = weights_digest(model) if model.is_trained else fresh
    spots = plain.indices[np.unique(np.linspace(0, len(plain.indices) - 1, 256).astype(int))]
    digest = xxhash.xxh3_64_hexdigest(plain.checksums_of(spots).tobytes())
    return {
        "model": type(model).__name__,
        **model.extractor.backbone.description(),
        "first weights": starts[key],
        **model.settings,
        **recipe.model_dump(),
        "data": f"{len(feed.source.indices)} images, checksum {digest}",
    }
