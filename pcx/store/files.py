"""Opening pcx's HDF5 files, and checking their format and their fingerprint."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from pcx.errors import MismatchError, StoreError
from pcx.store.checksums import CHECKSUMS
from pcx.support.files import replacing
from pcx.support.outputs import Kind

FORMAT_VERSION = 2
COLUMN_GROUPS = ("samples", "inputs", "outputs", "head", "depths")
STORE_GROUPS = (*COLUMN_GROUPS, "layers", CHECKSUMS)
_ATTRIBUTES = ("format", "format_version", "id", "fingerprint", "description")


@contextmanager
def reading(path: Path) -> Iterator[h5py.File]:
    if not path.is_file():
        raise StoreError(
            f"There is no file {path}. Check the path, or finish the run that writes it."
        )
    try:
        with _opened(path) as file:
            if str(file.attrs.get("format")) != "pcx":
                raise StoreError(f"{path} is an HDF5 file, but not one of pcx. Use another path.")
            require_version(int(file.attrs["format_version"]), path)
            yield file
    except (OSError, KeyError, json.JSONDecodeError) as error:
        raise StoreError(
            f"{path} is not a pcx file, or is damaged or cut short ({error}). Restore it, or "
            "make it again under another path."
        ) from error


def _opened(path: Path) -> h5py.File:
    try:
        # A finished file is replaced, never changed, so readers need no lock.
        return h5py.File(path, "r", locking=False)
    except OSError:
        # If the user has it open in this process, HDF5 wants the same flags as theirs.
        return h5py.File(path, "r")


def _is_pcx_file(path: Path) -> bool:
    try:
        with _opened(path) as file:
            return str(file.attrs.get("format")) == "pcx"
    except OSError:
        return False


PCX_FILE = Kind("a store or a run", _is_pcx_file)


def require_version(version: int, path: Path, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise StoreError(
            f"{path} has format version {version}, but this pcx reads up to {newest}. Upgrade pcx."
        )


@contextmanager
def writing(path: Path) -> Iterator[h5py.File]:
    with replacing(path) as stream:
        try:
            with h5py.File(stream, "w") as file:
                file.attrs.update(format="pcx", format_version=FORMAT_VERSION)
                yield file
        except SystemError as error:  # h5py goes on calling a stream that has failed
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, OSError):
                cause = cause.__cause__
            raise cause or error from None


def keep_additions(path: Path, target: h5py.File) -> None:
    """Carry over what the user has added to the store or run at `path`, if there is one."""
    if _is_pcx_file(path):
        with _opened(path) as file:
            copy_additions(file, target)


def copy_additions(source: h5py.File, target: h5py.File) -> None:
    """Copy the root's items and attributes that are not pcx's, unless `target` has its own."""
    for name in set(source) - {*target, *STORE_GROUPS, "run"}:
        link = source.get(name, getlink=True)
        if isinstance(link, h5py.HardLink):
            source.copy(name, target)
        else:  # following it could read another file
            target[name] = link
    for name in set(source.attrs) - {*target.attrs, *_ATTRIBUTES}:
        target.attrs[name] = source.attrs[name]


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
