"""The labels of a batch as class numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcx.data.batches import Batch, in_native_order
from pcx.errors import DataError

NO_LABEL = -1
CONTRADICTED = -2  # the labels say that a target is wrong, but name no class in its place
SIGNS = [-1, 1]  # the labels of two classes, as support vector machines have them


def as_python(value: Any) -> Any:
    """Turn tensors on any device, arrays and columns into lists, numbers and strings."""
    if isinstance(value, Mapping):
        return {as_python(key): as_python(item) for key, item in value.items()}
    if hasattr(value, "to_numpy"):
        value = value.to_numpy()
    if isinstance(value, list | tuple | range):
        return [as_python(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def as_array(labels: Any) -> np.ndarray:
    """Turn labels into an array, without making text of numbers or of missing values."""
    if isinstance(labels, Tensor):
        labels = labels.detach().cpu()
        return (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy()
    if isinstance(labels, np.ndarray) and labels.dtype != object:
        return in_native_order(labels)
    if isinstance(labels, list | tuple) and labels and isinstance(labels[0], Mapping):
        return np.fromiter(labels, object)  # annotations, whose tensors know their format
    items = np.array(as_python(labels), object)
    if all(isinstance(item, int | float | np.number | np.bool_) for item in items.flat):
        return np.array(items.tolist())
    return items


def headings_of(labels: Any) -> list[str] | None:
    """The names of the columns, if the labels are a table with several named ones."""
    columns = list(getattr(labels, "columns", ()))
    return columns if len(columns) > 1 and all(isinstance(x, str) for x in columns) else None


def label_tensor(batch: Batch, device: torch.device) -> Tensor | None:
    """The batch's labels as they are, for a task to read. Images in no class folder have none."""
    try:
        given = batch.labels
        if not isinstance(given, Tensor | list | tuple):  # such as a table, or an array of objects
            given = as_array(given)
        labels = torch.as_tensor(in_native_order(given))
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"A task takes labels that form a tensor, but a batch has {batch.labels!r:.80}."
        ) from error
    if labels.shape[:1] != batch.indices.shape:
        raise DataError(
            f"A batch has {len(batch.indices)} samples, but labels of shape {list(labels.shape)}. "
            "Give each sample's label as one array or tensor."
        )
    if labels.ndim == 1 and not labels.is_floating_point() and (labels == NO_LABEL).all():
        return None
    return labels.to(device)


def given_labels(batch: Batch) -> np.ndarray:
    """Each sample's label as the data has it: all whole numbers, or all strings."""
    count = len(batch.indices)
    labels = as_array(batch.labels)
    if labels.shape[:1] != (count,):
        raise DataError(f"A batch has {count} samples, but labels of shape {labels.shape}.")
    labels = labels.reshape(count, -1)
    is_numeric = labels.dtype.kind in "biuf"
    if is_numeric and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all():
        return _hot_columns(labels, batch.indices)
    if is_numeric:
        usable = np.isfinite(labels[:, 0]) & (labels[:, 0] == labels[:, 0].astype(float).round())
    else:
        usable = np.array([isinstance(label, str) for label in labels[:, 0]])
    if labels.shape[1] == 1 and usable.all():
        return labels[:, 0].astype(np.int64 if is_numeric else str)
    row = usable.argmin()
    regression = ' For real numbers, pass task="regression".' if is_numeric else ""
    raise DataError(
        f"Each sample needs one class number or name as its label, but sample "
        f"{batch.indices[row]} has {labels[row].tolist()!r:.80}. Convert the labels, or fit by "
        f"predicted class (unlabelled=True).{regression}"
    )


def _hot_columns(labels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    counts = np.count_nonzero(labels, axis=1)
    if (counts != 1).any():
        row = (counts != 1).argmax()
        raise DataError(
            f"The labels are multi-label: sample {indices[row]} has {counts[row]} classes, and the "
            'default task explains one for each sample. Pass task="multilabel".'
        )
    return labels.argmax(1)


def label_array(batch: Batch, values: Sequence[Any] | None = None) -> np.ndarray:
    """The batch's labels as class numbers, or `NO_LABEL`.

    `values` holds the label of each class, for labels that are not class numbers.
    """
    if batch.labels is None:
        return np.full(len(batch.indices), NO_LABEL)
    labels = given_labels(batch)
    if labels.dtype.kind == "i" and (not values or isinstance(values[0], str)):
        return labels
    numbers = {NO_LABEL: NO_LABEL} | {value: number for number, value in enumerate(values or ())}
    for index, label in zip(batch.indices, labels.tolist(), strict=True):
        if label not in numbers:
            raise DataError(
                f"Sample {index} has the label {label!r}, but the classes are "
                f"{values or 'numbers'!s:.200}. Correct it, or pass classes={{label: output}} "
                "with the model output for each label."
            )
    return np.array([numbers[label] for label in labels.tolist()])
