"""Tables for spreadsheets and papers."""

import codecs
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pcx.support.outputs import Kind, head_of, output, tail_of

if TYPE_CHECKING:
    import pandas as pd


def table_kind(name: str, fits: Callable[[set[str]], bool]) -> Kind:
    """A kind of table, which is told by its columns."""
    return Kind(name, lambda path: fits(_columns_in(path)))


def _with_columns(name: str, *columns: str) -> Kind:
    return table_kind(name, lambda found: found.issuperset(columns))


PREDICTIONS = _with_columns("a table of predictions", "index", "outlier_score", "is_outlier")
AUDITED_SAMPLES = _with_columns("an audit's table", "index", "p_value", "finding", "suggested")
EVALUATED_SAMPLES = _with_columns("a table of samples", "method", "index", "label", "prediction")
PROTOTYPE_SCORES = _with_columns("a table of prototypes", "composite", "layer", "sparseness")
OOD_SCORES = table_kind(
    "a table of detectors",
    lambda found: {"model", "detector"} <= found and bool({"auroc_low", "95% interval"} & found),
)


def _columns_in(path: Path) -> set[str]:
    """The header of a file that holds one table as pcx writes it, and nothing else."""
    head = head_of(path)
    lines = head.decode("utf-8-sig", "replace").splitlines() or [""]
    if head.startswith(codecs.BOM_UTF8):
        cells = lines[0].split(",")
    elif all(line.startswith("|") for line in lines):
        cells = lines[0].split("|")
    elif head.startswith(rb"\begin{tabular}") and _ends_with_its_table(path) and len(lines) > 2:
        cells = lines[2].split("&")
    else:
        cells = []
    return {cell.replace("\\", "").strip() for cell in cells} - {""}


def _ends_with_its_table(path: Path) -> bool:
    _, end, rest = tail_of(path).partition(rb"\end{tabular}")
    return bool(end) and not rest.strip()


def write_csv(frame: "pd.DataFrame", path: str | Path, kind: Kind) -> None:
    """Write a CSV file. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def as_text(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
        return f"'{cell}" if is_formula else cell

    text = frame.select_dtypes(exclude=["number", "bool"])
    table = frame.assign(**{str(name): text[name].map(as_text) for name in text})
    table = table.rename(columns=as_text)
    with output(Path(path), kind) as file:
        file.write(table.to_csv(index=False).encode("utf-8-sig", "backslashreplace"))


def as_markdown(frame: "pd.DataFrame") -> str:
    def escape(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        one_line = " ".join(cell.split())
        return re.sub(r"([\\|<*`\[])", r"\\\1", one_line)

    return frame.map(escape).rename(columns=escape).to_markdown(index=False, floatfmt=".2f")


def as_latex(frame: "pd.DataFrame") -> str:
    return frame.to_latex(index=False, float_format="%.2f", escape=True)


def write_table(frame: "pd.DataFrame", path: Path, kind: Kind) -> None:
    """Write a table as Markdown, LaTeX or CSV, according to the file's suffix."""
    convert = {".md": as_markdown, ".tex": as_latex}.get(path.suffix.lower())
    if convert is None:
        write_csv(frame, path, kind)
        return
    with output(path, kind) as file:
        file.write(f"{convert(frame)}\n".encode())
