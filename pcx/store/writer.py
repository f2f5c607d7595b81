"""Streaming rows into a store.

HDF5 does not survive a writer that is killed. So rows go to small, whole part files in
`NAME.partial/`, from which a run resumes, and the store is put together at the end.
"""

import json
import os
import shutil
import time
import uuid
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pcx.data.table import Columns, concatenated
from pcx.store.checksums import seal_columns
from pcx.store.files import (
    FORMAT_VERSION,
    PCX_FILE,
    keep_additions,
    require_match,
    require_version,
    writing,
)
from pcx.store.metadata import Description, Fingerprint, checksum_column
from pcx.store.reader import column_names
from pcx.store.runs import holds_users_work
from pcx.support.files import replacing
from pcx.support.outputs import holds_something, require_replaceable

START_OVER = "Use another path, or start over with overwrite=True (--overwrite)."
_PART_SECONDS, _PART_BYTES = 5.0, 16_000_000


class StoreWriter:
    """Call inside `only_writer(path)`."""

    def __init__(
        self, path: Path, fingerprint: Fingerprint, overwrite: bool, probe: object = None
    ) -> None:
        require_replaceable(path, PCX_FILE)
        if holds_something(path) and holds_users_work(path):
            warnings.warn(
                f"{path} has names, marks or a held-out calibration, which starting over drops. To "
                "keep them, stop now, and leave out overwrite=True or use another path.",
                stacklevel=6,
            )
        self.path, self.fingerprint = path, fingerprint
        self.folder = path.with_name(path.name + ".partial")
        self._header = {
            "format_version": FORMAT_VERSION,
            "fingerprint": fingerprint,
            "probe": probe,
        }
        self._waiting: list[Columns] = []
        self._waiting_bytes, self._flushed_at = 0, time.monotonic()
        self._parts = sorted(self.folder.glob("part-*.npz"))
        self._lengths: Counter[str] = Counter()
        self.earlier_probe = None  # of the model that wrote the parts
        for number, part in enumerate(self._parts):
            try:
                with np.load(self._part(number)) as columns:
                    header = json.loads(str(columns["header"]))
            except OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile:
                self._drop_from(number)  # lost or damaged, so its rows are done again
                break
            is_outdated = header["format_version"] < FORMAT_VERSION  # its rows lack columns
            if is_outdated or (overwrite and header["fingerprint"] != fingerprint):
                self.discard()
                break
            require_version(header["format_version"], part)
            require_match(header["fingerprint"], fingerprint, self.folder, START_OVER)
            self._lengths.update(header["lengths"])
            self.earlier_probe = header.get("probe")

    @property
    def samples(self) -> int:
        """How many samples have been written, whatever their number of rows."""
        return self._lengths[self.checksum_column]

    @property
    def checksum_column(self) -> str:
        return checksum_column(self.fingerprint)

    def append(self, columns: Columns) -> None:
        self._waiting.append(columns)
        self._waiting_bytes += sum(values.nbytes for values in columns.values())
        # Parts grow with the run, so a kill loses a small share of it and files stay few.
        samples = sum(len(waiting[self.checksum_column]) for waiting in self._waiting)
        late = time.monotonic() - self._flushed_at > _PART_SECONDS
        if late or self._waiting_bytes > _PART_BYTES or samples >= 64 + self.samples // 4:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        self._flushed_at = time.monotonic()
        if not waiting:
            return
        columns = concatenated(waiting)
        lengths = {name: len(values) for name, values in columns.items()}
        part = self._part(len(self._parts))
        self.folder.mkdir(exist_ok=True)
        with replacing(part) as file:
            header = np.array(json.dumps({**self._header, "lengths": lengths}))
            np.savez(file, header=header, **columns)  # type: ignore[arg-type]
        self._parts.append(part)
        self._lengths.update(lengths)

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([columns[name] for columns in self._read_parts()])

    def publish(self, description: Description, files: list[str] | None, head: Columns) -> None:
        with writing(self.path) as file:
            keep_additions(self.path, file)
            file.attrs["id"] = uuid.uuid4().hex
            file.attrs["fingerprint"] = json.dumps(self.fingerprint)
            file.attrs["description"] = json.dumps(description)
            written: Counter[str] = Counter()
            for columns in self._read_parts():
                for name, length in self._lengths.items():
                    values = columns[name]
                    dataset = file.require_dataset(name, (length, *values.shape[1:]), values.dtype)
                    dataset[written[name] : written[name] + len(values)] = values
                    written[name] += len(values)
            file.update(head)
            if files:
                names = [os.fsencode(name) for name in files]
                file.create_dataset("samples/file", data=names, dtype=h5py.string_dtype())
            seal_columns(file, column_names(file))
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
