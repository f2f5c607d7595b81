"""Tables for spreadsheets and papers."""

import re
from pathlib import Path

import pandas as pd

from pcx.support.files import replacing


def write_csv(frame: pd.DataFrame, path: str | Path) -> None:
    """Write a CSV file. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def as_text(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
        return f"'{cell}" if is_formula else cell

    text = frame.select_dtypes(exclude=["number", "bool"])
    table = frame.assign(**{str(name): text[name].map(as_text) for name in text})
    table = table.rename(columns=as_text)
    with replacing(Path(path)) as file:
        file.write(table.to_csv(index=False).encode("utf-8-sig", "backslashreplace"))


def as_markdown(frame: pd.DataFrame) -> str:
    def escape(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        one_line = " ".join(cell.split())
        return re.sub(r"([\\|<*`\[])", r"\\\1", one_line)

    return frame.map(escape).rename(columns=escape).to_markdown(index=False, floatfmt=".2f")


def as_latex(frame: pd.DataFrame) -> str:
    return frame.to_latex(index=False, float_format="%.2f", escape=True)


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Write a table as Markdown, LaTeX or CSV, according to the file's suffix."""
    convert = {".md": as_markdown, ".tex": as_latex}.get(path.suffix.lower())
    if convert is None:
        write_csv(frame, path)
        return
    with replacing(path) as file:
        file.write(f"{convert(frame)}\n".encode())
