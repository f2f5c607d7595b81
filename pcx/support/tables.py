"""Tables for spreadsheets and papers."""

import codecs
import csv
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pcx.support.outputs import Kind, head_of, output, tail_of

if TYPE_CHECKING:
    import pandas as pd

_SCORE = re.compile(  # the columns of `explanation_benchmark`
    r"accuracy|completeness|deletion|object_iou|part_iou(:.*)?|perturbation"
    r"|(pointing|perturbation|jpeg|misalignment|randomised)_\S+"
)


def table_kind(name: str, fits: Callable[[list[str]], bool]) -> Kind:
    """A kind of table, which is told by its columns. One with a further column is the user's."""
    return Kind(name, lambda path: fits(_columns_in(path)))


def _with_columns(always: str, perhaps: str) -> Callable[[list[str]], bool]:
    needed, allowed = set(always.split()), {*always.split(), *perhaps.split()}
    return lambda found: needed <= set(found) <= allowed


def _are_ood_scores(columns: list[str]) -> bool:
    if columns[:2] != ["model", "detector"]:
        return False
    if columns[-2:] == ["mean", "95% interval"]:  # the columns between are the user's OOD sets
        return True
    metrics = [name.removesuffix("_low") for name in columns if name.endswith("_low")]
    with_intervals = [metric + end for metric in metrics for end in ("", "_low", "_high")]
    return "auroc" in metrics and columns[2:] == ["ood_set", *with_intervals]


def _are_method_scores(columns: list[str]) -> bool:
    scores = columns[1:]
    return columns[:1] == ["method"] and bool(scores) and all(map(_SCORE.fullmatch, scores))


def _are_sample_scores(columns: list[str]) -> bool:
    scores = [name for name in columns[4:] if name != "file"]
    starts_right = columns[:4] == ["method", "index", "label", "prediction"]
    return starts_right and all(map(_SCORE.fullmatch, scores))


_are_predictions = _with_columns(
    always="index outlier_score is_outlier",
    perhaps="file label class_name confidence p_error outside_output prototype prototype_name "
    "mark log_likelihood p_value reason calibration target value x1 y1 x2 y2",
)
_are_audited_samples = _with_columns(
    always="index p_value finding suggested",
    perhaps="file label class_name predicted prototype prototype_name mark is_outlier "
    "p_label_error is_label_error duplicate_of sample_name new_label target value x1 y1 x2 y2",
)
_are_prototype_scores = _with_columns(
    always="composite layer sparseness",
    perhaps="faithfulness stability coverage outlier_detection",
)


def _are_benchmark_scores(columns: list[str]) -> bool:
    """The table of one benchmark may replace that of another."""
    return _are_ood_scores(columns) or _are_prototype_scores(columns) or _are_method_scores(columns)


PREDICTIONS = table_kind("a table of predictions", _are_predictions)
AUDITED_SAMPLES = table_kind("an audit's table", _are_audited_samples)
EVALUATED_SAMPLES = table_kind("a table of samples", _are_sample_scores)
OOD_SCORES = table_kind("a table of detectors", _are_benchmark_scores)
PROTOTYPE_SCORES = table_kind("a table of prototypes", _are_benchmark_scores)
EXPLANATION_SCORES = table_kind("a table of methods", _are_benchmark_scores)


def _columns_in(path: Path) -> list[str]:
    """The header of a file that holds one table as pcx writes it, and nothing else."""
    head = head_of(path)
    lines = head.decode("utf-8-sig", "replace").splitlines() or [""]
    if head.startswith(codecs.BOM_UTF8):
        cells = next(csv.reader(lines))
    elif all(line.startswith("|") for line in lines):
        cells = lines[0].strip().strip("|").split("|")
    elif head.startswith(rb"\begin{tabular}") and _ends_with_its_table(path) and len(lines) > 2:
        cells = lines[2].split("&")
    else:
        cells = []
    return [cell.replace("\\", "").strip() for cell in cells]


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
