"""A network, cut at one of its layers."""

import math
import re
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pcx.casebased.parts.layers import Spec, build
from pcx.data.preprocessing import Preprocessing, preprocessing_of
from pcx.errors import ModelError
from pcx.model.loading import is_hub_name, load_model
from pcx.relevance.engine import Engine
from pcx.relevance.private import private_copy


class Backbone(nn.Module):
    """Images in, a feature map `(samples, channels, height, width)` out.

    Parameters
    ----------
    network
        `timm/NAME`, a torchvision name, or a module that `torch.fx` can trace, which is copied.
    layer
        Where to cut. By default at the last feature map.
    pretrained, weights
        Whether to download weights for a name, or a state dict file to use instead.
    preprocessing
        How image files become inputs. By default the network's own.
    keep_resolution_above
        Convolutions with more input channels than this get half their stride, for finer maps.
    """

    def __init__(
        self,
        network: str | nn.Module | Spec,
        layer: str | None = None,
        *,
        pretrained: bool = True,
        weights: str | Path | None = None,
        preprocessing: Preprocessing | None = None,
        keep_resolution_above: int | None = None,
    ) -> None:
        super().__init__()
        self.is_random = not isinstance(network, nn.Module) and not (pretrained or weights)
        self.origin = None if isinstance(network, nn.Module) else network
        if isinstance(network, str):
            if not is_hub_name(network) or network.split("/")[:-1] not in _LIBRARIES:
                raise ModelError(f"A backbone is timm/NAME or a torchvision name, not {network!r}.")
            whole = load_model(network, weights, pretrained=pretrained)
        elif isinstance(network, nn.Module):
            whole = private_copy(network, "cpu").float().requires_grad_()
            whole.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        else:
            whole = build(network).eval()
        self.preprocessing = preprocessing or preprocessing_of(whole)
        self.keep_resolution_above = keep_resolution_above
        if keep_resolution_above is not None:
            _halve_strides(whole, keep_resolution_above)
        example = self._example(whole)
        try:
            with torch.no_grad():
                is_cut = layer is None and getattr(whole(example), "ndim", 0) == 4
        except RuntimeError as error:
            raise ModelError(
                f"The backbone fails on images of shape {tuple(example.shape[1:])} ({error}). Name "
                "its layer=, or pass Backbone(network, preprocessing=pcx.Preprocessing(size))."
            ) from error
        self.layer = layer if layer or is_cut else Engine(whole, example).layers.default().name
        self.network = whole if self.layer is None else _cut(whole, self.layer)
        self.channels_last = False
        with torch.no_grad():
            shape = self.eval()(example).shape
        if len(shape) != 4:
            raise ModelError(f"{self.layer!r} gives no feature map. Cut at an earlier layer.")
        aspect = math.log(example.shape[2] / example.shape[3])
        skew = [abs(math.log(shape[i] / shape[i + 1]) - aspect) for i in (1, 2)]
        self.channels_last = skew[0] < skew[1]  # as in Swin
        self.channels = shape[3 if self.channels_last else 1]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.train(self.training)  # a copy of a traced network starts in training mode

    def _example(self, network: nn.Module) -> Tensor:
        first = next((m for m in network.modules() if isinstance(m, nn.Conv2d)), None)
        size = self.preprocessing.size if self.preprocessing else (224, 224)
        shape = (1, first.in_channels if first else 3, *size)
        return torch.rand(shape, generator=torch.Generator())

    def forward(self, x: Tensor) -> Tensor:
        y = self.network(x)
        y = y["map"] if isinstance(y, dict) else y
        if y.ndim == 3:  # tokens; those in front of the patches have no place
            patch = next(m for m in self.network.modules() if isinstance(m, nn.Conv2d)).stride
            height, width = x.shape[2] // patch[0], x.shape[3] // patch[1]
            if not height * width <= y.shape[1] <= height * width + 16:
                raise ModelError(f"The tokens of {self.layer!r} are no grid of patches.")
            return y[:, -height * width :].unflatten(1, (height, width)).permute(0, 3, 1, 2)
        return y.permute(0, 3, 1, 2) if self.channels_last else y

    def early_and_late(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """The parameters below the last block, such as `layer4.1`, and those from it on."""
        names, weights = zip(*self.network.named_parameters(), strict=True)
        last = next(n for n, w in zip(names[::-1], weights[::-1], strict=True) if w.ndim > 1)
        block = re.match(r"(.*?\.)?\d+\.|.*\.|", last)[0]  # type: ignore[index]
        start = next(i for i, name in enumerate(names) if name.startswith(block))
        return list(weights[:start]), list(weights[start:])

    def description(self) -> dict[str, Any]:
        """Plain values from which the same backbone can be built, without its weights."""
        return {
            "network": self.origin,
            "layer": self.layer,
            "preprocessing": self.preprocessing and asdict(self.preprocessing),
            "keep_resolution_above": self.keep_resolution_above,
        }


_LIBRARIES: list[list[str]] = [[], ["timm"], ["torchvision"]]


def _halve_strides(network: nn.Module, channels: int) -> None:
    for module in network.modules():
        if isinstance(module, nn.Conv2d) and module.in_channels > channels:
            module.stride = tuple(max(1, step // 2) for step in module.stride)


def _cut(network: nn.Module, layer: str) -> nn.Module:
    from timm.models import create_feature_extractor  # torchvision's, aware of timm's layers

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "NOTE: The nodes obtained by tracing")
            return create_feature_extractor(network, {layer: "map"})
    except (ValueError, RuntimeError, TypeError) as error:
        stages = ", ".join(name for name, _ in network.named_children())
        raise ModelError(
            f"Cannot cut the backbone at {layer!r}: {str(error).split('. ')[0]}. Name one of "
            f"{stages} or a layer in them, or pass a module that returns the feature map."
        ) from error
