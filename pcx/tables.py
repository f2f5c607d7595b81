"""Tables that go to, and come from, spreadsheets."""

import csv
import io
import re
from pathlib import Path

import pandas as pd

from pcx.errors import DataError
from pcx.store.files import replacing


def write_csv(frame: pd.DataFrame, path: str | Path) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
        return f"'{cell}" if is_formula else cell

    text = frame.select_dtypes(exclude=["number", "bool"])
    table = frame.assign(**{str(name): text[name].map(as_text) for name in text})
    with replacing(Path(path)) as file:
        file.write(table.to_csv(index=False).encode("utf-8-sig", "backslashreplace"))


def as_markdown(frame: pd.DataFrame) -> str:
    def escape(cell: object) -> object:
        return (
            re.sub(r"([\\|<*`\[])", r"\\\1", " ".join(cell.split()))
            if isinstance(cell, str)
            else cell
        )

    return frame.map(escape).rename(columns=escape).to_markdown(index=False, floatfmt=".2f")


def as_latex(frame: pd.DataFrame) -> str:
    return frame.to_latex(index=False, float_format="%.2f", escape=True)


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """As Markdown, LaTeX or CSV, by the file's suffix."""
    if (convert := {".md": as_markdown, ".tex": as_latex}.get(path.suffix.lower())) is None:
        return write_csv(frame, path)
    with replacing(path) as file:
        file.write(f"{convert(frame)}\n".encode())


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """The rows of a small UTF-8 table that are not empty, each with its line number."""
    try:
        text = path.read_text("utf-8-sig")
        delimiter = max(",;\t|", key=lambda mark: sum(mark in line for line in text.splitlines()))
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        stripped = ((rows.line_num, [cell.strip() for cell in row]) for row in rows)
        return [(line, cells) for line, cells in stripped if any(cells)]
    except (OSError, UnicodeError, csv.Error) as error:
        raise DataError(f"Cannot read {path}: {error}. Save it as CSV in UTF-8.") from error
