"""Detectors write their frozen BatchNorm as a product and a sum, which cannot be folded."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_BUFFERS = {"weight", "bias", "running_mean", "running_var"}


def call_batch_norm(private: nn.Module) -> None:
    """Let each such module of a private copy call `batch_norm`, if that gives the same."""
    for module in private.modules():
        is_frozen_norm = type(module).__name__.endswith("FrozenBatchNorm2d")
        if is_frozen_norm and module._buffers.keys() >= _BUFFERS and _agrees(module):
            module.forward = partial(_batch_norm, module)


def _batch_norm(module: Any, x: Tensor) -> Tensor:
    statistics = module.running_mean, module.running_var
    eps = getattr(module, "eps", 1e-5)
    return nn.functional.batch_norm(x, *statistics, module.weight, module.bias, eps=eps)


def _agrees(module: Any) -> bool:
    x = module.running_mean.view(1, -1, 1, 1) + module.running_mean.new_tensor([-3, 0, 3])
    return torch.allclose(module.forward(x.clone()), _batch_norm(module, x), rtol=1e-4, atol=1e-4)
