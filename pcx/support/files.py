"""Writing files so that no failure damages an earlier result."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import filelock

from pcx.errors import PCXError, StoreError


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
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a new file that replaces `path` only once it is whole. Hold `only_writer` for it."""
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
    """Name the file where new vectors wait, so that `path` stays until a whole run replaces it."""
    return path.with_name(f".{path.name}.vectors").absolute()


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
