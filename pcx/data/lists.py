"""Lists of labels and of class names, as spreadsheets save them."""

import io
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pandas as pd

from pcx.data import vectors
from pcx.data.images import SUFFIXES, ImageFiles, find_images
from pcx.data.vectors import Row
from pcx.errors import DataError

_FILE_HEADINGS = ("file", "file name", "filename", "path", "image", "image id", "id")
_TEXT_HEADINGS = ("text", "sentence", "review", "content")
_NUMBER_HEADINGS = ("label", "output", "index", "id", "class id", "number")
_LABEL_HEADINGS = ("label", "class", "class name", "category", "target", "y")
_NAME_HEADINGS = (
    "name",
    "names",
    "class name",
    "class names",
    "class",
    "classes",
    "label",
    "labels",
)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|\w+(/0)?[!?])")


def read_table(path: Path) -> list[Row]:
    """Read the rows of a UTF-8 table that are not empty, and pad them to the same width."""
    return _read_table(path)[0]


def _separator(lines: list[str]) -> str:
    """Choose the sign in most lines. If labels are joined by another, it follows the file."""

    def evidence(sign: str) -> tuple[int, int]:
        before = [line.partition(sign)[0].strip('" ') for line in lines if sign in line]
        return len(before), sum(map(_is_image, before))

    return max(";\t|,", key=evidence)


def _read_table(path: Path) -> tuple[list[Row], str]:
    try:
        text = unicodedata.normalize("NFC", path.read_text("utf-8-sig"))
        lines = text.splitlines() or [""]
        separator = _separator(lines[:1000])
        table = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            names=range(1 + max(line.count(separator) for line in lines)),
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {path}: {error}. Save it as CSV in UTF-8.") from error
    rows = [[cell.strip() for cell in cells] for cells in table.to_numpy()]
    for line, cells in enumerate(rows, 1):
        if any("\n" in cell and separator in cell for cell in cells):
            raise DataError(f"{path}, line {line}: a quotation mark takes in the next lines.")
    width = max((i + 1 for cells in rows for i, cell in enumerate(cells) if cell), default=0)
    return [(line, cells[:width]) for line, cells in enumerate(rows, 1) if any(cells)], separator


def whole_number(cell: str) -> int | None:
    """Read a cell as a whole number, or return None.

    Spreadsheets may write 217 as 217.0. But 1.000 could be one or a thousand, so it is not read.
    """
    match = re.fullmatch(r"(\d+)(?:[.,](?:0|00|0{4,}))?", cell)
    return int(match[1]) if match else None


