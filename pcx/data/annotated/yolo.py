"""YOLO's text files: a line for each object, with its class and its place in shares."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pcx.data.annotated.boxes import BoxTable
from pcx.data.annotated.data_yaml import YAML_NAMES, DataYaml
from pcx.data.annotated.names import file_near, read_names
from pcx.errors import DataError
from pcx.support.limits import MAX_CLASSES

_FORM = "Write each object as CLASS X_CENTRE Y_CENTRE WIDTH HEIGHT, with spaces between."
_OVERHANG = 0.5  # a box may reach beyond its image


def read_yolo(files: Mapping[int, Path], count: int, config: DataYaml | None = None) -> BoxTable:
    """Read the files of some of `count` images. The others show no object."""
    folder = next(iter(files.values())).parent
    near = None if config else file_near(folder, (*YAML_NAMES, "classes.txt"))
    if near and near.suffix.lower() != ".txt":
        config = DataYaml.read(near)
    names = config.names if config else read_names(near) if near else None
    has_keypoints = config is not None and config.has_keypoints
    rows: list[tuple[float, ...]] = []
    spans = np.zeros((count, 2), int)
    for index, file in files.items():
        start = len(rows)
        rows += _read_file(file, len(names) if names else MAX_CLASSES, has_keypoints)
        spans[index] = start, len(rows)
    return BoxTable(folder, np.array(rows, float).reshape(-1, 6), spans, None, names)


def _read_file(file: Path, n_classes: int, has_keypoints: bool) -> list[tuple[float, ...]]:
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {file}: {error}. Save it as text in UTF-8.") from error
    rows = []
    for number, line in enumerate(lines, 1):
        if cells := line.replace(",", ".").split():
            try:
                rows.append(_row(cells[:5] if has_keypoints else cells, n_classes))
            except DataError as error:
                raise DataError(f"{file}, line {number}: {line.strip()!r:.80} {error}") from None
    return rows


def _row(cells: list[str], n_classes: int) -> tuple[float, ...]:
    try:
        label, *values = map(float, cells)
    except ValueError:
        raise DataError(f"holds something other than numbers. {_FORM}") from None
    if len(values) < 4:
        raise DataError(f"has too few numbers. {_FORM}")
    if not (label.is_integer() and 0 <= label < n_classes):
        raise DataError(
            f"does not begin with a class from 0 to {n_classes - 1:,}. Correct it, or the list "
            "of class names."
        )
    if len(values) % 2:
        values.pop()  # a confidence
    if not all(-_OVERHANG <= value <= 1 + _OVERHANG for value in values):
        raise DataError(
            "is not in shares from 0 to 1. Divide pixels by the image's width and height."
        )
    if len(values) > 4:  # a polygon
        xs, ys = values[::2], values[1::2]
        return min(xs), min(ys), max(xs), max(ys), label, 0
    x, y, width, height = values
    if width < 0 or height < 0:
        raise DataError(f"has a negative width or height. {_FORM}")
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2, label, 0
