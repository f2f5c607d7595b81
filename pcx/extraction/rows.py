"""The rows of a store, computed here or by a pool's workers."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from pcx.data.batches import Batch
from pcx.data.sources import Indexed, Source
from pcx.data.transfer import sent_ahead
from pcx.errors import DataError
from pcx.extraction.extractor import Extractor, Target
from pcx.relevance import operations
from pcx.store.writer import Columns
from pcx.support.pool import Pool

_BATCHES_IN_SHARD = 8


def extracted_rows(
    extractor: Extractor, source: Source, target: Target, start: int, pool: Pool | None
) -> Iterator[Columns]:
    """From row `start` on, in order."""
    device = extractor.engine.device
    if pool is None or pool.is_local:
        yield from _rows(extractor, source, source.batches(device, start), target)
        return
    if not isinstance(source, Indexed):
        raise DataError("Ray needs data that can be read by index: a Dataset or a folder.")
    groups = source.groups(source.indices[start:], device)
    shards = (groups[i : i + _BATCHES_IN_SHARD] for i in range(0, len(groups), _BATCHES_IN_SHARD))
    for rows in pool.map(_Worker(extractor, source, target), shards, int(device.type == "cuda")):
        yield from rows


def _rows(
    extractor: Extractor, source: Source, batches: Iterable[Batch], target: Target
) -> Iterator[Columns]:
    for loaded, sent in sent_ahead(batches, extractor.engine.device):
        yield {"samples/checksum": source.checksums(loaded)} | extractor.columns(sent, target)


class _Worker:
    """Travels to another process, and builds its own extractor there."""

    def __init__(self, extractor: Extractor, source: Indexed, target: Target) -> None:
        self._build, self._source, self._target = extractor.again, source.without_workers(), target
        self._folder = os.getcwd()
        self._rules = operations.RULES, operations.MODULE_RULES, operations.TRUSTED_NODES

    @cached_property
    def _extractor(self) -> Extractor:
        if os.path.isdir(self._folder):  # the data's paths may be relative
            os.chdir(self._folder)
        here = operations.RULES, operations.MODULE_RULES, operations.TRUSTED_NODES
        for own, registered in zip(here, self._rules, strict=True):
            own.update(registered)  # type: ignore[attr-defined]
        return self._build()

    def __call__(self, groups: list[np.ndarray]) -> list[Columns]:
        batches = map(self._source.load, groups)
        return list(_rows(self._extractor, self._source, batches, self._target))
