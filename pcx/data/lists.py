"""Lists of labels and of class names, as spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from pcx.data.images import SUFFIXES, ImageFiles, find_images
from pcx.errors import DataError

Row = tuple[int, list[str]]  # a line's number, and its cells

_FILE_HEADS = ("file", "file name", "filename", "path", "image", "image id", "id")
_NUMBER_HEADS = ("label", "output", "index", "id", "class id", "number")
_LABEL_HEADS = ("label", "class", "class name", "category", "target", "y")
_NAME_HEADS = ("name", "names", "class name", "class names", "class", "classes", "label", "labels")


def read_table(path: Path) -> list[Row]:
    """The rows of a UTF-8 table that are not empty, all as wide as the widest."""
    try:
        text = path.read_text("utf-8-sig")
        lines = text.splitlines()
        delimiter = max(";\t|,", key=lambda mark: sum(mark in line for line in lines[:1000]))
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except (OSError, UnicodeError, csv.Error) as error:
        raise DataError(f"Cannot read {path}: {error}. Save it as CSV in UTF-8.") from error
    width = max((len(cells) for _, cells in rows), default=0)
    return [(line, cells + [""] * (width - len(cells))) for line, cells in rows if any(cells)]


def whole_number(cell: str) -> int | None:
    """Spreadsheets may write 217 as 217.0. Whether 1.000 is one or a thousand is unclear."""
    match = re.fullmatch(r"(\d+)(?:[.,](?:0|00|0{4,}))?", cell)
    return int(match[1]) if match else None


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().rstrip(".").split())


def _heads(cells: list[str]) -> list[str]:
    return [folded(cell.replace("_", " ")).rstrip(":") for cell in cells]


def is_label_list(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt") and not path.is_dir()


def label_list(path: Path, transform: Callable[..., Any]) -> ImageFiles:
    """The images of a table with a column of files and one of labels.

    Labels are the model's outputs, or names, which are numbered in sorted order as folders are.
    """
    rows, images = read_table(path), _Images(path.parent)
    if rows and len(rows[0][1]) == 1:  # "FILE LABEL", as in ImageNet's lists
        rows = [(line, [*cells[0].rsplit(maxsplit=1), ""][:2]) for line, cells in rows]
    files = _file_column(path, rows, images)
    first = next(
        i for i, (_, c) in enumerate(rows) if images.called(c[files]) or _is_image(c[files])
    )
    labels = _label_column(path, rows[:first], rows[first:], files)
    above = rows[first - 1][1] if first else []
    rows = [row for row in rows[first:] if _heads(row[1]) != _heads(above)]  # of joined tables
    if above and above[labels] in {cells[labels] for _, cells in rows}:
        rows.insert(0, (rows[0][0] - 1, above))  # no heading, but a sample whose image is missing
    listed: dict[Path, Row] = {}
    for line, cells in rows:
        found, label = images.called(cells[files]), cells[labels]
        if len(found) != 1 or not label or re.fullmatch(r"#(N/A|NV|\w+(/0)?[!?])", label):
            problem = "has no label" if len(found) == 1 else f"matches {len(found)} images"
            raise DataError(
                f"{path}, line {line}: {cells[files]!r} {problem}. Correct or remove it."
            )
        earlier, (other,) = listed.setdefault(found[0], (line, [label]))
        if folded(other) != folded(label):
            raise DataError(
                f"{path} gives {cells[files]} two labels, on lines {earlier} and {line}."
            )
    numbers, names = _numbered(path, [(line, label) for line, (label,) in listed.values()])
    inside = all(file.is_relative_to(path.parent) for file in listed)
    samples = list(zip(map(str, listed), numbers, strict=True))
    return ImageFiles(samples, transform, names, str(path.parent) if inside else None)


def _file_column(path: Path, rows: list[Row], images: "_Images") -> int:
    """A number may be an image's name without suffix, so whole names and headings win."""
    merits = []
    for column in zip(*(cells for _, cells in rows[:200]), strict=True):
        found = [cell for cell in column if images.called(cell)]
        headed = bool(found) and bool({*_heads(list(column[:10]))} & {*_FILE_HEADS})
        merits.append((any(map(_is_image, found)), headed, len(set(found))))
    if not merits or not max(merits)[2]:
        raise DataError(f"No column of {path} names images that lie in or below its folder.")
    best = [i for i, merit in enumerate(merits) if merit == max(merits)]
    rivals = sum(merit[:2] == (False, False) and merit[2] > 0 for merit in merits)
    if (len(best) > 1 and not max(merits)[0]) or (not any(max(merits)[:2]) and rivals > 1):
        raise DataError(f"Several columns of {path} could name the images. Head one 'file'.")
    return best[0]


