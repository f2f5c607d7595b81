"""Layers from plain descriptions, so that a file can hold a network without naming any code."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pcx.errors import ModelError

Spec = Mapping[str, Any]  # {"type": "Conv2d", "out_channels": 8, ...}; a container has "layers"

# The layers of torch.nn that a description may name, with the arguments that define them.
ARGUMENTS = {
    "Conv2d": "in_channels out_channels kernel_size stride padding dilation groups padding_mode",
    "BatchNorm2d": "num_features eps affine",
    "MaxPool2d": "kernel_size stride padding dilation ceil_mode",
    "AvgPool2d": "kernel_size stride padding ceil_mode count_include_pad",
    "AdaptiveAvgPool2d": "output_size",
    "LeakyReLU": "negative_slope",
    "Softmax": "dim",
    "Dropout": "p",
    "Dropout2d": "p",
    **dict.fromkeys(["ReLU", "ReLU6", "GELU", "SiLU", "Sigmoid", "Tanh", "Identity"], ""),
}
_MAX_WEIGHTS = 200_000_000  # of one layer


class Residual(nn.ModuleDict):
    """A ResNet's basic or bottleneck block, under torchvision's names."""

    def forward(self, x: Tensor) -> Tensor:
        """Add the convolutions' output to the shortcut."""
        y = self["bn1"](self["conv1"](x)).relu()
        y = self["bn2"](self["conv2"](y))
        if "conv3" in self:
            y = self["bn3"](self["conv3"](y.relu()))
        shortcut = self["downsample"](x) if "downsample" in self else x
        return (y + shortcut).relu()


class Dense(nn.Sequential):
    """A DenseNet's layer, which appends its output to its input."""

    def forward(self, x: Tensor) -> Tensor:
        """Append the new channels to the input's."""
        return torch.cat([x, super().forward(x)], 1)


CONTAINERS = {"Sequential": nn.Sequential, "Residual": Residual, "Dense": Dense}


def build(spec: Spec) -> nn.Module:
    """Build the layer or the container that `spec` describes."""
    arguments = dict(spec)
    kind = arguments.pop("type", None)
    if kind in CONTAINERS:
        children = OrderedDict((name, build(child)) for name, child in spec["layers"].items())
        return CONTAINERS[kind](children)
    if kind not in ARGUMENTS:
        raise ModelError(f"A layer's type must be one of {', '.join(ARGUMENTS)}, not {kind!r}.")
    try:
        with torch.device("meta"):
            weights = sum(p.numel() for p in getattr(nn, kind)(**arguments).parameters())
        if weights > _MAX_WEIGHTS:
            raise ValueError(f"it has over {_MAX_WEIGHTS:,} weights")
        return getattr(nn, kind)(**arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"Cannot build the layer {dict(spec)}: {error}.") from error


def build_add_on(layers: Sequence[Spec | str], channels: int) -> tuple[nn.Sequential, int]:
    """Build layers that follow `channels` channels. Also return how many come out."""
    built = nn.Sequential()
    for layer in layers:
        spec: dict[str, Any] = {"type": layer} if isinstance(layer, str) else dict(layer)
        if spec.get("type") == "Conv2d":
            spec = {"kernel_size": 1, **spec, "in_channels": channels}
        elif spec.get("type") == "BatchNorm2d":
            spec["num_features"] = channels
        module = build(spec)
        built.append(module)
        if isinstance(module, nn.Conv2d):
            channels = module.out_channels
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return built, channels
