"""Backward passes that skip zeros. One box of a detector reads few cells, or one proposal."""

import torch
from torch import Tensor

from pcx.relevance.operations import Call
from pcx.relevance.redirect import Pullback, rows_in_use
from pcx.relevance.roles import is_data


def sparse_pullback(call: Call) -> Pullback | None:
    """The gradient of a layer's call, at a cost that follows the signal. None for other calls."""
    x, weight = call.input, call.get(1, "weight")
    # Finding the zeros makes an accelerator wait.
    if not x.is_cpu or x.dtype != weight.dtype or is_data(weight) or is_data(call.get(2, "bias")):
        return None
    if call.function is torch.nn.functional.linear and x.ndim == weight.ndim == 2:
        return _of_linear(weight)
    if call.function is torch.conv2d and x.ndim == 4 and len(call.args) == 7:
        *pairs, groups = call.args[3:]
        if all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
            return _of_convolution(x.shape, weight, pairs, groups)
    return None


def _of_linear(weight: Tensor) -> Pullback:
    def pullback(signal: Tensor) -> Tensor:
        rows = rows_in_use(signal)
        gradient = signal.new_zeros(len(signal), weight.shape[1])
        return gradient.index_copy_(0, rows, signal[rows] @ weight)

    return pullback


def _of_convolution(
    shape: torch.Size, weight: Tensor, pairs: list[tuple[int, int]], groups: int
) -> Pullback:
    stride, padding, dilation = pairs

    def pullback(signal: Tensor) -> Tensor:
        gradient = torch.empty(
            shape, dtype=signal.dtype, device=signal.device, memory_format=torch.channels_last
        ).zero_()
        in_use = (signal.amax(1) != 0) | (signal.amin(1) != 0)
        rows = rows_in_use(in_use)
        if not len(rows):
            return gradient
        ys, xs = _span(in_use.any((0, 2))), _span(in_use.any((0, 1)))
        part = torch.conv_transpose2d(
            signal[rows, :, ys, xs], weight, None, stride, 0, 0, groups, dilation
        )
        to_y, from_y = _overlap(ys.start * stride[0] - padding[0], part.shape[2], shape[2])
        to_x, from_x = _overlap(xs.start * stride[1] - padding[1], part.shape[3], shape[3])
        gradient[rows, :, to_y, to_x] = part[:, :, from_y, from_x]
        return gradient

    return pullback


def _span(in_use: Tensor) -> slice:
    places = in_use.nonzero()
    return slice(int(places[0]), int(places[-1]) + 1)


def _overlap(start: int, length: int, limit: int) -> tuple[slice, slice]:
    """The part of a stretch that is no padding: in the input, and in the stretch itself."""
    low = max(start, 0)
    high = max(min(start + length, limit), low)
    return slice(low, high), slice(low - start, high - start)
