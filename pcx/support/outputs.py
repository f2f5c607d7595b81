"""The guard of all writers: an output replaces only an earlier output of the same kind."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from pcx.errors import StoreError
from pcx.support.files import PATIENCE, only_writer, replacing

_SEARCHED_BYTES = 65_536


class Kind(NamedTuple):
    """A kind of output: its name in messages, and how to tell one by its content."""

    name: str
    recognises: Callable[[Path], bool]


def require_replaceable(path: Path, kind: Kind, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse `path` unless it is new, empty, or an earlier output of this kind that is no input."""
    if path.is_dir():
        raise StoreError(f"{path} is a folder. Give a file name.")
    for folder in path.parents:
        if folder.is_file():
            raise StoreError(f"Cannot write {path}: {folder} is a file. Choose another folder.")
    if not path.exists():
        return
    if any(given and given.exists() and given.samefile(path) for given in inputs):
        raise StoreError(f"That would overwrite the input {path}. Choose another name.")
    if not os.access(path, os.R_OK | os.W_OK):
        raise StoreError(f"{path} is protected. Choose another name, or change its permissions.")
    if not path.is_file() or (holds_something(path) and not kind.recognises(path)):
        raise StoreError(
            f"{path} exists, and pcx does not recognise it as {kind.name} that it wrote, so it is "
            "left as it is. Choose another name, or delete the file."
        )


@contextmanager
def output(path: Path, kind: Kind) -> Iterator[IO[bytes]]:
    """Open an output of this kind. It takes the place of an earlier one once it is whole."""
    require_replaceable(path, kind)
    with only_writer(path, PATIENCE), replacing(path) as file:
        yield file


def holds_something(path: Path) -> bool:
    """An empty file, as from `mktemp`, has nothing to lose."""
    return path.exists() and path.stat().st_size > 0


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SEARCHED_BYTES)


def tail_of(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _SEARCHED_BYTES))
        return file.read()
