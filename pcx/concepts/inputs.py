"""The one input that a user means: given as it is, or by a row or a name that pcx has shown."""

from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pcx.concepts.explorer import Explorer
from pcx.data.batches import Inputs
from pcx.data.sources import Indexed
from pcx.errors import DataError
from pcx.results import Prediction


def one_input(explorer: Explorer, x: Any) -> Inputs:
    """Open an input, a training sample by its index or file name, or a row of a result."""
    if isinstance(x, Prediction):
        return _predicted_input(explorer, x)
    if (row := training_row(explorer, x)) is not None:
        return explorer.training.inputs([row])
    return explorer.model.one_input(_as_sample(x))


def training_row(explorer: Explorer, x: Any) -> int | None:
    """The first stored row of the training sample that `x` names, if it names one."""
    store, x = explorer.store, _as_sample(x)
    if isinstance(x, Integral):
        rows = np.flatnonzero(store.indices == x)
        if not rows.size:
            raise DataError(
                f"No training sample has the index {x}. sample_table() lists them. For a new "
                "sample, pass it or its row of the result: run.explain(result[3])."
            )
        return int(rows[0])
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


def _as_sample(x: Any) -> Any:
    if isinstance(x, pd.DataFrame) and len(x) == 1 and {"index", "class_name"} <= {*x}:
        x = x.iloc[0]
    is_row = isinstance(x, pd.Series) and {"index", "class_name"} <= {*x.index}
    return _sample_of_row(x) if is_row else x


def _sample_of_row(row: pd.Series) -> int | Path:
    """The rows of a result number the data that was predicted, and all others the training set."""
    if "is_outlier" not in row or "finding" in row:
        return int(row["index"])
    if "file" not in row:
        raise DataError("This row does not hold its input. Pass the result's own: result[3].")
    return Path(row["file"])


def _predicted_input(explorer: Explorer, row: Prediction) -> Inputs:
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
    if np.abs(explorer.target(inputs, label).vector - np.ravel(row.relevance)).sum() > 0.05:
        raise DataError("This input has changed since it was predicted. Predict it again.")
    return inputs
