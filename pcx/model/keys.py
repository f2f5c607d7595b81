"""What a model makes of the keys of a batch, found once for each set of keys."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pcx.data.batches import Inputs, main_input, sample_keys, split_batch, with_shared
from pcx.relevance.keys import shared_keys
from pcx.relevance.network import Network
from pcx.relevance.private import own_torch_state


def keys_of(inputs: Inputs) -> Hashable:
    """The keys of a batch's tensors. With other keys, a model may take other paths."""
    if isinstance(inputs, Tensor):
        return None
    return frozenset(key for key, value in inputs.items() if isinstance(value, Tensor))


def with_shared_marked(
    data: Any, copy_model: Callable[[], nn.Module], cached: Callable[..., list[str]]
) -> Any:
    """Mark the tensors of a dict that are not samples, before the dict is cut into batches."""
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[1], Mapping):
        return with_shared_marked(data[0], copy_model, cached), data[1]
    if not isinstance(data, Mapping):
        return data
    inputs, _ = split_batch(data)
    if isinstance(inputs, Tensor) or not keys_of(inputs):
        return data
    main, keys = main_input(inputs), sample_keys(inputs)
    if len(keys) < 2 or not main.ndim or len(main) < 2:
        return data

    def find() -> list[str]:
        with torch.inference_mode(False):
            network = Network(copy_model(), "input_x_gradient", None)
        with own_torch_state(network.device):
            return shared_keys(network.plain_output, inputs)

    shared = cached(("shared keys", keys_of(inputs), frozenset(keys), main.ndim), find)
    return with_shared(data, shared)
