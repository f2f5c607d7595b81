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
from pcx.support.devices import is_out_of_memory

_LIBRARIES: list[list[str]] = [[], ["timm"], ["torchvision"]]
_MAX_EXTRA_TOKENS = 16  # class and register tokens


class Backbone(nn.Module):
    """A network that is cut at one of its layers, so that it gives feature maps.

    Parameters
    ----------
    network : str or Module
        `timm/NAME`, a torchvision name, or a module that `torch.fx` can trace, which is copied.
    layer : str, optional
        Where to cut. By default at the last feature map.
    pretrained : bool, default=True
        Whether to download the weights of a named network.
    weights : str or Path, optional
        A state dict file for a named network, instead of the download.
    preprocessing : Preprocessing, optional
        How image files become inputs. By default as the network declares.
    keep_resolution_above : int, optional
        Convolutions with more input channels than this get half their stride, for finer maps.

    Attributes
    ----------
    channels : int
        The number of channels of the feature map.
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
        is_module = isinstance(network, nn.Module)
        self.is_random = not (is_module or pretrained or weights)
        self.origin = None if is_module else network
        whole = _whole_network(network, weights, pretrained)
        self.preprocessing = preprocessing or preprocessing_of(whole)
        self.keep_resolution_above = keep_resolution_above
        if keep_resolution_above is not None:
            _halve_strides(whole, keep_resolution_above)
        example = self._example(whole)
        try:
            with torch.no_grad():
                is_cut = layer is None and getattr(whole(example), "ndim", 0) == 4
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise ModelError(
                f"The backbone fails on images of shape {tuple(example.shape[1:])} ({error}). Name "
                "its layer=, or pass Backbone(network, preprocessing=pcx.Preprocessing(size))."
            ) from error
        if not layer and not is_cut:
            layer = Engine(whole, example).layers.default().name
        self.layer = layer
        self.network = whole if self.layer is None else _cut(whole, self.layer)
        self.channels_last = False
        with torch.no_grad():
            shape = self.eval()(example).shape
        if len(shape) != 4:
            raise ModelError(f"{self.layer!r} gives no feature map. Cut at an earlier layer.")
        self.channels_last = _has_channels_last(shape, example.shape)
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
        """Compute the feature maps of a batch of images.

        Parameters
        ----------
        x : Tensor of shape (n_samples, n_colours, height, width)
            Preprocessed images.

        Returns
        -------
        Tensor of shape (n_samples, channels, rows, columns)
            The feature maps. A transformer's patch tokens are laid out in this form too.
        """
        y = self.network(x)
        if isinstance(y, dict):
            y = y["map"]
        if y.ndim == 3:
            return self._as_grid(y, x)
        return y.permute(0, 3, 1, 2) if self.channels_last else y

    def _as_grid(self, tokens: Tensor, x: Tensor) -> Tensor:
        """Lay a transformer's patch tokens out as a map. The tokens before them have no place."""
        embedding = next(m for m in self.network.modules() if isinstance(m, nn.Conv2d))
        rows = x.shape[2] // embedding.stride[0]
        columns = x.shape[3] // embedding.stride[1]
        n_patches = rows * columns
        if not n_patches <= tokens.shape[1] <= n_patches + _MAX_EXTRA_TOKENS:
            raise ModelError(f"The tokens of {self.layer!r} are no grid of patches.")
        return tokens[:, -n_patches:].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)

    def early_and_late(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """Split the parameters at the last block, such as `layer4.1`, which may train sooner.

        Returns
        -------
        early : list of Parameter
            Those below the last block.
        late : list of Parameter
            Those from the last block on.
        """
        names, weights = zip(*self.network.named_parameters(), strict=True)
        last = next(n for n, w in zip(names[::-1], weights[::-1], strict=True) if w.ndim > 1)
        # The block's name runs to the first number in the path, or else to the last dot.
        match = re.match(r"(.*?\.)?\d+\.|.*\.", last)
        block = match[0] if match else ""
        start = next(i for i, name in enumerate(names) if name.startswith(block))
        return list(weights[:start]), list(weights[start:])

    def description(self) -> dict[str, Any]:
        """Describe the backbone in plain values, for a checkpoint.

        Returns
        -------
        dict
            The arguments that build it again, without its weights. `network` is None if it was
            given as a module.
        """
        return {
            "network": self.origin,
            "layer": self.layer,
            "preprocessing": self.preprocessing and asdict(self.preprocessing),
            "keep_resolution_above": self.keep_resolution_above,
        }


def _whole_network(
    network: str | nn.Module | Spec, weights: str | Path | None, pretrained: bool
) -> nn.Module:
    if isinstance(network, str):
        if not is_hub_name(network) or network.split("/")[:-1] not in _LIBRARIES:
            raise ModelError(f"A backbone is timm/NAME or a torchvision name, not {network!r}.")
        return load_model(network, weights, pretrained=pretrained)
    if isinstance(network, nn.Module):
        copy = private_copy(network, "cpu").float().requires_grad_()
        return copy.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return build(network).eval()


def _has_channels_last(output: torch.Size, image: torch.Size) -> bool:
    """Tell whether axes 1 and 2 fit the image's aspect ratio best, as they do in Swin."""
    aspect = math.log(image[2] / image[3])
    misfit_if_last = abs(math.log(output[1] / output[2]) - aspect)
    misfit_if_first = abs(math.log(output[2] / output[3]) - aspect)
    return misfit_if_last < misfit_if_first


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
