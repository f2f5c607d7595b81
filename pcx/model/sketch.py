"""A few numbers for each input that stay the same when it is resized or compressed again."""

import torch
from torch import Tensor
from torch.nn import functional

from pcx.data.batches import Inputs, main_input
from pcx.model.depths import projected, real_tokens, takes_tokens
from pcx.relevance.engine import Engine

WIDTH = 64
_SIDE, _LENGTH, _COLUMNS = 16, 256, 4096


def sketch(engine: Engine, inputs: Inputs) -> Tensor:
    """A random projection of shape (samples, WIDTH), too short to give the input back."""
    x, axis = main_input(inputs).detach().to(engine.device), engine.network.input_axis
    if takes_tokens(engine):
        values = _pairs_of_tokens(x.reshape(len(x), -1).long(), real_tokens(inputs))
    elif x.ndim in (3, 4):
        grey = x.float() if axis is None else x.float().mean(axis)
        values = _outlines(grey) if grey.ndim == 3 else _signal(grey.flatten(1))
    else:
        values = x.float().reshape(len(x), -1)
    width = min(WIDTH, max(1, 3 * values.shape[1] // 4))
    return functional.pad(projected(values.nan_to_num(0, 0, 0), width), (0, WIDTH - width))


def _outlines(grey: Tensor) -> Tensor:
    """The steps within a thumbnail. Its broad shapes alone would make many images alike."""
    small = functional.interpolate(grey[:, None], (_SIDE, _SIDE), mode="area")
    return torch.cat([small.diff(dim=2).flatten(1), small.diff(dim=3).flatten(1)], 1)


def _signal(values: Tensor) -> Tensor:
    return functional.interpolate(values[:, None], _LENGTH, mode="area")[:, 0]


def _pairs_of_tokens(tokens: Tensor, real: Tensor | None) -> Tensor:
    """A hashed bag of each token with the one before it."""
    if real is None or real.shape != tokens.shape:
        real = torch.ones_like(tokens, dtype=torch.bool)
    pairs = (tokens + 1021 * functional.pad(tokens, (1, -1))) % _COLUMNS
    counts = torch.zeros(len(tokens), _COLUMNS, device=tokens.device)
    return functional.normalize(counts.scatter_add_(1, pairs, real.to(counts)))
