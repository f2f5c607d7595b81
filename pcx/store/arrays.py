"""Reading HDF5 data sets: only what a file can really hold, and scattered rows quickly."""

import io
import os

import h5py
import numpy as np

_BEST_COMPRESSION = 1_100  # deflate's limit, for files that were repacked
_BYTES_FOR_A_SEEK, _SPAN_BYTES = 4096, 64_000_000


def checked(dataset: h5py.Dataset) -> h5py.Dataset:
    """A header may claim any size, and reading would allocate it."""
    stored = dataset.id.get_storage_size() * (_BEST_COMPRESSION if dataset.compression else 1)
    if dataset.nbytes > max(stored, 1_000_000) or dataset.external or dataset.is_virtual:
        raise OSError(f"{dataset.name} claims the shape {dataset.shape}, but does not hold it")
    return dataset


def _are_close(dataset: h5py.Dataset, rows: np.ndarray) -> bool:
    """Whether reading all from the first row to the last is quicker than reading each."""
    span = rows[-1] - rows[0]
    span_bytes = span * (dataset.nbytes // len(dataset))
    return span < 2 * len(rows) or span_bytes < min(_BYTES_FOR_A_SEEK * len(rows), _SPAN_BYTES)


def read_rows(dataset: h5py.Dataset, rows: np.ndarray) -> np.ndarray:
    """`rows` are ascending and distinct."""
    if len(rows) and not 0 <= rows[0] <= rows[-1] < len(dataset):
        raise IndexError(f"{dataset.name} has {len(dataset):,} rows, so not {rows[[0, -1]]}.")
    if len(rows) and _are_close(dataset, rows):
        return dataset[rows[0] : rows[-1] + 1][rows - rows[0]]
    offset = dataset.id.get_offset()
    if offset is None or dataset.dtype.hasobject or not len(rows):
        return dataset[rows]
    # HDF5 would read 64 kB around each row, and hold a lock meanwhile.
    values = np.empty((len(rows), *dataset.shape[1:]), dataset.dtype)
    size = dataset.nbytes // max(1, len(dataset))
    with io.BufferedReader(io.FileIO(dataset.file.filename), buffer_size=1024) as file:
        if not os.path.sameopenfile(file.fileno(), dataset.file.id.get_vfd_handle()):
            return dataset[rows]  # it has just been replaced
        starts = [0, *(np.flatnonzero(np.diff(rows) > 1) + 1).tolist()]  # of consecutive rows
        content = values.view(np.uint8).reshape(-1)
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
            file.seek(offset + int(rows[start]) * size)
            if file.readinto(content[start * size : stop * size]) != (stop - start) * size:
                raise OSError("the file ends too early")
    return values