def folded(text: str) -> str:
    """Return text in a form that ignores case, spacing and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().rstrip(".").split())


def _headings(cells: list[str]) -> list[str]:
    return [folded(cell.replace("_", " ")).rstrip(":") for cell in cells]


def is_label_list(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt") and not path.is_dir()


def label_list(path: Path, transform: Callable[..., Any]) -> ImageFiles:
    """Open the images of a table with a column of files and one of labels.

    Labels are the model's outputs, or names, which are numbered in sorted order as folders are.
    Several names in a cell, real numbers and several columns of numbers are floats.
    """
    rows, separator = _read_table(path)
    if rows and len(rows[0][1]) == 1:  # "FILE LABEL", as in ImageNet's lists
        rows = [(line, [*cells[0].rsplit(maxsplit=1), ""][:2]) for line, cells in rows]
    images = _ImageFinder(path.parent)
    file_column = _file_column(path, rows, images)
    entries = (cells[file_column] for _, cells in rows)
    first = next(i for i, entry in enumerate(entries) if images.find(entry) or _is_image(entry))
    columns = _label_columns(path, rows[:first], rows[first:], file_column)

    above = rows[first - 1][1] if first else []
    # Tables that were joined repeat their heading.
    rows = [(line, cells) for line, cells in rows[first:] if _headings(cells) != _headings(above)]
    seen = {cells[columns[0]] for _, cells in rows}
    is_sample = above and (above[columns[0]] in seen or _is_number(above[columns[0]]))
    are_joined = len(columns) == 1 and vectors.are_joined(seen)
    if is_sample and (len(columns) == 1 or _headings(above)[file_column] not in _FILE_HEADINGS):
        rows.insert(0, (rows[0][0] - 1, above))  # no heading, but a sample whose image is missing

    listed: dict[Path, Row] = {}  # each image's line and labels
    for line, cells in rows:
        entry, label = cells[file_column], [cells[column] for column in columns]
        found = images.find(entry)
        is_missing = not (all(label) or are_joined) or any(map(_SPREADSHEET_ERROR.fullmatch, label))
        if len(found) != 1 or is_missing:
            problem = "has no label" if len(found) == 1 else f"matches {len(found)} images"
            raise DataError(f"{path}, line {line}: {entry!r} {problem}. Correct or remove it.")
        first_line, first_label = listed.setdefault(found[0], (line, label))
        if first_label != label:
            raise DataError(f"{path} gives {entry} two labels, on lines {first_line} and {line}.")

    headings = [above[column] for column in columns] if above else []
    numbers, names = _labels(path, list(listed.values()), headings, separator, are_joined)
    inside = all(file.is_relative_to(path.parent) for file in listed)
    samples = list(zip(map(str, listed), numbers, strict=True))
    return ImageFiles(samples, transform, names, str(path.parent) if inside else None)


def _labels(
    path: Path, rows: list[Row], headings: list[str], separator: str, are_joined: bool
) -> tuple[list[Any], list[str] | None]:
    """Read the cells that hold labels, and name the classes or outputs if possible."""
    firsts = [(line, cells[0]) for line, cells in rows]
    if are_joined:
        parts = [(line, name) for line, cell in firsts for name in vectors.split_names(cell)]
        _warn_of_near_twins(path, parts)
        return vectors.multi_hot(path, [cell for _, cell in firsts])
    are_real = sum(vectors.is_real(cell) for _, cell in firsts) > len(rows) / 2
    is_single = len(rows[0][1]) == 1
    if is_single and not (are_real and any(map(_is_no_class_number, dict(firsts).values()))):
        return _numbered(path, firsts)
    numbers = vectors.real_numbers(path, rows, separator)
    names = headings if headings and all(headings) else None
    return [row[0] for row in numbers] if is_single else numbers, names


def _is_no_class_number(cell: str) -> bool:
    return vectors.is_real(cell) and _label_number(cell) is None


def text_list(path: Path) -> tuple[list[str], list[Any] | None]:
    """Read a table with a column headed "text", and perhaps one of labels."""
    rows = read_table(path)
    headings = [_headings(cells) for _, cells in rows[:10]]
    start = next((i for i, row in enumerate(headings) if {*row} & {*_TEXT_HEADINGS}), None)
    if start is None:
        raise DataError(f"No column of {path} is headed 'text'. Give it that heading.")
    heading = headings[start]
    rows = [(line, cells) for line, cells in rows[start:] if _headings(cells) != heading]
    text_column = next(heading.index(name) for name in _TEXT_HEADINGS if name in heading)
    label_column = next((heading.index(name) for name in _LABEL_HEADINGS if name in heading), None)
    named = max(place for place, name in enumerate(heading) if name)
    for line, cells in rows:
        if any(cells[named + 1 :]):
            raise DataError(
                f"{path}, line {line}: too many cells. Put the text in quotation marks."
            )
        if not cells[text_column] or (label_column is not None and not cells[label_column]):
            raise DataError(f"{path}, line {line}: the text or its label is missing.")
    texts = [cells[text_column] for _, cells in rows]
    if label_column is None:
        return texts, None
    numbers, names = _numbered(path, [(line, cells[label_column]) for line, cells in rows])
    return texts, list(numbers) if names is None else [names[number] for number in numbers]


class _FileEvidence(NamedTuple):
    """The signs that a column names images, the strongest first."""

    has_suffixes: bool
    has_heading: bool
    images_found: int


def _file_column(path: Path, rows: list[Row], images: "_ImageFinder") -> int:
    """Find the column that names the images.

    A number may be an image's name without its suffix, so whole names and headings win.
    """
    columns = []
    for cells in zip(*(cells for _, cells in rows[:200]), strict=True):
        found = {cell for cell in cells if images.find(cell)}
        has_heading = any(heading in _FILE_HEADINGS for heading in _headings(list(cells[:10])))
        has_suffixes = any(map(_is_image, found))
        columns.append(_FileEvidence(has_suffixes, has_heading and bool(found), len(found)))
    candidates = [column for column in columns if column.images_found]
    if not candidates:
        raise DataError(f"No column of {path} names images that lie in or below its folder.")
    best = max(candidates)
    rivals = columns.count(best) if best.has_heading else len(candidates)
    if rivals > 1 and not best.has_suffixes:
        raise DataError(f"Several columns of {path} could name the images. Head one 'file'.")
    return columns.index(best)


def _is_image(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in SUFFIXES


class _ImageFinder:
    """Finds an image by the end of its path, as Windows would: in any case, with either slash."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._by_name: dict[str, list[Path]] | None = None

    def find(self, cell: str) -> list[Path]:
        name = cell.replace("\\", "/")
        if _is_image(name) and len(name) < 1000 and (self.root / name).is_file():
            return [self.root / name]
        if self._by_name is None:
            self._by_name = defaultdict(list)
            for file in find_images(self.root):
                for key in {folded(file.name), folded(file.stem)}:
                    self._by_name[key].append(file)
        *folders, last = PurePosixPath(folded(name)).parts or [""]
        ending = "/".join(["", *folders])
        return [
            file
            for file in self._by_name.get(last, ())
            if f"/{folded(file.parent.as_posix())}".endswith(ending)
        ]


