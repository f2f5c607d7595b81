"""The layer at which a run's factors are sought."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pcx.concepts.factors.dictionary import fit_dictionary
from pcx.concepts.factors.fitting import draw_positions
from pcx.concepts.factors.reading import Reader, Reading, engine_of, read_layers
from pcx.data.batches import Inputs, main_input
from pcx.model.concept_model import ConceptModel
from pcx.model.focus import Focus
from pcx.model.grid import follows_input, grid_of, input_positions
from pcx.relevance.engine import normalise
from pcx.relevance.layers import Layer, Layers

logger = logging.getLogger(__name__)
_SPREAD_ENOUGH = 0.05  # of the relevance, beyond an even share, on one token
_LATE_BLOCKS, _FEWEST_BLOCKS = 1 / 3, 4
_POSITIONS = 100  # of each sample


def choose_reader(model: ConceptModel, trials: Sequence[tuple[Inputs, int]]) -> Reader:
    """Take the run's last layer, or an earlier one if relevance has no place there.

    `trials` has a few samples of a few classes, each batch with its label.
    """
    inputs = trials[0][0]
    engine = engine_of(model, inputs)
    order = {site: place for place, site in enumerate(engine.layers.all)}
    layer = max(
        model.find_layers(engine),
        key=lambda x: (x.basis is not None, _has_positions(x), order.get(x.site, 0)),
    )
    if layer.basis is None and engine.kind != "flat":
        layer = _map_for_regions(engine.layers, layer)
    elif layer.basis is None:
        if not _has_positions(layer) and engine.layers.has_default:
            layer = next(filter(_has_positions, engine.layers.defaults()), layer)
        if len(layer.shape) == 3 and layer.axis == 2:
            layer = _best_block(model, trials, layer)
    with model.running_on(engine.device):
        has_grid = follows_input(engine, replace(layer, definition=None), inputs)
    logger.info("Factors are sought at the layer %s.", layer.name)
    return Reader(model, layer.name, has_grid)


def _has_positions(layer: Layer) -> bool:
    per_position = layer.shape[layer.axis or 0] * layer.shape[layer.batch_axis or 0]
    return math.prod(layer.shape) > per_position


def _map_for_regions(layers: Layers, layer: Layer) -> Layer:
    """Queries have no place, and each level of a pyramid serves only boxes of some sizes."""
    shared = layers.last_shared_map()
    if shared is None:
        return layer
    order = list(layers.all)
    return shared if layer.bypassed or order.index(layer.site) > order.index(shared.site) else layer


def _best_block(model: ConceptModel, trials: Sequence[tuple[Inputs, int]], top: Layer) -> Layer:
    """Below a class token, find the late block at which trial factors leave out the least."""
    engine = engine_of(model, trials[0][0])
    blocks = [top, *_late_blocks(engine.layers, top)]
    losses: list[np.ndarray] = []
    for inputs, label in trials:
        samples = range(len(main_input(inputs)))
        read = read_layers(model, inputs, samples, [Focus(label)] * len(samples), blocks)
        collector = read[0][1].norm(dim=1).argmax(1, keepdim=True)
        collected = [_excess_share(*pair, collector) for pair in read]
        if len(blocks) == 1 or (not losses and collected[0] <= _SPREAD_ENOUGH):
            return top
        grid = grid_of(read[0][0].shape[2:], input_positions(engine, inputs))
        nothing = torch.zeros(len(collector), device=engine.device)
        remainders = [
            _remainder(Reading(*pair, nothing, grid, None)) if share < 0.5 else share
            for pair, share in zip(read, collected, strict=True)
        ]
        losses.append(np.maximum(remainders, collected))
    return blocks[int(np.mean(losses, axis=0).argmin())]


def _late_blocks(layers: Layers, top: Layer) -> list[Layer]:
    """The layers of the same shape that lead up to `top`, the latest first."""
    by_depth = {
        layers.site_info[x.site].layers_before: x
        for x in layers.hidden()
        if x.shape == top.shape and not x.bypassed and x.site not in layers.below_recurrence
    }
    depths = sorted(d for d in by_depth if d < layers.site_info[top.site].layers_before)
    count = max(_FEWEST_BLOCKS, round(_LATE_BLOCKS * len(depths)))
    return [by_depth[depth] for depth in depths[::-1][:count]]


def _excess_share(activations: Tensor, gradients: Tensor, token: Tensor) -> float:
    """How much more of the relevance one token of each sample has than an even share."""
    shares = normalise((activations * gradients).sum(1)).abs()
    even_share = 1 / gradients.any(1).sum(1).clamp_min(2)
    return float((shares.gather(1, token)[:, 0] - even_share).mean())


def _remainder(reading: Reading) -> float:
    positions = draw_positions([reading], _POSITIONS)
    if positions is None:
        return 1.0
    return float(reading.use(fit_dictionary(*positions)).shares[:, -1].abs().mean())
