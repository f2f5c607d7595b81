"""Writing files so that no failure damages an earlier result."""

import errno
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from pcx.errors import PCXError, StoreError
from pcx.support import locks

PATIENCE = 10.0  # seconds to wait for another writer that is only saving
_REPLACE_PAUSES = (0.05, 0.2, 0.5, 1.0)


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
    target = path.resolve()  # a symbolic link stays, and its file is replaced
    draft = target.with_name(f".{target.name}.draft")
    try:
        draft.unlink(missing_ok=True)  # from a writer that was killed
        with draft.open("x+b") as file:
            if target.exists():
                _copy_permissions(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists() and target.stat().st_nlink > 1:
            _replace_under_all_names(draft, target)
        else:
            _replace(draft, target)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def _copy_permissions(source: Path, target: Path) -> None:
    status = source.stat()
    with suppress(OSError, AttributeError):  # not every user may, and Windows has no owners
        os.chown(target, -1, status.st_gid)
        os.chown(target, status.st_uid, -1)
    with suppress(OSError):  # some file systems have no modes
        shutil.copymode(source, target)


def _replace(draft: Path, target: Path) -> None:
    for pause in _REPLACE_PAUSES:
        with suppress(PermissionError):  # Windows refuses while any reader has the file open
            draft.replace(target)
            return
        time.sleep(pause)
    draft.replace(target)


def _replace_under_all_names(draft: Path, target: Path) -> None:
    """Hard links share a file, so that one is rewritten. `target` is whole at every moment."""
    if shutil.disk_usage(target.parent).free < draft.stat().st_size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    shared = target.with_name(f".{target.name}.shared")
    shared.unlink(missing_ok=True)
    shared.hardlink_to(target)
    try:
        _replace(draft, target)
        shutil.copyfile(target, shared)
        _replace(shared, target)
    finally:
        shared.unlink(missing_ok=True)


def side_file(path: Path) -> Path:
    """Name the file where new vectors wait, so that `path` stays until a whole run replaces it."""
    return path.with_name(f".{path.name}.vectors").absolute()


@contextmanager
def only_writer(path: Path, patience: float = 0.0) -> Iterator[None]:
    """Hold the lock on `path`, whose folder is made. Wait up to `patience` seconds for it."""
    if path.is_dir():
        raise StoreError(f"{path} is a folder. Give a file name, such as {path / 'run.h5'}.")
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = locks.acquire(target, patience)
    except locks.BusyError as error:
        raise StoreError(
            f"Another process is writing {path}. Wait for it, or use another path. If none is "
            f"running, delete {error}."
        ) from error
    except OSError as error:
        raise _cannot_write(path, error) from error
    with lock:
        yield


def _cannot_write(path: Path, error: OSError) -> PCXError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "Free some space or choose another folder"
    elif isinstance(error, PermissionError):
        remedy = "Check the permissions and close any program that has the file open"
    else:
        remedy = "Choose another path"
    return StoreError(
        f"Cannot write {path}: {error.strerror or error}. {remedy}, then run again. Earlier "
        "results and finished work are kept."
    )
