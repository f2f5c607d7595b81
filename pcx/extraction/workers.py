"""The rows of a store, computed here or by a pool's workers."""

import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from pcx.data.batches import Batch
from pcx.data.labels import label_tensor
from pcx.data.sources import Indexed, Source
from pcx.data.table import Columns
from pcx.errors import DataError
from pcx.model.concept_model import ConceptModel
from pcx.model.extractor import Extractor, Target
from pcx.model.tasks import Classification, MultiLabel, Regression
from pcx.relevance import operations
from pcx.relevance.private import device_of, unwrapped_copy
from pcx.support.pool import Pool

_BATCHES_IN_SHARD = 8


@dataclass(frozen=True)
class StoreRows:
    """All that is needed to compute the columns of a store, in this process or in another."""

    model: ConceptModel
    source: Source
    target: Target
    keep_outputs: bool

    @cached_property
    def extractor(self) -> Extractor:
        example = self.source.example()
        return self.model.extractor(example, keep_outputs=self.keep_outputs, keep_peaks=True)

    def extracted(self, start: int = 0, pool: Pool | None = None) -> Iterator[Columns]:
        """The columns of each batch in order, from sample `start` on."""
        if pool is None or pool.is_local:
            return self._extracted_here(start)
        return self._extracted_by(pool, start)

    def _extracted_here(self, start: int) -> Iterator[Columns]:
        extractor = self.extractor
        work = partial(extractor.columns, target=self.target)
        for batch, columns in self.model.run(
            self.source, work, None, extractor.engine.device, start
        ):
            checksums = self.source.checksums(batch)
            if isinstance(extractor.task, Classification):
                yield columns | {"samples/checksum": checksums}
            else:
                by_sample = {"inputs/index": batch.indices, "inputs/checksum": checksums}
                yield columns | by_sample | self._numbers(batch)

    def _numbers(self, batch: Batch) -> Columns:
        """Labels that are numbers, which rows keep only a verdict on and image files lack."""
        if not isinstance(self.extractor.task, MultiLabel | Regression):
            return {}
        numbers = np.full((len(batch.indices), len(self.extractor.classes.outputs)), np.nan)
        has_labels = self.target == "label" and batch.labels is not None
        if has_labels and (given := label_tensor(batch, torch.device("cpu"))) is not None:
            numbers[:] = given.double().reshape(numbers.shape).numpy()
        return {"inputs/label": numbers}

    def _extracted_by(self, pool: Pool, start: int) -> Iterator[Columns]:
        source, device = self.source, self.extractor.engine.device
        if not isinstance(source, Indexed):
            raise DataError("Ray needs data that can be read by index: a Dataset or a folder.")
        indices, size = source.indices[start:], _BATCHES_IN_SHARD * source.batch_size(device)
        shards = (indices[first : first + size] for first in range(0, len(indices), size))
        model = ConceptModel.of(self.model, device=device.type)
        if device_of(model.module).type != "cpu":  # a worker may have no device of that number
            model = model.with_module(unwrapped_copy(model.module).cpu())
        source = copy.copy(source)
        if source.loader is not None:  # a worker loads for itself, in batches of the same size
            source.loader = _without_workers(source.loader)
        worker = _Worker(replace(self, model=model, source=source))
        for batches in pool.map(worker, shards, on_gpus=device.type == "cuda"):
            yield from batches


def _without_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    return DataLoader(loader.dataset, loader.batch_size or 1, collate_fn=loader.collate_fn)


class _Worker:
    """Travels to another process, and makes its own private copy of the model there."""

    def __init__(self, rows: StoreRows) -> None:
        self._rows, self._folder = rows, os.getcwd()
        self._rules = operations.RULES, operations.MODULE_RULES, operations.TRUSTED_NODES

    def __call__(self, indices: np.ndarray) -> list[Columns]:
        if os.path.isdir(self._folder):  # the data's paths may be relative
            os.chdir(self._folder)
        rules, module_rules, trusted_nodes = self._rules
        operations.RULES.update(rules)
        operations.MODULE_RULES.update(module_rules)
        operations.TRUSTED_NODES.update(trusted_nodes)
        source = self._rows.source
        assert isinstance(source, Indexed)
        return list(replace(self._rows, source=source.restricted(indices)).extracted())
