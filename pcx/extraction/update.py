"""The rows of a store for data that has grown: copied where an earlier store has them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from pcx.data.classes import Classes, is_wordnet
from pcx.data.labels import NO_LABEL
from pcx.data.sources import Indexed, Source
from pcx.data.table import Columns, column_rows, layer_group
from pcx.errors import DataError, MismatchError
from pcx.extraction.workers import StoreRows
from pcx.store.files import require_match
from pcx.store.metadata import Fingerprint
from pcx.store.reader import RelevanceStore
from pcx.support.pool import Pool

_NEW, _LONGEST_RUN = -1, 1_024
_REFIT = "Its vectors cannot be reused. Fit anew."


def classes_after_growth(classes: Classes, earlier: RelevanceStore, source: Source) -> Classes:
    """The model outputs of data that has grown, if they follow from the earlier `classes`."""
    if earlier.classes.values is not None:
        return earlier.classes.as_option
    folders = source.class_names or []
    if isinstance(classes, Mapping) and folders and all(name in classes for name in folders):
        return classes
    if is_wordnet(folders) and not is_wordnet(earlier.classes.names):
        return None
    earlier_labels = {}
    if earlier.files is not None:
        labels, rows = np.unique(earlier.labels, return_index=True)
        earlier_folders = [file.partition("/")[0] for file in earlier.files[rows]]
        earlier_labels = dict(zip(earlier_folders, labels, strict=True))
    shifted = any(earlier_labels.get(name, label) != label for label, name in enumerate(folders))
    is_labelled = earlier.fingerprint["target"] == "label"
    if is_labelled and (shifted or len(folders) > len(earlier.classes.outputs)):
        raise DataError("The data has new classes. Pass classes= (--classes) for all of them.")
    return earlier.classes.outputs


def has_other_folders(earlier: RelevanceStore, source: Source) -> bool:
    """Whether data that has grown names other classes than it did."""
    folders, has_regions = earlier.description.get("folders"), earlier.has("samples/box")
    return (
        bool(folders and source.class_names and not has_regions) and source.class_names != folders
    )


def can_reuse_rows(earlier: RelevanceStore, fingerprint: Fingerprint, depths: list[str]) -> bool:
    """Whether the earlier store has one row for each sample, with the columns of a new one."""
    has_columns = earlier.has("samples/lead") and earlier.depths == depths
    same_layers = earlier.layers == fingerprint["layers"]
    # Kept logits have a column for each class.
    same_outputs = earlier.fingerprint["outputs"] == fingerprint["outputs"] and (
        not fingerprint["outputs"] or earlier.classes.outputs == fingerprint["classes"]
    )
    values = fingerprint.get("labels")
    if values != earlier.classes.values or (values and earlier.files is not None):
        return False  # the labels of files are compared as class numbers
    return has_columns and same_layers and same_outputs and not fingerprint.get("task")


def updated_rows(
    rows: StoreRows,
    fingerprint: Fingerprint,
    earlier: RelevanceStore,
    start: int,
    pool: Pool | None,
) -> Iterator[Columns]:
    """From row `start` on, in order."""
    source, extractor = rows.source, rows.extractor
    if not isinstance(source, Indexed):
        raise DataError("Updating needs data that can be read by index: a Dataset or a folder.")
    may_differ = "classes", "preprocessing", "data or preprocessing"  # the vectors are compared
    same = {key: value for key, value in fingerprint.items() if key not in may_differ}
    require_match(earlier.fingerprint, same, earlier.path, _REFIT)
    if lost := set(earlier.classes.outputs) - set(extractor.classes.outputs):
        raise MismatchError(
            f"{earlier.path} has a class for output {min(lost)}, but this data has none. {_REFIT}"
        )
    relabel = np.array([*earlier.classes.labels_in(extractor.classes), NO_LABEL])
    origins = _origins(source, earlier, relabel, fingerprint["target"] == "label")
    _require_same_vectors(rows, source, earlier, origins)
    origins, indices = origins[start:], source.indices[start:]
    fresh = source.restricted(indices[origins == _NEW])
    batches = replace(rows, source=fresh).extracted(0, pool) if fresh.size else iter(())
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
            columns = earlier.columns_between(ahead[0], ahead[0] + count)
            copied = indices[row : row + count]
            for name in ("samples/prediction", "samples/target"):
                columns[name] = relabel[columns[name]]
            columns["samples/index"] = copied
            if source.samples is not None:
                columns["samples/label"] = np.array([source.samples[index][1] for index in copied])
                columns["samples/checksum"] = source.checksums_of(copied)
        row += count
        yield columns


def _leading(mask: np.ndarray) -> int:
    return len(mask) if mask.all() else int(mask.argmin())


def _origins(
    source: Indexed, earlier: RelevanceStore, relabel: np.ndarray, labelled: bool
) -> np.ndarray:
    """Each sample's row in the earlier store. Files are found by name, other samples by index."""
    if source.samples is not None and earlier.files is not None:
        known = {name: row for row, name in enumerate(earlier.files)}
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
    rows: StoreRows, source: Indexed, earlier: RelevanceStore, origins: np.ndarray
) -> None:
    """A file is the same whatever its transform, so one is extracted again."""
    if source.is_random or earlier.description["random"]:
        return
    place = int((origins != _NEW).argmax())
    (columns,) = replace(rows, source=source.restricted(source.indices[[place]])).extracted()
    name = f"{layer_group(earlier.layers[0])}/activations"
    stored = earlier.read(name, origins[[place]])
    tolerance = 0.2 if rows.extractor.engine.dtype else 0.01
    if np.abs(columns[name] - stored).sum() > tolerance * np.abs(stored).sum():
        raise MismatchError(f"{earlier.path} was made with other preprocessing. {_REFIT}")