def _is_image(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in SUFFIXES


class _Images:
    """Finds an image by the end of its path, as Windows would: in any case, with either slash."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._by_name: dict[str, list[Path]] | None = None

    def called(self, cell: str) -> list[Path]:
        name = cell.replace("\\", "/")
        if _is_image(name) and len(name) < 1000 and (self.root / name).is_file():
            return [self.root / name]
        if self._by_name is None:
            self._by_name = defaultdict(list)
            for file in find_images(self.root):
                for key in {folded(file.name), folded(file.stem)}:
                    self._by_name[key].append(file)
        *folders, last = PurePosixPath(folded(name)).parts or [""]
        return [
            file
            for file in self._by_name.get(last, ())
            if f"/{folded(file.parent.as_posix())}".endswith(
                "/".join(["", *folders]) * bool(folders)
            )
        ]


def _label_column(path: Path, above: list[Row], rows: list[Row], files: int) -> int:
    filled = [i for i in range(len(rows[0][1])) if i != files and any(c[i] for _, c in rows)]
    for head in _LABEL_HEADS:
        named = [i for i in filled if any(_heads(cells)[i] == head for _, cells in above)]
        if len(filled) > 1 and len(named) == 1:
            return named[0]
    if len(filled) != 1:
        raise DataError(f"{path} has {len(filled)} columns besides the files. Head one 'label'.")
    return filled[0]


def _numbered(path: Path, labels: list[tuple[int, str]]) -> tuple[list[int], list[str] | None]:
    numbers: list[Any] = [whole_number(label) for _, label in labels]
    if None not in numbers:
        return numbers, None
    if sum(bool(re.fullmatch(r"[-+\d.,]+", label)) for _, label in labels) > len(labels) / 2:
        line, label = labels[numbers.index(None)]
        raise DataError(f"{path}, line {line}: {label!r} is not a class number, as the others are.")
    spellings = {
        folded(name): name for name, _ in Counter(x for _, x in labels).most_common()[::-1]
    }
    names = sorted(unicodedata.normalize("NFC", name) for name in spellings.values())
    number = {folded(name): place for place, name in enumerate(names)}
    return [number[folded(label)] for _, label in labels], names


def read_class_names(path: Path) -> list[str]:
    """A name on each line, in the order of the labels, or each beside its number."""
    rows = read_table(path)
    heading = next((i for i, (_, c) in enumerate(rows[:5]) if set(_heads(c)) & {*_NAME_HEADS}), -1)
    heads, rows = _heads(rows[heading][1]) if heading >= 0 else [], rows[heading + 1 :]
    if not rows:
        raise DataError(f"{path} holds no class names. Put one on each line.")
    if all(re.fullmatch(r"\d+[:.]? .+", cells[0]) for _, cells in rows):  # "3 dress"
        parted = (
            (line, re.split(r"[:.]? +", cells[0], maxsplit=1) + cells[1:]) for line, cells in rows
        )
        heads, rows = [], list(parted)
    filled = [i for i in range(len(rows[0][1])) if any(cells[i] for _, cells in rows)]
    counts = {i: sum(whole_number(cells[i]) is not None for _, cells in rows) for i in filled}
    numeric = [i for i in filled if counts[i] > len(rows) / 2]
    texts = [i for i in filled if i not in numeric] or filled
    if len(filled) > 1 and numeric:
        headed = _headed(heads, numeric, _NUMBER_HEADS)
        if len(numeric) > 1 and not headed:
            raise DataError(
                f"{path} has several columns of numbers. Head that of the labels 'label'."
            )
        column = (headed or numeric)[0]
        for place, (line, cells) in enumerate(rows):
            has_name = any(cells[i] for i in texts) and (place or heads)  # or an unknown heading
            if has_name and whole_number(cells[column]) is None and _heads(cells) != heads:
                raise DataError(f"{path}, line {line}: {cells[column]!r} is not a class number.")
        rows = _in_numbered_order(path, rows, column)
    named = _headed(heads, texts, _NAME_HEADS)
    columns = named[:1] if sum(map(bool, heads)) > 1 and named else texts  # a name may hold commas
    return [", ".join(filter(None, (cells[i] for i in columns))) for _, cells in rows]


def _headed(heads: list[str], columns: list[int], words: tuple[str, ...]) -> list[int]:
    return [i for word in words for i in columns if heads[i : i + 1] == [word]]


def _in_numbered_order(path: Path, rows: list[Row], column: int) -> list[Row]:
    numbered = sorted((n, row) for row in rows if (n := whole_number(row[1][column])) is not None)
    if [n - min(numbered[0][0], 1) for n, _ in numbered] != list(range(len(numbered))):
        raise DataError(f"The classes of {path} must be numbered from 0 or 1, each number once.")
    return [row for _, row in numbered]
