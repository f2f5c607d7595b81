"""A class's activations and gradients at the layer where factors are sought."""

import logging
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pcx.concepts.factors.dictionary import FactorBasis
from pcx.concepts.factors.grid import Grid, follows_input, grid_of, input_positions
from pcx.data.batches import Inputs
from pcx.model.concept_model import ConceptModel
from pcx.model.depths import real_tokens, takes_tokens
from pcx.relevance.bases import relevance_of
from pcx.relevance.engine import Engine, normalise
from pcx.relevance.layers import Layer

logger = logging.getLogger(__name__)
_SUMMARY_SHARE = 0.05  # of the relevance, which a class token may keep to itself
_LAYERS_AT_ONCE = 4


class Use(NamedTuple):
    """How a batch uses some factors."""

    shares: Tensor  # (samples, factors + 1), with the remainder last
    relevance: Tensor  # (samples, factors, *grid): the same shares, by position
    likeness: Tensor  # likewise: how much each position looks like the factor


class Reading(NamedTuple):
    """One batch at one layer. Activation times gradient is the relevance."""

    activations: Tensor  # (samples, channels, positions)
    gradients: Tensor  # likewise
    elsewhere: Tensor  # (samples,) the relevance of parallel branches
    grid: Grid | None
    is_real: Tensor | None  # (samples, tokens): false at the padding of a text

    def use(self, basis: FactorBasis) -> Use:
        """Share the relevance out. Tokens without a place count as the remainder."""
        likeness = basis.likeness(self.activations.transpose(1, 2).flatten(0, 1))
        likeness = likeness.unflatten(0, (len(self.activations), -1)).transpose(1, 2)
        relevance = relevance_of(basis, self.activations, self.gradients)
        total, relevance = relevance.sum((1, 2)) + self.elsewhere, relevance[:, :-1]
        if self.grid is None:
            likeness, relevance = likeness.mean(2), relevance.sum(2)
        else:
            likeness, relevance = self.grid.maps(likeness), self.grid.maps(relevance)
        sums = relevance.unsqueeze(-1).flatten(2).sum(2)
        sums = torch.cat([sums, (total - sums.sum(1))[:, None]], 1)
        scale = sums.abs().sum(1).clamp_min(1e-30).view(-1, *[1] * (relevance.ndim - 1))
        return Use(normalise(sums).cpu(), (relevance / scale).cpu(), likeness.cpu())


@dataclass(frozen=True)
class Reader:
    """Reads one layer of a run's model."""

    model: ConceptModel
    layer: str
    has_grid: bool

    def find_layer(self, inputs: Inputs) -> Layer:
        return self.model.find_layers(_engine(self.model, inputs), [self.layer])[0]

    def __call__(self, inputs: Inputs, label: int) -> Reading:
        engine, layer = _engine(self.model, inputs), self.find_layer(inputs)
        branches = [x for x in _branches(self.model, engine) if x.name != layer.name]
        (activations, gradients), *others = _read(self.model, inputs, label, [layer, *branches])
        elsewhere = activations.new_zeros(len(activations))
        for other_activations, other_gradients in others:
            elsewhere += (other_activations * other_gradients).flatten(1).sum(1)
        grid = grid_of(tuple(activations.shape[2:]), input_positions(engine, inputs))
        return Reading(
            activations.unsqueeze(-1).flatten(2),
            gradients.unsqueeze(-1).flatten(2),
            elsewhere,
            grid if self.has_grid else None,
            real_tokens(inputs) if takes_tokens(engine) and self.has_grid else None,
        )


def choose_reader(model: ConceptModel, inputs: Inputs, label: int) -> Reader:
    """Take the run's last layer, or an earlier one if relevance has no place there.

    `inputs` are a few samples of the class `label`.
    """
    engine = _engine(model, inputs)
    order = {site: place for place, site in enumerate(engine.layers.all)}
    layers = model.find_layers(engine)
    layer = max(
        layers, key=lambda x: (x.basis is not None, _has_positions(x), order.get(x.site, 0))
    )
    if layer.basis is None:
        if not _has_positions(layer) and engine.layers.has_default:
            layer = next(filter(_has_positions, engine.layers.defaults()), layer)
        if len(layer.shape) == 3 and layer.axis == 2:
            layer = _below_class_token(model, inputs, label, layer)
    with model.running_on(engine.device):
        has_grid = follows_input(engine, replace(layer, definition=None), inputs)
    logger.info("Factors are sought at the layer %s.", layer.name)
    return Reader(model, layer.name, has_grid)


def _has_positions(layer: Layer) -> bool:
    return (
        math.prod(layer.shape) > layer.shape[layer.axis or 0] * layer.shape[layer.batch_axis or 0]
    )


def _below_class_token(model: ConceptModel, inputs: Inputs, label: int, top: Layer) -> Layer:
    """The latest block at which the tokens still have the relevance that one of them collects."""
    layers = _engine(model, inputs).layers
    depth = layers.site_info[top.site].layers_before
    by_depth = {
        layers.site_info[x.site].layers_before: x
        for x in layers.hidden()
        if x.shape == top.shape and not x.bypassed and x.site not in layers.below_recurrence
    }
    candidates = [top, *(x for d, x in sorted(by_depth.items(), reverse=True) if d < depth)]
    kept: dict[Layer, float] = {}
    collector = None
    for start in range(0, len(candidates), _LAYERS_AT_ONCE + 1):
        some = candidates[start : start + _LAYERS_AT_ONCE + 1]
        for layer, (activations, gradients) in zip(
            some, _read(model, inputs, label, some), strict=True
        ):
            if collector is None:
                collector = gradients.norm(dim=1).argmax(1, keepdim=True)
            shares = normalise((activations * gradients).sum(1)).abs()
            even_share = 1 / gradients.any(1).sum(1).clamp_min(2)
            kept[layer] = float((shares.gather(1, collector)[:, 0] - even_share).mean())
            if kept[layer] <= _SUMMARY_SHARE:
                return layer
    return min(kept, key=kept.__getitem__)


def _engine(model: ConceptModel, inputs: Inputs) -> Engine:
    """Only these two rules give a gradient that can be read along any direction."""
    return model.engine(inputs, None if model.composite == "input_x_gradient" else "epsilon")


def _branches(model: ConceptModel, engine: Engine) -> list[Layer]:
    """The parallel layers of a run in which no one layer carries the whole decision."""
    layers = model.find_layers(engine)
    is_default = engine.layers.has_default and layers == engine.layers.defaults()
    return layers if is_default and len(layers) > 1 else []


def _read(
    model: ConceptModel, inputs: Inputs, label: int, layers: list[Layer]
) -> list[tuple[Tensor, Tensor]]:
    """Each layer's activations and gradients, of shape (samples, channels, *positions)."""
    engine, extractor = _engine(model, inputs), model.extractor(inputs)
    with model.running_on(engine.device):
        trace = engine.forward(inputs, layers)
        activations = [trace.recorded[layer.site] for layer in layers]
        weights = extractor.output_weights(trace, label).to(trace.logits)
        gradients = torch.autograd.grad(trace.logits, activations, weights, materialize_grads=True)
    return [
        (layer.concepts_first(activation.detach()).float(), layer.concepts_first(gradient).float())
        for layer, activation, gradient in zip(layers, activations, gradients, strict=True)
    ]
