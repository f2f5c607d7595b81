"""The labels of a list that are no classes: several at once, or real numbers."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from pcx.errors import DataError
from pcx.support.limits import MAX_CLASSES

Row = tuple[int, list[str]]  # a line's number, and its cells

_REAL = re.compile(r"[-+\N{MINUS SIGN}]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"\D?[1-9]\d{0,2}[.,]\d{3}")
_TRUTHS = {"true": "1", "false": "0"}


def is_real(cell: str) -> bool:
    return bool(_REAL.fullmatch(cell))


def is_value(cell: str) -> bool:
    return is_real(cell) or cell.lower() in _TRUTHS


def is_flag(cell: str) -> bool:
    return bool(re.fullmatch(r"[01]([.,]0+)?|true|false", cell, re.IGNORECASE))


def real_numbers(path: Path, rows: list[Row], separator: str) -> list[list[float]]:
    """Read cells that have a decimal point, or all a decimal comma."""
    marks: dict[str, tuple[int, str]] = {}  # the first cell with each
    decimal = {"," if separator == ";" else "."}  # what a mark means unless a cell tells
    for line, cells in rows:
        for cell in cells:
            if not is_value(cell):
                raise DataError(
                    f"{path}, line {line}: {cell!r} is not a number, as the others are. Correct "
                    "it, or remove the line."
                )
            for mark in {".", ","} & set(cell):
                marks.setdefault(mark, (line, cell))
                if not _MAYBE_THOUSANDS.fullmatch(cell):
                    decimal.add(mark)
    if len(marks) > 1 or not decimal >= set(marks):
        line, cell = max(marks.values())
        raise DataError(
            f"{path}, line {line}: {cell!r} is not a class number, and its mark may be a decimal "
            "one or part thousands. Save the numbers with one kind of decimal mark and no other."
        )
    return [[_number(cell) for cell in cells] for _, cells in rows]


def _number(cell: str) -> float:
    return float(_TRUTHS.get(cell.lower(), cell).replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def split_names(cell: str) -> list[str]:
    return [name.strip() for name in re.split(r"[|;]", cell) if name.strip()]


def are_joined(cells: set[str]) -> bool:
    """Whether cells list several names. A semicolon may also be part of one class's name."""
    if any("|" in cell for cell in cells):
        return True
    uses = Counter(name for cell in cells for name in set(split_names(cell)))
    return any(";" in cell for cell in cells) and max(uses.values(), default=0) > 1


def multi_hot(path: Path, cells: list[str]) -> tuple[list[Any], list[str] | None]:
    """Give a vector for each cell, and the sorted names. Numbers are the model's outputs."""
    present = [set(split_names(cell)) for cell in cells]
    names = sorted(set().union(*present))
    are_numbers = all(map(str.isdecimal, names))
    places = {name: int(name) if are_numbers else place for place, name in enumerate(names)}
    width = max(places.values(), default=0) + 1
    if width > MAX_CLASSES:
        raise DataError(f"{path} has {width:,} classes; the limit is {MAX_CLASSES:,}. Name them.")
    vectors = [[0.0] * width for _ in cells]
    for vector, some in zip(vectors, present, strict=True):
        for name in some:
            vector[places[name]] = 1.0
    return vectors, None if are_numbers else names
