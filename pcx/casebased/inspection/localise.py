"""Where in an image a prototype finds what it resembles."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from pcx.casebased.network import PrototypeNetwork
from pcx.casebased.parts.similarity import placed, vectors_at
from pcx.data.maps import random_maps, resized, smoothed_maps, unit_range
from pcx.errors import PCXError
from pcx.model.inference import fast_inference, remembered
from pcx.relevance.engine import Engine
from pcx.relevance.layers import Layer
from pcx.relevance.private import own_torch_state
from pcx.relevance.prp import prp_composite
from pcx.relevance.redirect import nonzero

LOCALISATIONS = ("upsampling", "backprop", "smoothgrad", "prp", "random")
_COPIES = 10  # noisy ones, for SmoothGrad
_NOISE = 0.2  # as a share of the image's range


def require_localisation(name: str) -> None:
    """Refuse a name that is not one of `LOCALISATIONS`."""
    if name not in LOCALISATIONS:
        raise PCXError(f"localisation must be one of {', '.join(LOCALISATIONS)}, not {name!r}.")


def localise(
    model: PrototypeNetwork,
    x: Tensor,
    ids: Tensor,
    cells: Tensor,
    method: str,
    z: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Maps `(samples, k, height, width)` in 0 to 1, for the prototypes `ids` at `cells`.

    Both are `(samples, k)`. `z` is the feature map of `x`, if it is at hand.
    """
    require_localisation(method)
    generator = generator or torch.Generator().manual_seed(0)
    if not ids.numel():
        return x.new_zeros(*ids.shape, *x.shape[2:], device="cpu")
    if method == "upsampling":
        with torch.no_grad():
            if z is None:
                z = fast_inference(model.extractor)(x)
            maps = model.similarity.maps(z)
        chosen = maps[torch.arange(len(x))[:, None], ids]
        return unit_range(resized(chosen, x.shape[2:])).cpu()
    if method == "random":
        return random_maps((*ids.shape, *x.shape[2:]), generator)
    if method == "smoothgrad":
        samples = zip(x, ids, cells, strict=True)
        maps = torch.stack([_smooth_gradients(model, *sample, generator) for sample in samples])
    else:
        maps = _propagated(model, x, ids, cells, prp=method == "prp")
    return smoothed_maps(maps).cpu()


def _smooth_gradients(
    model: PrototypeNetwork, x: Tensor, ids: Tensor, cells: Tensor, generator: torch.Generator
) -> Tensor:
    noise = torch.randn(_COPIES, *x.shape, generator=generator).to(x.device)
    copies = x + noise * _NOISE * (x.max() - x.min())
    parts = []
    for batch in copies.split(5):
        shape = len(batch), -1
        parts.append(_propagated(model, batch, ids.expand(shape), cells.expand(shape), prp=False))
    return torch.cat(parts).mean(0)


def _propagated(
    model: PrototypeNetwork, x: Tensor, ids: Tensor, cells: Tensor, prp: bool
) -> Tensor:
    """The size of the gradient or the relevance at each pixel. One forward pass serves all."""

    def build() -> tuple[Engine, Layer]:
        composite = prp_composite(*_pixel_range(model, x)) if prp else "input_x_gradient"
        engine = Engine(model, x[:1], composite)
        return engine, engine.select(["extractor"], axis=1)[0]

    engine, layer = remembered(model, prp, build)
    similarity = cast(PrototypeNetwork, engine.network.model).similarity
    ids, cells = ids.to(engine.device), cells.to(engine.device)
    with own_torch_state(engine.device):
        trace = engine.forward(x, [layer], to_input=True)
        z = trace.recorded[layer.site]
        vectors = vectors_at(z.detach(), cells).requires_grad_()
        if prp:
            signals = similarity.shares(vectors.detach(), ids) / nonzero(vectors)
        else:
            scores = similarity.activate(similarity.pair_distances(vectors, ids))
            (signals,) = torch.autograd.grad(scores.sum(), vectors)
            # At its own source a similarity has no slope, so there all channels count alike.
            signals = torch.where(signals.any(-1, keepdim=True), signals, 1.0)
        factor = nonzero(trace.source) if prp else 1
        maps = []
        for k in range(ids.shape[1]):
            signal = placed(signals[:, [k]], cells[:, [k]], z)
            (at_pixels,) = torch.autograd.grad(z, trace.source, signal, retain_graph=True)
            maps.append((at_pixels * factor).abs().mean(1))
        return torch.stack(maps, 1)


def _pixel_range(model: PrototypeNetwork, x: Tensor) -> tuple[float, float]:
    display = model.display(x)
    return float(np.min(display.black)), float(np.max(display.white))
