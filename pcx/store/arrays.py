"""Reading HDF5 data sets: only what a file can really hold, and scattered rows quickly."""

import os

import h5py
import numpy as np

_BEST_COMPRESSION = 1_100  # deflate's limit, for files that were repacked


def checked(dataset: h5py.Dataset) -> h5py.Dataset:
    """A header may claim any size, and reading would allocate it."""
    stored = dataset.id.get_storage_size() * (_BEST_COMPRESSION if dataset.compression else 1)
    if dataset.nbytes > max(stored, 1_000_000) or dataset.external or dataset.is_virtual:
        raise OSError(f"{dataset.name} claims the shape {dataset.shape}, but does not hold it")
    return dataset


def read_rows(dataset: h5py.Dataset, rows: np.ndarray) -> np.ndarray:
    """`rows` are ascending and distinct."""
    if len(rows) and not 0 <= rows[0] <= rows[-1] < len(dataset):
        raise IndexError(f"{dataset.name} has {len(dataset):,} rows, so not {rows[[0, -1]]}.")
    if len(rows) and rows[-1] - rows[0] < 2 * len(rows):
        return dataset[rows[0] : rows[-1] + 1][rows - rows[0]]
    offset = dataset.id.get_offset()
    if offset is None or dataset.dtype.hasobject:
        return dataset[rows]
    # HDF5 would read 64 kB around each row, and hold a lock meanwhile.
    values = np.empty((len(rows), *dataset.shape[1:]), dataset.dtype)
    size = dataset.nbytes // max(1, len(dataset))
    with open(dataset.file.filename, "rb", buffering=0) as file:
        if not os.path.sameopenfile(file.fileno(), dataset.file.id.get_vfd_handle()):
            return dataset[rows]  # it has just been replaced
        for row, target in zip(rows.tolist(), values.view(np.uint8).reshape(-1, size), strict=True):
            file.seek(offset + row * size)
            if file.readinto(target) != size:
                raise OSError("the file ends too early")
    return values
