"""The rows of a store for data that has grown: copied where an earlier store has them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pcx.data.batches import NO_LABEL
from pcx.data.sources import Indexed, Source
from pcx.errors import DataError, MismatchError
from pcx.extraction.extractor import Extractor
from pcx.extraction.rows import extracted_rows
from pcx.store.files import require_match
from pcx.store.reader import RelevanceStore
from pcx.store.writer import Columns, column_rows
from pcx.support.pool import Pool

_NEW, _LONGEST_RUN = -1, 1_024
_REFIT = "Its vectors cannot be reused. Fit anew."


def updated_rows(
    extractor: Extractor,
    source: Source,
    fingerprint: dict[str, Any],
    earlier: RelevanceStore,
    start: int,
    pool: Pool | None,
) -> Iterator[Columns]:
    """From row `start` on, in order."""
    if not isinstance(source, Indexed):
        raise DataError("Updating needs data that can be read by index: a Dataset or a folder.")
    if len(earlier.layers) > 1:
        raise MismatchError(f"{earlier.path} holds several layers, and only one can be updated.")
    may_differ = "classes", "preprocessing", "data or preprocessing"  # the vectors are compared
    same = {key: value for key, value in fingerprint.items() if key not in may_differ}
    require_match(earlier.fingerprint, same, earlier.path, _REFIT)
    if lost := set(earlier.classes.outputs) - set(extractor.classes.outputs):
        raise MismatchError(
            f"{earlier.path} has a class for output {min(lost)}, but this data has none. {_REFIT}"
        )
    relabel = np.array([*earlier.classes.labels_in(extractor.classes), NO_LABEL])
    origins = _origins(source, earlier, relabel, fingerprint["target"] == "label")
    _require_same_vectors(extractor, source, earlier, origins, relabel)
    origins, indices = origins[start:], source.indices[start:]
    fresh = source.restricted(indices[origins == _NEW])
    batches = (
        extracted_rows(extractor, fresh, fingerprint["target"], 0, pool) if fresh.size else iter(())
    )
    waiting: Columns = {"samples/index": np.empty(0)}
    row = 0
    while row < len(origins):
        ahead = origins[row : row + _LONGEST_RUN]
        if ahead[0] == _NEW:
            waiting = waiting if len(waiting["samples/index"]) else next(batches)
            count = _leading(ahead[: len(waiting["samples/index"])] == _NEW)
            columns, waiting = column_rows(waiting, 0, count), column_rows(waiting, count, None)
        else:
            count = _leading(ahead == ahead[0] + np.arange(len(ahead)))
            columns, own = earlier.columns(ahead[0], ahead[0] + count), indices[row : row + count]
            for name in ("samples/prediction", "samples/target"):
                columns[name] = relabel[columns[name]]
            columns["samples/index"] = own
            if source.samples is not None:
                columns["samples/label"] = np.array([source.samples[index][1] for index in own])
                columns["samples/checksum"] = source.checksums_of(own)
        row += count
        yield columns


def _leading(mask: np.ndarray) -> int:
    return len(mask) if mask.all() else int(mask.argmin())


def _origins(
    source: Indexed, earlier: RelevanceStore, relabel: np.ndarray, labelled: bool
) -> np.ndarray:
    """Each sample's row in the earlier store. Files are found by name, other samples by index."""
    if source.samples is not None and earlier.files is not None:
        known: Any = {name: row for row, name in enumerate(earlier.files)}
        origins = np.array([known.get(name, _NEW) for name in source.relative_files() or ()])
        indices, rows = source.indices[origins != _NEW], origins[origins != _NEW]
        same = (
            source.checksums_as(indices, earlier.indices[rows], earlier.labels[rows])
            == earlier.checksums[rows]
        )
        if labelled:
            same &= relabel[earlier.labels[rows]] == [source.samples[index][1] for index in indices]
    else:
        rows = earlier.indices.searchsorted(source.indices).clip(max=len(earlier) - 1)
        origins = np.where(earlier.indices[rows] == source.indices, rows, _NEW)
        indices, rows = source.indices[origins != _NEW], origins[origins != _NEW]
        labels = earlier.labels[rows]
        same = (relabel[labels] if labelled else labels) == labels
        if len(rows):
            same &= source.checksums_of(indices) == earlier.checksums[rows]
    origins[np.flatnonzero(origins != _NEW)[~same]] = _NEW
    if (origins == _NEW).all():
        raise MismatchError(
            f"This data has none of the samples of {earlier.path}. Pass all of it: the earlier "
            "samples, under the same file names or indices, and the new ones."
        )
    return origins


def _require_same_vectors(
    extractor: Extractor,
    source: Indexed,
    earlier: RelevanceStore,
    origins: np.ndarray,
    relabel: np.ndarray,
) -> None:
    """A file is the same whatever its transform, so one is extracted again."""
    if source.is_random or earlier.description["random"]:
        return
    place = int((origins != _NEW).argmax())
    row, batch = origins[[place]], source.load(source.indices[[place]])
    vector = extractor.predicted(batch, int(relabel[earlier.targets[row[0]]]))[1]
    if np.abs(vector - earlier.vectors(earlier.layers[0], row)).sum() > (
        0.2 if extractor.engine.dtype else 0.01
    ):
        raise MismatchError(f"{earlier.path} was made with other preprocessing. {_REFIT}")
