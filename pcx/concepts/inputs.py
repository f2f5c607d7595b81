"""The one input that a user means: given as it is, or by a row or a name that pcx has shown."""

from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pcx.concepts.explorer import Explorer
from pcx.data.batches import Inputs
from pcx.data.sources import Indexed
from pcx.errors import DataError
from pcx.model.focus import Focus
from pcx.results import Prediction


class Subject(NamedTuple):
    """One input, and which of its targets is meant."""

    inputs: Inputs
    focus: Focus


def subject_of(
    explorer: Explorer, x: Any, label: int | str | None = None, target: int | None = None
) -> Subject:
    """Open an input, a training sample by its index or file name, or a row of a result."""
    if not (target is None or (isinstance(target, Integral) and target >= 0)):
        raise DataError(f"target counts a sample's targets from 0, so it cannot be {target!r}.")
    asked = Focus(None if label is None else explorer.store.classes.label(label), target)
    if isinstance(x, Prediction):
        inputs, own = _predicted_subject(explorer, x)
    elif (row := training_row(explorer, x)) is not None:
        inputs, own = explorer.training.inputs([row]), focus_of_row(explorer, row)
    else:
        inputs, own = explorer.model.one_input(_as_sample(x)), Focus(number=_number_in(x))
    is_own = target is None and asked.label in (None, own.label)
    return Subject(inputs, own if is_own and (label is None or own.label is not None) else asked)


def focus_of_row(explorer: Explorer, row: int) -> Focus:
    """The predicted target that a stored row is about."""
    stored = explorer.store.rows()[row]
    if not explorer.store.fingerprint.get("task"):
        return Focus()
    return Focus(int(stored.prediction[0]), box=None if stored.box is None else stored.box[0])


def training_row(explorer: Explorer, x: Any) -> int | None:
    """The stored row that `x` names, if it names one. Of a sample, that is its first."""
    store, number, x = explorer.store, _number_in(x) or 0, _as_sample(x)
    if isinstance(x, Integral):
        rows = np.flatnonzero(store.indices == x)
        if not rows.size:
            if x in store.sample_indices:
                raise DataError(f"The model finds no target in sample {x}: nothing is explained.")
            raise DataError(
                f"No training sample has the index {x}. sample_table() lists them. For a new "
                "sample, pass it or its row of the result: run.explain(result[3])."
            )
        return int(rows[number])
    if isinstance(x, str | Path) and store.files is not None and not Path(x).exists():
        name = Path(x).as_posix()
        rows = np.flatnonzero(store.files == name)
        if not rows.size:
            rows = np.flatnonzero([file.endswith(f"/{name}") for file in store.files])
        if rows.size:
            if len(files := np.unique(store.files[rows])) > 1:
                raise DataError(f"{x} may be {files[0]} or {files[1]}. Give it with its folder.")
            return int(rows[0])
    return None


def _as_row(x: Any) -> pd.Series | None:
    """A row of one of pcx's tables."""
    if isinstance(x, pd.DataFrame) and len(x) == 1:
        x = x.iloc[0]
    return x if isinstance(x, pd.Series) and {"index", "class_name"} <= {*x.index} else None


def _as_sample(x: Any) -> Any:
    row = _as_row(x)
    return x if row is None else _sample_of_row(row)


def _number_in(x: Any) -> int | None:
    row = _as_row(x)
    return int(row["target"]) if row is not None and "target" in row else None


def _sample_of_row(row: pd.Series) -> int | Path:
    """The rows of a result number the data that was predicted, and all others the training set."""
    if "is_outlier" not in row or "finding" in row:
        return int(row["index"])
    if "file" not in row:
        raise DataError("This row does not hold its input. Pass the result's own: result[3].")
    return Path(row["file"])


def _predicted_subject(explorer: Explorer, row: Prediction) -> Subject:
    if len(row) != 1:
        raise DataError(f"This explains one input, but the result has {len(row)}. Pass result[3].")
    (index,), (file,) = np.ravel(row.index), np.ravel(row.file)
    data = row.origin.data()
    source = None if data is None else explorer.model.open(data)
    if isinstance(source, Indexed):
        inputs = explorer.model.one_input(source.restricted(np.array([index])))
    elif file is not None:
        inputs = explorer.model.one_input(Path(file))
    else:
        raise DataError("This result no longer has its inputs. Pass the input itself.")
    label = explorer.store.classes.label(np.ravel(row.label)[0])
    focus = Focus(label, box=None if row.input_box is None else np.ravel(row.input_box))
    if np.abs(explorer.target(inputs, focus).vector - np.ravel(row.relevance)).sum() > 0.05:
        raise DataError("This input has changed since it was predicted. Predict it again.")
    return Subject(inputs, focus)
