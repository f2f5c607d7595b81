"""The options `--classes` and `--class-names`: which output a label means, and its name."""

import os
import unicodedata
from pathlib import Path
from typing import NamedTuple

from pcx.data.layouts import Split
from pcx.data.lists import Row, read_table, whole_number
from pcx.data.opening import open_source
from pcx.errors import DataError


class ClassOption(NamedTuple):
    classes: list[int] | dict[str, int] | None
    names: list[str] | None = None


def parse_classes(text: str | None, folders: list[str] | None) -> ClassOption:
    """Read `3,5,8` in folder order, `cat=281,dog=207`, or a CSV file of folders and outputs."""
    if text is None:
        return ClassOption(None)
    items = [item.strip() for item in text.split(",")]
    if all(item.isdecimal() for item in items):
        if folders and len(items) != len(folders):
            raise DataError(f"--classes lists {len(items)} outputs for {len(folders)} folders.")
        return ClassOption([int(item) for item in items])
    pairs = [item.rpartition("=") for item in items]
    if all(name and number.strip().isdecimal() for name, _, number in pairs):
        outputs = {name.strip(): int(number) for name, _, number in pairs}
        if len(outputs) < len(pairs):
            raise DataError(f"--classes names a folder twice in {text}. Give each one output.")
        return ClassOption(outputs)
    if not Path(text).is_file():
        raise DataError(
            f"--classes takes outputs (3,5,8), pairs (cat=281,dog=207) or a CSV file, but there "
            f"is no file {text}."
        )
    if not folders:
        raise DataError(
            "A --classes file maps folders, but the data has none. List the outputs, or pairs "
            "such as cat=17."
        )
    return _read_table(Path(text), folders)


def parse_class_names(text: str | None) -> Path | list[str] | None:
    """Read `cat,dog`, or the path of a file of names."""
    if text is None or os.path.isfile(text):  # unlike pathlib, this takes a text of any length
        return None if text is None else Path(text)
    names = [name.strip() for name in text.split(",")]
    looks_like_a_file = len(names) == 1 and (Path(text).suffix or os.sep in text)
    if looks_like_a_file or not all(names):
        raise DataError(f"--class-names takes names (cat,dog) or a file, but there is no {text}.")
    return names


def classes_for(text: str | None, folder: Path) -> list[int] | dict[str, int] | None:
    """Read `--classes` for the class folders of the data set at `folder`."""
    names = None
    if text:
        names = open_source(Split(folder, "train"), None, lambda image: image).class_names
    return parse_classes(text, names).classes


def _read_table(path: Path, folders: list[str]) -> ClassOption:
    rows = read_table(path)
    header = _header(rows)
    folder_column, found = _rows_of_folders(path, rows, header, folders)
    table = [found[folder][1] for folder in folders]
    output_column = _output_column(path, table, header, folder_column)
    output_of = {}
    for folder, (line, cells) in found.items():
        output = whole_number(cells[output_column])
        if output is None:
            raise DataError(
                f"{path}, line {line}: {cells[output_column]!r} is not an output number."
            )
        output_of[folder] = output
    outputs = [output_of[folder] for folder in folders]
    if "name" not in header:
        return ClassOption(outputs)
    name_column = header.index("name")
    names = [cells[name_column] or folder for cells, folder in zip(table, folders, strict=True)]
    return ClassOption(outputs, names)


def _header(rows: list[Row]) -> list[str]:
    """Find the first row with "folder" and another heading, and return it in lower case."""
    for _, cells in rows:
        headings = [cell.lower() for cell in cells]
        if "folder" in headings and sum(map(bool, headings)) > 1:
            return headings
    return []


def _rows_of_folders(
    path: Path, rows: list[Row], header: list[str], folders: list[str]
) -> tuple[int, dict[str, Row]]:
    """Find the column that names the folders, and each folder's row."""
    case_matters = len({_key(name, False) for name in folders}) < len(folders)
    wanted = {_key(name, case_matters): name for name in folders}

    def folders_named(column: int) -> int:
        return len(wanted.keys() & {_key(cells[column], case_matters) for _, cells in rows})

    width = len(rows[0][1]) if rows else 0
    column = header.index("folder") if header else max(range(width), key=folders_named, default=0)
    if not header and sum(folders_named(i) == len(folders) for i in range(width)) > 1:
        raise DataError(f"Several columns of {path} could name the folders. Head one 'folder'.")
    found: dict[str, Row] = {}
    for line, cells in rows:
        folder = wanted.get(_key(cells[column], case_matters))
        if not folder:
            continue
        first_line, first_cells = found.setdefault(folder, (line, cells))
        if first_cells != cells:
            raise DataError(f"{path} has {folder} on lines {first_line} and {line}. Keep one.")
    if missing := [folder for folder in folders if folder not in found]:
        raise DataError(f"{path} has no row for the folder {missing[0]}. Add 'folder,output'.")
    return column, found


def _output_column(
    path: Path, table: list[list[str]], header: list[str], folder_column: int
) -> int:
    """Find the column of model outputs. Among several columns of numbers, headings decide."""
    numeric = [
        i
        for i in range(len(table[0]))
        if i != folder_column and any(whole_number(cells[i]) is not None for cells in table)
    ]
    if header:
        for word in ("output", "_index"):  # a bare "index" may count the rows
            headed = [i for i in numeric if word in header[i].replace(" ", "_")]
            numeric = headed or numeric
    if len(numeric) != 1:
        raise DataError(
            f"{path} has {len(numeric)} columns of whole numbers. Head the column of folders "
            "'folder', and that of model outputs 'output'."
        )
    return numeric[0]


def _key(name: str, case_matters: bool) -> str:
    name = unicodedata.normalize("NFC", name)
    return name if case_matters else name.casefold()
