"""Weights in the layout that runs fastest, prepared once instead of on every call."""

from collections import defaultdict
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from pcx.relevance.operations import Call
from pcx.support.devices import image_layout

_ONEDNN = torch.ops.mkldnn  # private to torch, so `_packing_works` tries them first


class Kernels:
    def __init__(self) -> None:
        self._weights: dict[Any, dict[Tensor, Tensor]] = defaultdict(dict)
        # Packed weights suit one size of input. For others, oneDNN converts them slowly each time.
        self.may_pack = True

    def __reduce__(self) -> Any:
        return Kernels, ()  # packed weights cannot be copied, and are soon made again

    def clear(self) -> None:
        self._weights.clear()

    def tuned(self, call: Call, dtype: torch.dtype | None, inference: bool) -> Call:
        """Return the same call with prepared weights, which have `dtype` if that is given."""
        x = call.input
        weight = call.get(1, "weight")
        settings = _packable(call) if self.may_pack and inference and dtype is None else None
        if settings is not None:
            packed = self._weights["packed", len(x) == 1]
            if weight not in packed:
                packed[weight] = _packed(weight, settings, x)
            return _packed_call(x, packed[weight], call.get(2, "bias"), settings)
        tuned = self._weights[dtype]
        if weight not in tuned:
            layout = image_layout(weight.device) if weight.ndim == 4 else torch.contiguous_format
            tuned[weight] = weight.to(dtype or weight.dtype, memory_format=layout)
        return call.set(1, "weight", tuned[weight])


def _packable(call: Call) -> tuple[Any, ...] | None:
    """Return padding, stride, dilation and groups, if oneDNN can run this call.

    It then runs as under `torch.compile`.
    """
    x = call.input
    if call.function is not torch.conv2d or len(call.args) != 7:
        return None
    stride, padding, dilation, groups = call.args[3:]
    plain = all(isinstance(pair, tuple) and len(pair) == 2 for pair in (stride, padding, dilation))
    fits = x.is_cpu and x.dtype == torch.float32 and x.ndim == 4 and x.shape[1] > 1
    return (padding, stride, dilation, groups) if plain and fits and _packing_works() else None


def _packed(weight: Tensor, settings: tuple[Any, ...], x: Tensor) -> Tensor:
    return _ONEDNN._reorder_convolution_weight(weight, *settings, x.shape)


def _packed_call(x: Tensor, packed: Tensor, bias: Tensor | None, settings: tuple[Any, ...]) -> Call:
    no_activation: tuple[str, list[float], str] = ("none", [], "")
    arguments = (x, packed, bias, *settings, *no_activation)
    return Call(_ONEDNN._convolution_pointwise.default, arguments, {})


@cache
def _packing_works() -> bool:
    """Say whether this torch has oneDNN's operators, and they give what `conv2d` gives."""
    # Whole numbers leave nothing to rounding. All pairs differ, so that a swap would show.
    values = partial(
        torch.randint, -3, 4, generator=torch.Generator(), dtype=torch.float32, device="cpu"
    )
    padding, stride, dilation, groups = settings = (3, 2), (2, 1), (1, 2), 2
    x = values((2, 4, 7, 9)).contiguous(memory_format=torch.channels_last)
    weight, bias = values((6, 2, 3, 2)), values((6,))
    with torch.autocast("cpu", enabled=False):
        expected = torch.conv2d(x, weight, bias, stride, padding, dilation, groups)
        try:
            found = _packed_call(x, _packed(weight, settings, x), bias, settings).run()
            return torch.equal(found, expected)
        except AttributeError, RuntimeError, TypeError:
            return False
