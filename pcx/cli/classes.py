"""The option `--classes`: which model output each folder stands for."""

import unicodedata
from pathlib import Path
from typing import NamedTuple

from pcx.data.layouts import Split
from pcx.data.lists import read_table, whole_number
from pcx.data.opening import open_source
from pcx.errors import DataError


class ClassOption(NamedTuple):
    classes: list[int] | dict[str, int] | None
    names: list[str] | None = None


def parse_classes(text: str | None, folders: list[str] | None) -> ClassOption:
    """`3,5,8` in folder order, `cat=281,dog=207`, or a CSV file with folder and output columns."""
    if text is None:
        return ClassOption(None)
    items = [item.strip() for item in text.split(",")]
    if all(item.isdecimal() for item in items):
        if folders and len(items) != len(folders):
            raise DataError(f"--classes lists {len(items)} outputs for {len(folders)} folders.")
        return ClassOption([int(item) for item in items])
    pairs = [item.rpartition("=") for item in items]
    if all(name and number.strip().isdecimal() for name, _, number in pairs):
        return ClassOption({name.strip(): int(number) for name, _, number in pairs})
    if not Path(text).is_file():
        raise DataError(
            f"--classes takes outputs (3,5,8), pairs (cat=281,dog=207) or a CSV file, but there "
            f"is no file {text}."
        )
    if not folders:
        raise DataError("A --classes file maps folders, but the data has none. List the outputs.")
    return _read_table(Path(text), folders)


def classes_for(text: str | None, folder: Path) -> list[int] | dict[str, int] | None:
    names = text and open_source(Split(folder, "train"), None, lambda image: image).class_names
    return parse_classes(text, names or None).classes


def _read_table(path: Path, folders: list[str]) -> ClassOption:
    rows = read_table(path)
    width = len(rows[0][1]) if rows else 0
    cased = len({_key(name, False) for name in folders}) < len(folders)
    wanted = {_key(name, cased): name for name in folders}
    header = next(
        (_lower(c) for _, c in rows if "folder" in _lower(c) and sum(map(bool, c)) > 1), []
    )
    column = max(
        [header.index("folder")] if header else range(width),
        key=lambda i: len(wanted.keys() & {_key(cells[i], cased) for _, cells in rows}),
        default=0,
    )
    found: dict[str, tuple[int, list[str]]] = {}
    for line, cells in rows:
        folder = wanted.get(_key(cells[column], cased))
        if folder and found.setdefault(folder, (line, cells))[1] != cells:
            raise DataError(
                f"{path} has {folder} on lines {found[folder][0]} and {line}. Keep one."
            )
    if missing := [folder for folder in folders if folder not in found]:
        raise DataError(f"{path} has no row for the folder {missing[0]}. Add 'folder,output'.")
    table = [found[folder][1] for folder in folders]
    numeric = [
        i
        for i in range(width)
        if i != column and any(whole_number(r[i]) is not None for r in table)
    ]
    for word in ("output", "_index", "index"):
        numeric = [i for i in numeric if header and word in header[i].replace(" ", "_")] or numeric
    if len(numeric) != 1:
        raise DataError(
            f"{path} has {len(numeric)} columns of whole numbers. Head the column of folders "
            "'folder', and that of model outputs 'output'."
        )
    for line, cells in found.values():
        if whole_number(cells[numeric[0]]) is None:
            raise DataError(f"{path}, line {line}: {cells[numeric[0]]!r} is not an output number.")
    outputs = [whole_number(cells[numeric[0]]) or 0 for cells in table]
    if "name" not in header:
        return ClassOption(outputs)
    names = [
        cells[header.index("name")] or folder for cells, folder in zip(table, folders, strict=True)
    ]
    return ClassOption(outputs, names)


def _lower(cells: list[str]) -> list[str]:
    return [cell.lower() for cell in cells]


def _key(name: str, cased: bool) -> str:
    name = unicodedata.normalize("NFC", name)
    return name if cased else name.casefold()
