"""Models that reorder their batch, such as to sort sequences by length and back."""

from typing import Any

import torch
from torch import Tensor

from pcx.errors import ModelError
from pcx.relevance.operations import Call

_BY_DIM_AND_INDEX = frozenset(
    {"index_select", "index_copy", "index_add", "gather", "scatter", "scatter_add"}
)
# These take an axis apart or turn it around. Each has that argument's position, name and default.
_BY_DIM: dict[str, tuple[int, str, int | None]] = {
    **dict.fromkeys(("unbind", "select", "narrow", "flipud"), (1, "dim", 0)),
    **dict.fromkeys(("split", "chunk", "tensor_split", "split_with_sizes"), (2, "dim", 0)),
    "flip": (1, "dims", None),
    "roll": (2, "dims", None),
}


class ReorderedBatchError(ModelError):
    """A pass cannot tell which rows belong to which sample. Passes of one sample can."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "The model reorders the samples of a batch, and pcx cannot follow them here. Pass one "
            "sample at a time, or sort the batch outside the model."
        )


def may_reorder(name: str, call: Call, x: Tensor, samples: int) -> bool:
    """Say whether an operation on `x` may move samples to other rows. A false alarm costs time."""
    if samples < 2 or not x.ndim:
        return False
    return any(_moves(x, axis % x.ndim, index, samples) for axis, index in _picks(name, call, x))


def _picks(name: str, call: Call, x: Tensor) -> list[tuple[int, Any]]:
    """Each axis that an operation picks from, with its index; None if it has none."""
    if name in ("getitem", "setitem", "index_put"):
        index = call.get(1, "indices")
        return _indexed_axes(index if isinstance(index, tuple) else (index,), x.ndim)
    if name in _BY_DIM_AND_INDEX:
        picks = [(call.get(1, "dim"), call.get(2, "index"))]
    elif name == "take_along_dim":
        picks = [(call.get(2, "dim"), call.get(1, "indices"))]
    elif name in _BY_DIM:
        dims = call.get(*_BY_DIM[name])
        picks = [(dim, None) for dim in (dims if isinstance(dims, list | tuple) else [dims])]
    else:
        return []
    return [(dim, _one_line(index, dim)) for dim, index in picks if isinstance(dim, int)]


def _one_line(index: Tensor | None, dim: int) -> Tensor | None:
    """`gather` repeats its index along all other axes."""
    if index is None or index.ndim < 2 or not index.numel():
        return index
    return index.movedim(dim, -1)[(0,) * (index.ndim - 1)]


def _indexed_axes(indices: tuple[Any, ...], ndim: int) -> list[tuple[int, Any]]:
    indices = tuple(index for index in indices if index is not None)
    picks, skipped = [], 0
    for place, index in enumerate(indices):
        if index is Ellipsis:
            skipped = ndim - len(indices)
        else:
            picks.append((place + skipped, index))
    return picks


def _moves(x: Tensor, axis: int, index: Any, samples: int) -> bool:
    length = x.shape[axis]
    is_batch_first = axis == 0 and length == samples
    if axis > 1 or length % samples:  # samples lie on one of two axes, perhaps with their frames
        return False
    if isinstance(index, slice):
        return is_batch_first and index != slice(None)
    if index is None or isinstance(index, int):
        return is_batch_first
    rows = torch.as_tensor(index).cpu()
    if rows.dtype == torch.bool:
        return is_batch_first and rows.ndim == 1 and bool(rows.any() and not rows.all())
    rows, in_order = rows.flatten().long(), torch.arange(length)
    if torch.equal(rows, in_order):
        return False
    return is_batch_first or torch.equal(rows.sort().values, in_order)


def rows_of_samples(logits: Tensor, recorded: Tensor, axis: int) -> Tensor:
    """Find the row along `axis` of a recorded tensor that each sample's logits depend on.

    If each sample's backward signal is multiplied by its number, so is that of its row.
    """
    weights = torch.linspace(1, 2, logits.shape[1]).to(logits).expand_as(logits)
    numbers = torch.arange(1, len(logits) + 1)

    def by_row(signal: Tensor) -> Tensor:
        (found,) = torch.autograd.grad(
            logits, recorded, signal, retain_graph=True, materialize_grads=True
        )
        return found.movedim(axis, 0).flatten(1).cpu().double()

    plain, numbered = by_row(weights), by_row(weights * numbers.to(logits)[:, None])
    owners = ((plain * numbered).sum(1) / plain.square().sum(1)).round()
    unexplained = (numbered - owners[:, None] * plain).norm(dim=1) / plain.norm(dim=1)
    if not (torch.equal(owners.sort().values, numbers.double()) and (unexplained < 0.05).all()):
        raise ReorderedBatchError
    return owners.argsort()
