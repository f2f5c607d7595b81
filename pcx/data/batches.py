"""One form for a batch, whatever a loader yields."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcx.errors import DataError

Inputs = Tensor | Mapping[str, Any]

_LABEL_KEYS = ("labels", "label", "target", "targets", "y")
_MAIN_KEYS = ("pixel_values", "input_ids", "input_values", "inputs_embeds", "image", "x")


class Batch(NamedTuple):
    inputs: Inputs
    labels: Any  # as the loader gave them; None without labels
    indices: np.ndarray  # each row's place in the data set

    def rows(self, rows: slice) -> "Batch":
        if len(self.indices[rows]) == len(self.indices):
            return self
        labels = None if self.labels is None else self.labels[rows]
        return Batch(take(self.inputs, rows), labels, self.indices[rows])


def split_batch(item: Any) -> tuple[Inputs, Any]:
    """Inputs and labels from a tensor, a dict, or a tuple that starts with both."""
    labels = None
    if isinstance(item, tuple | list) and item:
        if len(item) > 2 and getattr(item[1], "ndim", 0) > getattr(item[-1], "ndim", 0) == 1:
            raise DataError(
                "A batch seems to hold several inputs before its labels. Yield dicts instead, "
                "with the model's argument names as keys and the labels under 'labels'."
            )
        item, labels = item[0], item[1] if len(item) > 1 else None
    if isinstance(item, Mapping):
        inputs = {k: _as_tensor(v) for k, v in item.items() if k not in _LABEL_KEYS}
        return inputs, next((item[key] for key in _LABEL_KEYS if key in item), labels)
    if not isinstance(item, Tensor | np.ndarray):
        raise DataError(
            f"A batch must be a tensor, a dict of tensors or (inputs, labels), but it holds "
            f"{type(item).__name__}. Give the data set a transform that returns tensors."
        )
    return _as_tensor(item), labels


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(np.require(value, requirements=["C", "W"]))
    return value.as_subclass(Tensor) if isinstance(value, Tensor) else value


def main_input(inputs: Inputs) -> Tensor:
    """The tensor that is explained: the pixels or the tokens, not a mask."""
    if isinstance(inputs, Tensor):
        return inputs
    for key in (*_MAIN_KEYS, *inputs):
        if isinstance(inputs.get(key), Tensor):
            return inputs[key]
    raise DataError(f"The batch has no tensor among its keys {list(inputs)}.")


def map_tensors(inputs: Inputs, function: Callable[[Tensor], Tensor]) -> Inputs:
    if isinstance(inputs, Tensor):
        return function(inputs)
    return {k: function(v) if isinstance(v, Tensor) else v for k, v in inputs.items()}


def take(inputs: Inputs, rows: Any) -> Inputs:
    return map_tensors(inputs, lambda x: x[rows] if x.ndim else x)
