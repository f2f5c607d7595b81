"""Batches that are dicts: which tensors the model reads, and which are not samples."""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pcx.data.batches import Inputs, main_input, sample_keys, take, with_shared
from pcx.errors import DataError
from pcx.relevance.roles import tensors_in
from pcx.relevance.signature import MODEL_FAULTS, call_model, parts_of

_MOST_SHARED_ROWS = 4096  # a longer tensor is never tried whole


def shared_keys(run: Callable[[Inputs], Any], inputs: Inputs) -> list[str]:
    """Find tensors that are as long as the batch but belong to no sample, such as prompts.

    A sample's output does not depend on the size of its batch, unless such a tensor is cut.
    """
    main = main_input(inputs)
    if isinstance(inputs, Tensor) or not main.ndim or not 2 <= len(main) <= _MOST_SHARED_ROWS:
        return []
    others = [key for key in sample_keys(inputs) if inputs[key] is not main]
    for count in range(len(others) + 1 if others else 0):
        for keys in combinations(others, count):
            if _is_consistent(run, with_shared(inputs, keys)):
                return list(keys)
    return []


def _is_consistent(run: Callable[[Inputs], Any], inputs: Inputs) -> bool:
    try:
        two = parts_of(run(take(inputs, slice(2))))
        three = parts_of(run(take(inputs, [0, 1, 1])))
    except (*MODEL_FAULTS, ValueError):
        return False
    pairs = [
        (part, three[name][:2])
        for name, part in two.items()
        if name in three and part.shape[:1] == (2,) and three[name].shape[:1] == (3,)
    ]
    return bool(pairs) and all(
        first.shape == second.shape
        and torch.allclose(first, second, atol=1e-3 * float(first.abs().max()))
        for first, second in pairs
    )


class _Reads(TorchFunctionMode):
    """Notes which of some tensors any torch function is given."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.unread = dict(tensors)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        given = set(map(id, tensors_in([*args, *kwargs.values()])))
        self.unread = {key: x for key, x in self.unread.items() if id(x) not in given}
        return function(*args, **kwargs)


def require_read(model: nn.Module, inputs: Inputs) -> None:
    """Refuse a tensor that the model ignores, unless it is plain metadata such as an id."""
    if isinstance(inputs, Tensor):
        return
    tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
    with torch.no_grad(), _Reads(tensors) as reads:
        call_model(model, inputs)
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    optional = [name for name, each in parameters.items() if each.default is not each.empty]
    unfilled = [name for name in optional if name not in inputs]
    for key, tensor in reads.unread.items():
        if _looks_like_input(key, tensor, unfilled, takes_any):
            raise DataError(
                f"The model ignores the key {key!r} of the batch. Its forward takes "
                f"{', '.join(parameters)}. Rename the key, or leave it out."
            )


def _looks_like_input(key: str, tensor: Tensor, unfilled: Collection[str], takes_any: bool) -> bool:
    is_float, has_features = tensor.is_floating_point(), tensor.ndim > 1
    if is_float and has_features:
        return True
    if unfilled and not takes_any and (is_float or has_features):
        return True
    return bool(difflib.get_close_matches(key, unfilled, cutoff=0.8))
