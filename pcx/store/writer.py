"""Streaming rows into a store.

HDF5 does not survive a writer that is killed. So rows go to small, whole part files in
`NAME.partial/`, from which a run resumes, and the store is put together at the end.
"""

import json
import os
import shutil
import time
import uuid
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pcx.store.files import FORMAT_VERSION, require_match, require_version, writing
from pcx.support.files import replacing

Columns = dict[str, np.ndarray]

START_OVER = "Use another path, or start over with overwrite=True (--overwrite)."
_PART_SECONDS, _PART_BYTES = 5.0, 16_000_000


def column_rows(columns: Columns, start: int, stop: int | None) -> Columns:
    """Some rows. The columns `predicted_*` have only the rows whose target was not predicted."""
    wrong = np.r_[0, np.cumsum(columns["samples/target"] != columns["samples/prediction"])]
    sparse = slice(wrong[start], wrong[-1 if stop is None else stop])
    return {
        name: values[
            sparse if name.rpartition("/")[2].startswith("predicted_") else slice(start, stop)
        ]
        for name, values in columns.items()
    }


class StoreWriter:
    """Call inside `only_writer(path)`."""

    def __init__(self, path: Path, fingerprint: dict[str, Any], overwrite: bool) -> None:
        self.path, self.fingerprint = path, fingerprint
        self.folder = path.with_name(path.name + ".partial")
        self._header = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint}
        self._waiting: list[Columns] = []
        self._waiting_bytes, self._flushed_at = 0, time.monotonic()
        self._parts = sorted(self.folder.glob("part-*.npz"))
        self._lengths: Counter[str] = Counter()
        for number, part in enumerate(self._parts):
            try:
                with np.load(self._part(number)) as columns:
                    header = json.loads(str(columns["header"]))
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                self._drop_from(number)  # lost or damaged, so its rows are done again
                break
            if overwrite and header["fingerprint"] != fingerprint:
                self.discard()
                break
            require_version(header["format_version"], part)
            require_match(header["fingerprint"], fingerprint, self.folder, START_OVER)
            self._lengths.update(header["lengths"])

    @property
    def rows(self) -> int:
        return self._lengths["samples/index"]

    def append(self, columns: Columns) -> None:
        self._waiting.append(columns)
        self._waiting_bytes += sum(values.nbytes for values in columns.values())
        # Parts grow with the run, so a kill loses a small share of it and files stay few.
        rows = sum(len(waiting["samples/index"]) for waiting in self._waiting)
        late = time.monotonic() - self._flushed_at > _PART_SECONDS
        if late or self._waiting_bytes > _PART_BYTES or rows >= 64 + self.rows // 4:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        self._flushed_at = time.monotonic()
        if not waiting:
            return
        columns: Any = {name: np.concatenate([w[name] for w in waiting]) for name in waiting[0]}
        lengths = {name: len(values) for name, values in columns.items()}
        part = self._part(len(self._parts))
        self.folder.mkdir(exist_ok=True)
        with replacing(part) as file:
            np.savez(file, header=json.dumps({**self._header, "lengths": lengths}), **columns)
        self._parts.append(part)
        self._lengths.update(lengths)

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([columns[name] for columns in self._read_parts()])

    def publish(self, description: dict[str, Any], files: list[str] | None) -> None:
        with writing(self.path) as file:
            file.attrs["id"] = uuid.uuid4().hex
            file.attrs["fingerprint"] = json.dumps(self.fingerprint)
            file.attrs["description"] = json.dumps({**description, "has_files": bool(files)})
            written: Counter[str] = Counter()
            for columns in self._read_parts():
                for name, length in self._lengths.items():
                    values = columns[name]
                    dataset = file.require_dataset(name, (length, *values.shape[1:]), values.dtype)
                    dataset[written[name] : written[name] + len(values)] = values
                    written[name] += len(values)
            if files:
                names = [os.fsencode(name) for name in files]
                file.create_dataset("samples/file", data=names, dtype=h5py.string_dtype())
        self.discard()

    def discard(self) -> None:
        self._drop_from(0)
        self._lengths.clear()
        if self.folder.is_dir() and all(p.suffix == ".draft" for p in self.folder.iterdir()):
            shutil.rmtree(self.folder)

    def _part(self, number: int) -> Path:
        return self.folder / f"part-{number:08d}.npz"

    def _drop_from(self, number: int) -> None:
        while len(self._parts) > number:  # last first, so that a kill leaves no gap
            self._parts.pop().unlink()

    def _read_parts(self) -> Iterator[Any]:
        for part in self._parts:
            with np.load(part) as columns:
                yield columns
