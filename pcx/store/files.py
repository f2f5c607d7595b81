"""Reading and writing pcx's HDF5 files, so that no failure damages an earlier result."""

import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import filelock
import h5py

from pcx.errors import MismatchError, PCXError, StoreError

FORMAT_VERSION = 1


class ScratchFolder:
    """A temporary folder that goes when this object does, but not when a forked worker ends."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="pcx-"))
        weakref.finalize(self, self._delete, self.path, os.getpid())

    @staticmethod
    def _delete(path: Path, owner: int) -> None:
        if os.getpid() == owner:
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def reading(path: Path) -> Iterator[h5py.File]:
    if not path.is_file():
        raise StoreError(
            f"There is no file {path}. Check the path, or finish the run that writes it."
        )
    try:
        # A finished file is replaced, never changed, so readers need no lock.
        with h5py.File(path, "r", locking=False) as file:
            if str(file.attrs.get("format")) != "pcx":
                raise StoreError(f"{path} is an HDF5 file, but not one of pcx. Use another path.")
            require_version(int(file.attrs["format_version"]), path)
            yield file
    except (OSError, KeyError, json.JSONDecodeError) as error:
        raise StoreError(
            f"{path} is not a pcx file, or is damaged or cut short ({error}). Restore it, or "
            "make it again under another path."
        ) from error


def require_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{path} has format version {version}, but this pcx reads up to {FORMAT_VERSION}. "
            "Upgrade pcx."
        )


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` only once it is whole. Needs `only_writer`."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        draft.unlink(missing_ok=True)


def side_file(path: Path) -> Path:
    """Where new vectors wait, so that the run at `path` stays until a whole one replaces it."""
    return path.with_name(f".{path.name}.vectors").absolute()


@contextmanager
def writing(path: Path) -> Iterator[h5py.File]:
    with replacing(path) as stream, h5py.File(stream, "w") as file:
        file.attrs.update(format="pcx", format_version=FORMAT_VERSION)
        yield file


@contextmanager
def only_writer(path: Path) -> Iterator[None]:
    """Hold the lock on `path`. The system releases it when the process ends, however it ends."""
    if path.is_dir():
        raise StoreError(f"{path} is a folder. Give a file name, such as {path / 'run.h5'}.")
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise StoreError(
            f"Another process is writing {path}. Wait for it, or use another path. If none is "
            f"running, delete {lock.lock_file}."
        ) from error
    except NotImplementedError as error:
        raise StoreError(
            f"The file system of {path} has no locks. Write to a local disk, then copy the file."
        ) from error
    except OSError as error:
        raise _cannot_write(path, error) from error
    try:
        yield
    finally:
        lock.release()


def _cannot_write(path: Path, error: OSError) -> PCXError:
    return StoreError(
        f"Cannot write {path}: {error.strerror or error}. Free some space or choose another "
        "folder, then run again. Earlier results and finished work are kept."
    )


def require_match(
    stored: Mapping[str, Any], now: Mapping[str, Any], path: Any, remedy: str
) -> None:
    """Refuse results whose fingerprint differs from `now` in any of its keys."""
    now = json.loads(json.dumps(now))
    differences = [
        f"{key} (stored: {stored.get(key)}; now: {value})"
        for key, value in now.items()
        if stored.get(key) != value
    ]
    if differences:
        raise MismatchError(f"{path} was made with other {' and '.join(differences)}. {remedy}")
