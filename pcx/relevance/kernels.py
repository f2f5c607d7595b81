"""Weights in the layout that runs fastest, prepared once instead of on every call."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from pcx.relevance.operations import Call

_ONEDNN = torch.ops.mkldnn
_CAN_PACK = torch.backends.mkldnn.is_available() and hasattr(_ONEDNN, "_reorder_convolution_weight")


class Kernels:
    def __init__(self) -> None:
        self._weights: dict[Any, dict[Tensor, Tensor]] = defaultdict(dict)

    def __reduce__(self) -> Any:
        return Kernels, ()  # packed weights cannot be copied, and are soon made again

    def clear(self) -> None:
        self._weights.clear()

    def tuned(self, call: Call, dtype: torch.dtype | None, inference: bool) -> Call:
        """Return the same call with prepared weights, which have `dtype` if that is given."""
        x = call.input
        weight = call.get(1, "weight")
        settings = _packable(call) if inference and dtype is None else None
        if settings is not None:
            packed = self._weights["packed", len(x) == 1]
            if weight not in packed:
                packed[weight] = _ONEDNN._reorder_convolution_weight(weight, *settings, x.shape)
            no_activation: tuple[str, list[float], str] = ("none", [], "")
            arguments = (x, packed[weight], call.get(2, "bias"), *settings, *no_activation)
            return Call(_ONEDNN._convolution_pointwise.default, arguments, {})
        tuned = self._weights[dtype]
        if weight not in tuned:
            layout = torch.channels_last if weight.ndim == 4 else torch.preserve_format
            tuned[weight] = weight.to(dtype or weight.dtype, memory_format=layout)
        return call.set(1, "weight", tuned[weight])


def _packable(call: Call) -> tuple[Any, ...] | None:
    """Return padding, stride, dilation and groups, if oneDNN can run this call.

    It then runs as under `torch.compile`.
    """
    x = call.input
    if not (_CAN_PACK and call.function is torch.conv2d and len(call.args) == 7):
        return None
    stride, padding, dilation, groups = call.args[3:]
    plain = all(isinstance(pair, tuple) and len(pair) == 2 for pair in (stride, padding, dilation))
    fits = x.is_cpu and x.dtype == torch.float32 and x.ndim == 4 and x.shape[1] > 1
    return (padding, stride, dilation, groups) if plain and fits else None
