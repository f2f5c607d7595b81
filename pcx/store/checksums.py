"""Checksums of data sets, so that a damaged value is refused instead of used.

A column has one for each block of rows, in `checksums/NAME`, so that reading a few rows checks only
those. Any other array has one in its attribute `checksum`. Version 1 has neither.
"""

import math

import h5py
import numpy as np
import xxhash

from pcx.store.arrays import checked, read_rows

CHECKSUMS = "checksums"
_BLOCK_BYTES = 4096  # what the system reads anyway
_BLOCKS_AT_ONCE = 4096


def write_array(group: h5py.Group, name: str, values: np.ndarray) -> None:
    group[name] = values
    group[name].attrs["checksum"] = np.uint64(_checksum(values))


def read_array(dataset: h5py.Dataset) -> np.ndarray:
    values = checked(dataset)[()]
    if "checksum" in dataset.attrs and int(dataset.attrs["checksum"]) != _checksum(values):
        raise _damaged(dataset)
    return values


def seal_columns(file: h5py.File, names: list[str]) -> None:
    """Add the checksums of those columns that have none yet."""
    for name in names:
        if f"{CHECKSUMS}/{name}" in file:
            continue
        column = file[name]
        block = _block_rows(column)
        step, checksums = block * _BLOCKS_AT_ONCE, []
        for start in range(0, len(column), step):
            checksums += _block_checksums(column[start : start + step], block)
        file[f"{CHECKSUMS}/{name}"] = np.array(checksums, np.uint64)


def read_column(file: h5py.File, name: str, rows: np.ndarray | slice) -> np.ndarray:
    """Read and check some rows. An array of them is ascending and distinct."""
    column, checksums = checked(file[name]), file.get(f"{CHECKSUMS}/{name}")
    if isinstance(rows, slice):
        start, stop, step = rows.indices(len(column))
        if checksums is None or start >= stop:
            return column[rows]
        if step == 1:
            return _read_range(column, checked(checksums), start, stop)
        rows = np.arange(start, stop, step)
    if checksums is None or not len(rows) or rows[0] < 0 or rows[-1] >= len(column):
        return read_rows(column, rows)  # which refuses rows that do not exist
    block = _block_rows(column)
    blocks, places = np.unique(rows // block, return_inverse=True)
    whole = (block * blocks[:, None] + np.arange(block)).ravel()
    values = read_rows(column, whole[whole < len(column)])
    if _block_checksums(values, block) != read_rows(checked(checksums), blocks).tolist():
        raise _damaged(column)
    return values if len(values) == len(rows) else values[block * places + rows % block]


def _read_range(column: h5py.Dataset, checksums: h5py.Dataset, start: int, stop: int) -> np.ndarray:
    block = _block_rows(column)
    first, last = start // block, math.ceil(stop / block)
    values = column[first * block : last * block]
    if _block_checksums(values, block) != checksums[first:last].tolist():
        raise _damaged(column)
    return values[start - first * block : stop - first * block]


def _block_rows(column: h5py.Dataset) -> int:
    row_bytes = column.dtype.itemsize * math.prod(column.shape[1:])
    return max(1, _BLOCK_BYTES // max(1, row_bytes))


def _block_checksums(values: np.ndarray, block: int) -> list[int]:
    return [_checksum(values[start : start + block]) for start in range(0, len(values), block)]


def _checksum(values: np.ndarray) -> int:
    content = b"\0".join(values) if values.dtype.hasobject else values.tobytes()
    return xxhash.xxh3_64_intdigest(content)


def _damaged(dataset: h5py.Dataset) -> OSError:
    return OSError(f"{dataset.name} does not match its checksum")
