"""The part of a `ConceptModel` that settling reads and fills in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import nn

from pcx.data.batches import Batch, Inputs
from pcx.data.classes import Classes, ClassMap
from pcx.data.sources import Source
from pcx.model.extractor import Extractor
from pcx.model.tasks import Task
from pcx.relevance.engine import Engine
from pcx.relevance.layers import Layer


class Unsettled(Protocol):
    task: str | Task
    classes: Classes
    class_names: Sequence[str] | str | Path | None
    class_map: ClassMap | None
    depths: list[str]
    baselines: dict[str, np.ndarray] | None

    @property
    def module(self) -> nn.Module: ...
    def engine(self, example: Inputs) -> Engine: ...
    def find_layers(self, engine: Engine) -> list[Layer]: ...
    def extractor(self, example: Inputs) -> Extractor: ...
    def running_on(self, device: torch.device) -> AbstractContextManager[None]: ...
    def run[T](
        self, source: Source, work: Callable[[Batch], T], title: str, device: torch.device
    ) -> Iterator[tuple[Batch, T]]: ...
