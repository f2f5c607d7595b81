"""One form for a batch, whatever a loader yields."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcx.errors import DataError

Inputs = Tensor | Mapping[str, Any]

LABEL_KEYS = ("labels", "label", "target", "targets", "y")
_MAIN_KEYS = ("pixel_values", "input_ids", "input_values", "inputs_embeds", "image", "x")


class SharedKey(str):
    """The key of a tensor that all samples of a batch share, such as CLIP's prompts."""

    __slots__ = ()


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
        inputs = {k: _as_tensor(v) for k, v in item.items() if k not in LABEL_KEYS}
        return inputs, next((item[key] for key in LABEL_KEYS if key in item), labels)
    if not isinstance(item, Tensor | np.ndarray):
        raise DataError(
            f"A batch must be a tensor, a dict of tensors or (inputs, labels), but it holds "
            f"{type(item).__name__}. Give the data set a transform that returns tensors."
        )
    return _as_tensor(item), labels


def in_native_order(item: Any) -> Any:
    """The same array or sample, in the only byte order that torch takes."""
    if isinstance(item, np.ndarray):
        return item.astype(item.dtype.newbyteorder("="), copy=False)
    if type(item) is dict:
        return {key: in_native_order(value) for key, value in item.items()}
    if type(item) in (list, tuple):
        return type(item)(map(in_native_order, item))
    return item


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(np.require(in_native_order(value), requirements=["C", "W"]))
    return value.as_subclass(Tensor) if isinstance(value, Tensor) else value


def main_input(inputs: Inputs) -> Tensor:
    """The tensor that heatmaps and pictures show: the pixels or the tokens, not a mask.

    The order of the keys plays no part.
    """
    if isinstance(inputs, Tensor):
        return inputs
    keys = sorted((key for key, value in inputs.items() if isinstance(value, Tensor)), key=str)
    if not keys:
        raise DataError(f"The batch has no tensor among its keys {list(inputs)}.")

    def rank(key: str) -> tuple[int, ...]:
        x = inputs[key]
        place = _MAIN_KEYS.index(key) if key in _MAIN_KEYS else len(_MAIN_KEYS)
        may_be_main = not (isinstance(key, SharedKey) or is_mask(key, x))
        return may_be_main, x.ndim > 3, -place, x.ndim, x.is_floating_point()

    return inputs[keys[0] if len(keys) == 1 else max(keys, key=rank)]


def is_mask(key: str, tensor: Tensor) -> bool:
    """Whether an input only says which parts of another one count."""
    return tensor.dtype == torch.bool or "mask" in str(key).lower().split("_")


def sample_keys(inputs: Mapping[str, Any]) -> list[str]:
    """The keys of the tensors that have a row for each sample."""
    rows = main_input(inputs).shape[:1]
    return [
        key
        for key, value in inputs.items()
        if isinstance(value, Tensor) and value.shape[:1] == rows and not isinstance(key, SharedKey)
    ]


def with_shared(inputs: Inputs, keys: Collection[str]) -> Inputs:
    """The same inputs, in which `take` leaves these keys whole."""
    if isinstance(inputs, Tensor) or not keys:
        return inputs
    return {SharedKey(key) if key in keys else key: value for key, value in inputs.items()}


def map_tensors(inputs: Inputs, function: Callable[[Tensor], Tensor]) -> Inputs:
    if isinstance(inputs, Tensor):
        return function(inputs)
    return {k: function(v) if isinstance(v, Tensor) else v for k, v in inputs.items()}


def take(inputs: Inputs, rows: Any) -> Inputs:
    """Some of the samples. A tensor of another length than the batch stays whole."""
    if isinstance(inputs, Tensor):
        return inputs[rows]
    cut = sample_keys(inputs)
    taken = {key: value[rows] if key in cut else value for key, value in inputs.items()}
    whole = [key for key, value in inputs.items() if isinstance(value, Tensor) and key not in cut]
    return with_shared(taken, whole)