def _filled_columns(rows: list[Row]) -> list[int]:
    return [i for i in range(len(rows[0][1])) if any(cells[i] for _, cells in rows)]


def _label_columns(path: Path, above: list[Row], rows: list[Row], file_column: int) -> list[int]:
    filled = [i for i in _filled_columns(rows) if i != file_column]
    headings = _headings(above[-1][1]) if above else []
    for heading in _LABEL_HEADINGS:
        named = [i for i in filled if any(_headings(cells)[i] == heading for _, cells in above)]
        if len(filled) > 1 and len(named) == 1:
            is_point = heading == "y" and "x" in headings and _has_real_numbers(rows, named)
            return _number_columns(path, headings, rows, filled, file_column) if is_point else named
    if len(filled) == 1:
        return filled
    return _number_columns(path, headings, rows, filled, file_column)


def _has_real_numbers(rows: list[Row], columns: list[int]) -> bool:
    return any(_is_no_class_number(cells[i]) for _, cells in rows for i in columns)


def _number_columns(
    path: Path, headings: list[str], rows: list[Row], filled: list[int], file_column: int
) -> list[int]:
    """Choose the columns that each stand for an output, where nothing else could be meant."""
    rows = [(line, cells) for line, cells in rows if _headings(cells) != headings]

    def mostly(test: Callable[[str], bool], column: int) -> bool:
        return sum(test(cells[column]) or not cells[column] for _, cells in rows) > len(rows) / 2

    is_headed = bool(headings and headings[file_column])
    # A table's own row numbers come first, and have no heading.
    columns = [i for i in filled if not is_headed or headings[i] or i > file_column]
    numeric = [i for i in columns if mostly(vectors.is_value, i)]
    if is_headed:
        are_flags = len(numeric) > 1 and all(mostly(vectors.is_flag, i) for i in numeric)
        is_clear = all(headings[i] for i in numeric) and (are_flags or numeric == columns)
    else:
        is_clear = numeric == columns and all(_has_real_numbers(rows, [i]) for i in numeric)
    if not (numeric and is_clear):
        raise DataError(
            f"{path} has {len(filled)} columns besides the files. Head one 'label', or keep only "
            "a column of numbers for each output, and give each a heading."
        )
    return numeric


def _numbered(path: Path, labels: list[tuple[int, str]]) -> tuple[list[int], list[str] | None]:
    """Return each label's number, and the class names if the labels are names."""
    numbers = [_label_number(label) for _, label in labels]
    if None not in numbers:
        return [number for number in numbers if number is not None], None
    if sum(_is_number(label) for _, label in labels) > len(labels) / 2:
        line, label = labels[numbers.index(None)]
        raise DataError(f"{path}, line {line}: {label!r} is not a class number, as the others are.")
    names = sorted({label for _, label in labels})
    _warn_of_near_twins(path, labels)
    number = {name: place for place, name in enumerate(names)}
    return [number[label] for _, label in labels], names


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]+", cell))


def _label_number(cell: str) -> int | None:
    if cell.startswith("-"):
        return -1 if whole_number(cell[1:]) == 1 else None
    return whole_number(cell.removeprefix("+"))


def _warn_of_near_twins(path: Path, labels: list[tuple[int, str]]) -> None:
    """Single letters differ in case on purpose, but words more often by mistake."""
    spellings: dict[str, str] = {}
    for line, label in labels:
        first = spellings.setdefault(folded(label), label)
        if first != label and len(label) > 1:
            warnings.warn(
                f"{path}, line {line}: {label!r} and {first!r} are read as two classes. If they "
                "are one, spell them alike.",
                stacklevel=2,
            )
            return


