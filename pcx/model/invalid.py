"""Samples that give NaN or infinite values, which must not cost a batch its other verdicts."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pcx.data.batches import Batch, Inputs, map_tensors
from pcx.data.labels import NO_LABEL
from pcx.data.table import Columns, concatenated, is_sparse
from pcx.errors import DataError, ModelError

_LARGEST_EXAMPLE_VALUE = 1e6


class NotFiniteError(DataError):
    """A sample gives NaN or infinite values."""


def require_finite(indices: np.ndarray, values: Tensor) -> None:
    """Refuse the first of the samples `indices` whose value is not finite."""
    finite = values.isfinite()
    if not finite.all():
        raise NotFiniteError(
            f"Sample {indices[int(finite.int().argmin())]} gives NaN or infinite values. "
            "Check that input and the model's weights."
        )


def finite_example(inputs: Inputs) -> Inputs:
    """Inputs on which a model can be checked, even if they are invalid themselves."""
    return map_tensors(inputs, _tamed)


def _tamed(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x
    return torch.where(x.isfinite() & (x.abs() <= _LARGEST_EXAMPLE_VALUE), x, 0)


def with_invalid_rows(explain: Callable[[Batch], Columns], batch: Batch) -> Columns:
    """The rows of a batch. An invalid sample gets one row of NaN, with no predicted class."""
    try:
        return explain(batch)
    except NotFiniteError:
        pass
    except ModelError:  # NaN can also hide what a model does, such as a final softmax
        if _is_tame(batch.inputs):
            raise
    count = len(batch.indices)
    if count > 1:
        halves = batch.rows(slice(count // 2)), batch.rows(slice(count // 2, None))
        return concatenated([with_invalid_rows(explain, half) for half in halves])
    template = explain(batch._replace(inputs=finite_example(batch.inputs)))
    row = {name: _missing(name, values) for name, values in template.items()}
    return row | {"samples/index": batch.indices}


def _is_tame(inputs: Inputs) -> bool:
    values = [inputs] if isinstance(inputs, Tensor) else inputs.values()
    return all(torch.equal(x, _tamed(x)) for x in values if isinstance(x, Tensor))


def _missing(name: str, like: np.ndarray) -> np.ndarray:
    shape = (0 if is_sparse(name) else 1, *like.shape[1:])
    return np.full(shape, {"f": np.nan, "u": 0}.get(like.dtype.kind, NO_LABEL), like.dtype)
