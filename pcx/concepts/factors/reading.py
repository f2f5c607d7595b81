"""A class's activations and gradients at the layer where factors are sought."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pcx.concepts.factors.dictionary import FactorBasis
from pcx.data.batches import Inputs
from pcx.model.concept_model import ConceptModel
from pcx.model.depths import real_tokens, takes_tokens
from pcx.model.grid import Grid, grid_of, input_positions
from pcx.relevance.bases import relevance_of
from pcx.relevance.engine import Engine, normalise
from pcx.relevance.layers import Layer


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
        return self.model.find_layers(engine_of(self.model, inputs), [self.layer])[0]

    def __call__(self, inputs: Inputs, label: int) -> Reading:
        engine, layer = engine_of(self.model, inputs), self.find_layer(inputs)
        branches = [x for x in _branches(self.model, engine) if x.name != layer.name]
        (activations, gradients), *others = read_layers(
            self.model, inputs, label, [layer, *branches]
        )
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


def engine_of(model: ConceptModel, inputs: Inputs) -> Engine:
    """Only these two rules give a gradient that can be read along any direction."""
    return model.engine(inputs, None if model.composite == "input_x_gradient" else "epsilon")


def _branches(model: ConceptModel, engine: Engine) -> list[Layer]:
    """The parallel layers of a run in which no one layer carries the whole decision."""
    layers = model.find_layers(engine)
    is_default = engine.layers.has_default and layers == engine.layers.defaults()
    return layers if is_default and len(layers) > 1 else []


def read_layers(
    model: ConceptModel, inputs: Inputs, label: int, layers: list[Layer]
) -> list[tuple[Tensor, Tensor]]:
    """Each layer's activations and gradients, of shape (samples, channels, *positions)."""
    engine, extractor = engine_of(model, inputs), model.extractor(inputs)
    with model.running_on(engine.device):
        trace = engine.forward(inputs, layers)
        activations = [trace.recorded[layer.site] for layer in layers]
        weights = extractor.output_weights(trace, label).to(trace.logits)
        gradients = torch.autograd.grad(trace.logits, activations, weights, materialize_grads=True)
    return [
        (layer.concepts_first(activation.detach()).float(), layer.concepts_first(gradient).float())
        for layer, activation, gradient in zip(layers, activations, gradients, strict=True)
    ]
