"""The names of label numbers, from the files that lie near annotations."""

from collections.abc import Mapping
from pathlib import Path

from pcx.data.lists import read_numbered_names
from pcx.errors import DataError
from pcx.support.limits import MAX_CLASSES

_LEVELS = 3  # as far as from labels/train to the data set's root


def file_near(folder: Path, names: tuple[str, ...]) -> Path | None:
    """Find the nearest file with one of these names, in any case, in or just above a folder."""
    folder = folder.absolute()
    for place in [folder, *folder.parents][:_LEVELS]:
        for name in names:
            if found := min(place.glob(name, case_sensitive=False), default=None):
                return found
    return None


def by_number(names: Mapping[int, str], path: Path) -> list[str] | None:
    """List names under their numbers, with "" for those that are unused."""
    if not names:
        return None
    if min(names) < 0 or max(names) >= MAX_CLASSES:
        raise DataError(f"The classes of {path} must have numbers from 0 to {MAX_CLASSES - 1:,}.")
    return [names.get(number, "") for number in range(max(names) + 1)]


def read_names(path: Path) -> list[str] | None:
    """Read names that stand beside their numbers, or else one on a line."""
    numbered = read_numbered_names(path)
    names = dict(numbered)
    if len(names) < len(numbered):
        raise DataError(f"{path} gives a number to two classes. Keep one line for each.")
    if 254 not in names:
        names.pop(255, None)  # it marks the pixels to ignore
    return by_number(names, path)


def names_near(folder: Path, files: tuple[str, ...], first: int = 0) -> list[str] | None:
    """`first` is the number in a numbered file that stands for label 0."""
    path = file_near(folder, files)
    names = None if path is None else read_names(path)
    return names[first:] if names and not any(names[:first]) else names
