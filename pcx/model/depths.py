"""Summaries of each sample at a few depths of the network, taken during the one forward pass.

They ignore the class, so a network that has memorised its labels does not distort them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pcx.data.batches import Inputs, is_mask, main_input
from pcx.data.rows import INPUT_DEPTH, LAST_DEPTH
from pcx.errors import MismatchError
from pcx.model.grid import grid_of, input_positions
from pcx.model.regions import coverage
from pcx.relevance.engine import Engine
from pcx.relevance.layers import Layer
from pcx.relevance.network import Site, Trace

_SHARES_OF_DEPTH = (0.2, 0.5, 0.75)
_MOST_VALUES, _WIDTH, _INPUT_WIDTH = 4096, 512, 256  # read from a layer, and kept of it
_CELLS = 48  # along each side of a map, within which boxes are summarised
_SMALL_MODEL = 8  # layers with weights


def choose_depths(engine: Engine) -> list[str]:
    """The names of the depths to summarise, from the earliest to the last."""
    info = engine.layers.site_info
    hidden = [x for x in engine.layers.hidden() if not info[x.site].role.layout.is_raw]
    if engine.kind != "flat":  # a box is summarised where it lies, so the layers need places
        with_places = {layer.site for layer in engine.layers.maps()}
        hidden = [layer for layer in hidden if layer.site in with_places]
    on_main_path = [layer for layer in hidden if not layer.bypassed] or hidden
    # Of the modules between two layers with weights, the last has the finished activations.
    by_depth = {info[layer.site].layers_before: layer for layer in on_main_path}
    deepest = max(by_depth, default=0)
    earlier = [depth for depth in by_depth if depth < deepest]
    chosen = {
        min(earlier, key=lambda depth: abs(depth - share * deepest))
        for share in _SHARES_OF_DEPTH
        if earlier
    }
    names = [by_depth[depth].name for depth in sorted(chosen)]
    x = main_input(engine.pair)
    if engine.kind != "flat":
        return [*(names or [layer.name for layer in by_depth.values()]), LAST_DEPTH]
    if deepest < _SMALL_MODEL and takes_tokens(engine):
        names = [INPUT_DEPTH]  # a table of embeddings can memorise labels by itself
    elif deepest < _SMALL_MODEL and x.is_floating_point() and x[0].numel() <= _MOST_VALUES:
        names.insert(0, INPUT_DEPTH)
    if engine.last_dense is not None and engine.last_dense[0].shape[1] <= _MOST_VALUES:
        return [*names, LAST_DEPTH]
    return [*names, by_depth[deepest].name] if by_depth else names


def takes_tokens(engine: Engine) -> bool:
    """Whether the main input holds integers that stand for things, rather than for amounts."""
    is_integer = not main_input(engine.pair).is_floating_point()
    return is_integer and engine.network.integer_scale is None


class Depths:
    """Reads the named depths from the passes of one engine."""

    def __init__(self, engine: Engine, names: Sequence[str]) -> None:
        self._engine, self._names = engine, names
        layers = {layer.name: layer for layer in engine.layers.usable()}
        if unknown := set(names) - {INPUT_DEPTH, LAST_DEPTH} - layers.keys():
            raise MismatchError(
                f"The run was fitted with the layer {unknown.pop()!r}, which this model does not "
                "run on these inputs. Pass the model and the kind of input that it was fitted with."
            )
        self._layers = {name: layers[name] for name in names if name in layers}

    def taps(self, inputs: Inputs) -> dict[Site, Callable[[Tensor], Tensor]]:
        """For each layer, the function that summarises its output in a pass over `inputs`."""
        if self._engine.kind != "flat":
            return {x.site: partial(self._coarse, x, inputs) for x in self._layers.values()}
        tokens = real_tokens(inputs)
        return {layer.site: partial(_pooled, layer, tokens) for layer in self._layers.values()}

    def read(self, inputs: Inputs, trace: Trace) -> dict[str, Tensor]:
        """Each depth's summary, of shape `(samples, values)`."""
        if self._engine.kind != "flat":
            tapped = {name: trace.tapped[layer.site] for name, layer in self._layers.items()}
            return {name: summary_of(maps.mean((2, 3))) for name, maps in tapped.items()}
        samples, found = len(trace.logits), {}
        for name in self._names:
            if name == INPUT_DEPTH:
                x = _bag_of_tokens(inputs) if takes_tokens(self._engine) else main_input(inputs)
                found[name] = _projected_input(x.to(trace.logits.device))
                continue
            if name == LAST_DEPTH:
                values, width = _last_features(trace), self._last_width()
            else:
                layer = self._layers[name]
                values, width = trace.tapped.get(layer.site), _pooled_width(layer)
            if values is None or values.shape != (samples, width):  # control flow went around it
                values = trace.logits.new_zeros(samples, width)
            found[name] = summary_of(values)
        return found

    def read_boxes(self, trace: Trace, samples: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        """Each depth's summary within each box, of shape `(rows, values)`.

        With the whole image's summary, a crowd of boxes would share one verdict. A segmenter's
        regions keep that: they are few, and have other shapes in images that it has memorised.
        """
        found = {}
        for name, layer in self._layers.items():
            maps = trace.tapped[layer.site]
            weights = coverage(boxes, None, maps.shape[2:]).flatten(1)
            weights = weights / weights.sum(1, keepdim=True).clamp_min(1e-12)
            pooled = maps.new_empty(len(samples), maps.shape[1])
            for sample, own in enumerate(maps.flatten(2)):
                pooled[samples == sample] = weights[samples == sample] @ own.T
            found[name] = summary_of(pooled)
        return found

    def _coarse(self, layer: Layer, inputs: Inputs, output: Tensor) -> Tensor:
        maps = layer.concepts_first(output)
        if maps.ndim != 4:
            grid = grid_of(tuple(maps.shape[2:]), input_positions(self._engine, inputs))
            flat = maps.flatten(2)
            maps = flat.mean(2)[..., None, None] if grid is None else grid.maps(flat)
        cells = [min(side, _CELLS) for side in maps.shape[2:]]
        return functional.adaptive_avg_pool2d(maps, (cells[0], cells[1])).float()

    def _last_width(self) -> int:
        assert self._engine.last_dense is not None
        return self._engine.last_dense[0].shape[1]


def summary_of(activations: Tensor) -> Tensor:
    """Pooled activations of shape (rows, values), as a depth keeps them."""
    values = activations.detach().float()[:, :_MOST_VALUES]
    tamed = values.sign() * values.abs().sqrt()  # a few large values must not decide all
    return tamed if values.shape[1] <= _WIDTH else projected(tamed, _WIDTH)


def input_statistics(inputs: Inputs, are_tokens: bool) -> Tensor:
    """Each sample's mean, and the logarithms of its spread and roughness, as `(samples, 3)`.

    Of tokens, only the spread counts: it is the share of them that are different.
    """
    x = main_input(inputs).detach()
    if are_tokens:
        return _token_statistics(x.reshape(len(x), -1), real_tokens(inputs))
    x = x.float().reshape(len(x), -1, x.shape[-1] if x.ndim > 1 else 1)
    if x[0].numel() > 4 * _MOST_VALUES:  # some rows tell as much as all
        x = x[:, :: math.ceil(x[0].numel() / (4 * _MOST_VALUES))]
    spread, mean = torch.std_mean(x, (1, 2), correction=0)
    steps = x.diff(dim=2).abs().mean((1, 2)).nan_to_num(0.0)
    spread, steps = spread.clamp_min(1e-20), steps.clamp_min(1e-30)
    return torch.stack([mean, spread.log(), (steps / spread).log()], 1).nan_to_num(0.0)


def _token_statistics(tokens: Tensor, real: Tensor | None) -> Tensor:
    if real is None or real.shape != tokens.shape:
        real = torch.ones_like(tokens, dtype=torch.bool)
    ordered = tokens.long().masked_fill(~real, -1).sort(1).values
    different = (ordered.diff(dim=1) != 0).sum(1) + real.all(1)
    spread = (different / real.sum(1)).log()
    return functional.pad(spread[:, None], (1, 1))


def _bag_of_tokens(inputs: Inputs) -> Tensor:
    """The square root of each token's share of its sample. Some tokens share a column."""
    x, real = main_input(inputs), real_tokens(inputs)
    tokens = x.reshape(len(x), -1).long()
    if real is None or real.shape != tokens.shape:
        real = torch.ones_like(tokens, dtype=torch.bool)
    counts = torch.zeros(len(x), _MOST_VALUES, device=x.device)
    counts.scatter_add_(1, tokens % _MOST_VALUES, real.float())
    return (counts / counts.sum(1, keepdim=True)).sqrt()


def real_tokens(inputs: Inputs) -> Tensor | None:
    """A mask of the positions that are no padding. How much a batch is padded must not matter."""
    x = main_input(inputs)
    real = x != 0 if x.ndim == 2 and not x.is_floating_point() else None
    if isinstance(inputs, Mapping):
        for key, value in inputs.items():
            is_tensor = isinstance(value, Tensor) and value.shape == x.shape[:2]
            if is_tensor and is_mask(key, value):
                # A padding mask is true at the padding, and an attention mask everywhere else.
                real = value == 0 if "pad" in str(key).lower() else value != 0
                break
    return None if real is None else real | ~real.any(1, keepdim=True)


def _cells(layer: Layer) -> int:
    """A narrow image map keeps its four quarters."""
    return 4 if len(layer.shape) == 4 and 4 * layer.concepts <= _WIDTH else 1


def _pooled_width(layer: Layer) -> int:
    return layer.concepts * _cells(layer)


def _pooled(layer: Layer, real: Tensor | None, output: Tensor) -> Tensor:
    values = layer.concepts_first(output)
    if _cells(layer) == 4:
        return functional.adaptive_avg_pool2d(values, 2).flatten(1)
    if values.ndim == 3 and real is not None and real.shape[1] == values.shape[2]:
        weights = real.to(values)[:, None]
        return (values * weights).sum(2) / weights.sum(2)
    return values.mean(tuple(range(2, values.ndim))) if values.ndim > 2 else values.clone()


def _last_features(trace: Trace) -> Tensor | None:
    return None if trace.last_dense is None else trace.last_dense[0]


def _projected_input(x: Tensor) -> Tensor:
    """Fewer values than the input has, so that a store does not hold the samples themselves."""
    flat = x.detach().float().reshape(len(x), -1)[:, :_MOST_VALUES].nan_to_num(0.0, 0.0, 0.0)
    width = min(_INPUT_WIDTH, max(1, 3 * flat.shape[1] // 4))
    return functional.pad(projected(flat, width), (0, _INPUT_WIDTH - width))


def projected(values: Tensor, width: int) -> Tensor:
    """A random projection, which keeps distances nearly as they are."""
    values = values[..., :_MOST_VALUES]
    return values @ _random_signs(values.device)[: values.shape[-1], :width] / math.sqrt(width)


@cache
def _random_signs(device: torch.device) -> Tensor:
    # Stored summaries rest on these numbers. NumPy promises never to change this generator.
    bits = np.random.RandomState(0).randint(2, size=(_MOST_VALUES, _WIDTH), dtype=np.int8)
    with torch.inference_mode(False):
        return torch.from_numpy(2 * bits - 1).to(device, torch.float32)
