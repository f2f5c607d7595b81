"""One writer at a time for each file, with no lock file left behind."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)


class BusyError(Exception):
    """Another writer holds the lock. The argument is the lock's file."""


def acquire(path: Path, patience: float) -> ExitStack:
    """Lock `path` until the returned stack is closed. Wait up to `patience` seconds for it."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return _acquire_now(path)
        except BusyError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.05)


def _acquire_now(path: Path) -> ExitStack:
    stack = ExitStack()
    try:
        stack.enter_context(_system_lock(path.with_name(f".{path.name}.lock")))
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        stack.enter_context(_marker_lock(path.with_name(f".{path.name}.busy")))
    return stack


@contextmanager
def _system_lock(file: Path) -> Iterator[None]:
    """The system releases this lock when the process ends, however it ends."""
    descriptor, owner = _locked_descriptor(file), os.getpid()
    try:
        yield
    finally:
        if sys.platform == "win32":  # which deletes only a file that nobody has open
            os.close(descriptor)
            _remove(file, owner)
        else:  # deleted while it is held, so that nobody else can be holding it
            _remove(file, owner)
            os.close(descriptor)


def _locked_descriptor(file: Path) -> int:
    while True:
        with ExitStack() as stack:
            descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, descriptor)
            _lock(descriptor, file)
            # The last holder may have deleted this file since it was opened. Then it locks nothing.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), file.stat()):
                    stack.pop_all()
                    return descriptor


def _lock(descriptor: int, file: Path) -> None:
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError) as error:
        raise BusyError(file) from error
    except OSError:
        file.unlink(missing_ok=True)
        raise


@contextmanager
def _marker_lock(file: Path) -> Iterator[None]:
    """For file systems without locks. A process that is killed leaves the marker behind."""
    owner = os.getpid()
    try:
        file.touch(exist_ok=False)
    except FileExistsError as error:
        raise BusyError(file) from error
    try:
        yield
    finally:
        _remove(file, owner)


def _remove(file: Path, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked worker
        with suppress(OSError):
            file.unlink()
