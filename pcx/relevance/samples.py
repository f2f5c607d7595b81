"""Finding the samples in a model's tensors, by running it on one sample and on two."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pcx.data.batches import Inputs, main_input, map_tensors, take
from pcx.relevance.arrangements import AS_RETURNED, Arrangement, Frames
from pcx.relevance.network import Network, Site
from pcx.relevance.signature import MODEL_FAULTS, module_parts


class SampleAxis(NamedTuple):
    axis: int | None  # None if the tensor has none
    arrangement: Arrangement = AS_RETURNED


def sample_axes(
    network: Network, pair: Inputs, recorded: dict[Site, Tensor]
) -> dict[Site, SampleAxis]:
    """Find the axis of samples in each tensor that was `recorded` for the two samples `pair`."""
    shapes = {site: tuple(tensor.shape) for site, tensor in recorded.items()}
    found = {site: SampleAxis(0 if shape[:1] == (2,) else None) for site, shape in shapes.items()}
    unclear = {site for site, shape in shapes.items() if shape[:1] != (2,) or 2 in shape[1:]}
    if not unclear:
        return found
    alone: dict[Site, Tensor] = {}

    def keep(site: Site, tensor: Tensor) -> None:
        alone[site] = tensor.clone()

    def compare(site: Site, tensor: Tensor) -> None:
        if site in alone and alone[site].ndim == tensor.ndim:
            found[site] = _grown_axis(alone.pop(site), tensor)

    for site in unclear:  # for a model that cannot run on one sample
        if shapes[site][:1] != (2,) and shapes[site][1:2] == (2,):
            found[site] = SampleAxis(1)
    pair = _with_noise(pair)
    with suppress(*MODEL_FAULTS, ValueError):
        _watch(network, take(pair, slice(1)), unclear, keep)
    if alone:
        with suppress(*MODEL_FAULTS, ValueError):
            _watch(network, pair, unclear, compare)
    return found


def _with_noise(pair: Inputs) -> Inputs:
    """Make samples and frames differ, even if they are blank."""
    main = main_input(pair)
    if not main.is_floating_point():
        return pair
    noise = torch.rand(main.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    noisy = main + noise.to(main) * 0.1 * (float(main.abs().max()) or 1)
    return map_tensors(pair, lambda x: noisy if x is main else x)


def _watch(
    network: Network, inputs: Inputs, sites: set[Site], see: Callable[[Site, Tensor], None]
) -> None:
    calls: Counter[str] = Counter()

    def hook(name: str, module: nn.Module, args: Any, output: Any) -> None:
        for part, tensor in module_parts(output).items():
            if Site(name, calls[name], part) in sites:
                see(Site(name, calls[name], part), tensor)
        calls[name] += 1

    with ExitStack() as stack:
        for name in {site.module for site in sites}:
            stack.enter_context(network.modules[name].register_forward_hook(partial(hook, name)))
        network.plain_output(inputs)


def _grown_axis(one: Tensor, two: Tensor) -> SampleAxis:
    grown = [axis for axis in range(one.ndim) if one.shape[axis] != two.shape[axis]]
    if len(grown) != 1 or two.shape[grown[0]] != 2 * one.shape[grown[0]]:
        return SampleAxis(None)
    axis = grown[0]
    if one.shape[axis] == 1:
        return SampleAxis(axis)

    def error(frames: Frames) -> float:
        first = frames.apply(two, 2).narrow(axis, 0, 1)
        return float((first - frames.apply(one, 1)).abs().max())

    best, other = sorted([Frames(axis, False), Frames(axis, True)], key=error)
    return SampleAxis(axis, best) if 100 * error(best) < error(other) else SampleAxis(None)