def read_class_names(path: Path) -> list[str]:
    """Read class names, which stand one on a line in the labels' order, or beside their numbers."""
    numbered = read_numbered_names(path)
    numbers = [number for number, _ in numbered]
    start = min(numbers[0], 1)
    if numbers != list(range(start, start + len(numbers))):
        raise DataError(f"The classes of {path} must be numbered from 0 or 1, each number once.")
    return [name for _, name in numbered]


def read_numbered_names(path: Path) -> list[tuple[int, str]]:
    """Read class names with the numbers beside them, in order. Without any, they count from 0."""
    headings, rows = _split_off_headings(read_table(path))
    if not rows:
        raise DataError(f"{path} holds no class names. Put one on each line.")
    if numbered_lines := _split_off_numbers(path, rows):
        headings, rows = [], numbered_lines
    filled = _filled_columns(rows)
    counts = {i: sum(whole_number(cells[i]) is not None for _, cells in rows) for i in filled}
    numeric = [i for i in filled if counts[i] > len(rows) / 2]
    texts = [i for i in filled if i not in numeric] or filled
    numbered = list(enumerate(rows))
    if len(filled) > 1 and numeric:
        headed = _headed(headings, numeric, _NUMBER_HEADINGS)
        if len(numeric) > 1 and not headed:
            raise DataError(
                f"{path} has several columns of numbers. Head that of the labels 'label'."
            )
        column = (headed or numeric)[0]
        # Without known headings, the first row may hold unknown ones.
        for line, cells in rows if headings else rows[1:]:
            has_name = any(cells[i] for i in texts)
            if has_name and whole_number(cells[column]) is None and _headings(cells) != headings:
                raise DataError(f"{path}, line {line}: {cells[column]!r} is not a class number.")
        numbered = _in_numbered_order(rows, column)
    # A name may hold commas, so all text belongs to it unless headings tell the columns apart.
    named = _headed(headings, texts, _NAME_HEADINGS)
    has_several_headings = sum(map(bool, headings)) > 1
    columns = named[:1] if named and has_several_headings else texts
    return [(n, ", ".join(cells[i] for i in columns if cells[i])) for n, (_, cells) in numbered]


def _split_off_numbers(path: Path, rows: list[Row]) -> list[Row] | None:
    """Split lines such as "3 dress", unless the numbers belong to the names, as in "3 stars"."""
    matches = [re.fullmatch(r"(\d+)([:.]?) +(.+)", cells[0]) for _, cells in rows]
    parts = [match.groups() for match in matches if match]
    if len(parts) < len(rows):
        return None
    numbers, marks, names = zip(*parts, strict=True)
    counted = sorted(map(int, numbers))
    if not all(marks):
        is_numbering = counted in (list(range(len(rows))), list(range(1, len(rows) + 1)))
        units = {name.removesuffix("s") for name in names}
        if not is_numbering or len(units) <= (len(names) + 1) // 2:
            return None
        if counted[0] == 1:
            warnings.warn(
                f"{path}: {rows[0][1][0]!r} is read as a number and the name {names[0]!r}. To keep "
                "or drop the numbers for sure, write each line as LABEL,NAME.",
                stacklevel=2,
            )
    return [
        (line, [number, name, *cells[1:]])
        for (line, cells), number, name in zip(rows, numbers, names, strict=True)
    ]


def _split_off_headings(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Return the headings of a table of class names, if it has any, and the rows below them."""
    for place, (line, cells) in enumerate(rows[:5]):
        headings = _headings(cells)
        if len(cells) > 1 and any(whole_number(cell) is not None for cell in cells):
            break  # the classes have begun, and one may be called "label"
        stands_out = place == 0 or sum(map(bool, cells)) > 1 or line > rows[place - 1][0] + 1
        is_below_title = place == 1 and " " in rows[0][1][0]
        has_heading = any(heading in _NAME_HEADINGS for heading in headings)
        if has_heading and (stands_out or is_below_title):
            return headings, rows[place + 1 :]
    return [], rows


def _headed(headings: list[str], columns: list[int], words: tuple[str, ...]) -> list[int]:
    """Select the columns whose heading is one of `words`, in the order of the words."""
    return [i for word in words for i in columns if headings[i : i + 1] == [word]]


def _in_numbered_order(rows: list[Row], column: int) -> list[tuple[int, Row]]:
    numbered = []
    for line, cells in rows:
        number = whole_number(cells[column])
        if number is not None:
            numbered.append((number, (line, cells)))
    return sorted(numbered)
