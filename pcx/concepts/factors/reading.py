"""A class's activations and gradients at the layer where factors are sought."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcx.concepts.factors.dictionary import FactorBasis
from pcx.data.batches import Batch, Inputs
from pcx.data.sources import Indexed
from pcx.model.concept_model import ConceptModel
from pcx.model.depths import real_tokens, takes_tokens
from pcx.model.focus import Focus
from pcx.model.grid import Grid, grid_of, input_positions
from pcx.relevance.bases import relevance_of
from pcx.relevance.engine import Engine, normalise
from pcx.relevance.layers import Layer


class Use(NamedTuple):
    """How some targets use some factors."""

    shares: Tensor  # (targets, factors + 1), with the remainder last
    relevance: Tensor  # (targets, factors, *grid): the same shares, by position
    likeness: Tensor  # likewise: how much each position looks like the factor
    sums: Tensor  # the shares before they were normalised


class Reading(NamedTuple):
    """Some targets at one layer. Activation times gradient is the relevance."""

    activations: Tensor  # (targets, channels, positions)
    gradients: Tensor  # likewise
    elsewhere: Tensor  # (targets,) the relevance of parallel branches
    grid: Grid | None
    is_real: Tensor | None  # (targets, tokens): false at the padding of a text
    is_local: bool = False  # whether a target is a box or a region, and so only a part of its input

    def take(self, places: np.ndarray) -> "Reading":
        """Some of the targets."""
        tensors = {name: x[places] for name, x in self._asdict().items() if isinstance(x, Tensor)}
        return self._replace(**tensors)  # type: ignore[arg-type]

    def use(self, basis: FactorBasis, baseline: np.ndarray | None = None) -> Use:
        """Share the relevance out. Tokens without a place count as the remainder.

        A regression's `baseline` has the sums at its reference value, which are taken off.
        """
        likeness = basis.likeness(self.activations.transpose(1, 2).flatten(0, 1))
        likeness = likeness.unflatten(0, (len(self.activations), -1)).transpose(1, 2)
        if self.is_local:  # another object in the same image is no example of this one's factors
            attention = self.gradients.norm(dim=1, keepdim=True)
            likeness = likeness * (attention / attention.amax(2, True).clamp_min(1e-30)).sqrt()
        relevance = relevance_of(basis, self.activations, self.gradients)
        total, relevance = relevance.sum((1, 2)) + self.elsewhere, relevance[:, :-1]
        if self.grid is None:
            likeness, relevance = likeness.mean(2), relevance.sum(2)
        else:
            likeness, relevance = self.grid.maps(likeness), self.grid.maps(relevance)
        per_position = [1] * (relevance.ndim - 2)
        if baseline is not None:
            usual = relevance.new_tensor(baseline)
            total = total - usual.sum()
            relevance = relevance - usual[:-1].view(-1, *per_position) / relevance[0, 0].numel()
        sums = relevance.unsqueeze(-1).flatten(2).sum(2)
        sums = torch.cat([sums, (total - sums.sum(1))[:, None]], 1)
        scale = sums.abs().sum(1).clamp_min(1e-30).view(-1, 1, *per_position)
        return Use(normalise(sums).cpu(), (relevance / scale).cpu(), likeness.cpu(), sums.cpu())


@dataclass(frozen=True)
class Reader:
    """Reads one layer of a run's model."""

    model: ConceptModel
    layer: str
    has_grid: bool

    def find_layer(self, inputs: Inputs) -> Layer:
        return self.model.find_layers(engine_of(self.model, inputs), [self.layer])[0]

    def __call__(self, inputs: Inputs, samples: Sequence[int], foci: Sequence[Focus]) -> Reading:
        """Read a target of each of these `samples` of the batch, all in one forward pass."""
        engine, layer = engine_of(self.model, inputs), self.find_layer(inputs)
        branches = _branches(self.model, engine) if layer.bypassed else []
        layers = [layer, *(x for x in branches if x.name != layer.name)]
        (activations, gradients), *others = read_layers(self.model, inputs, samples, foci, layers)
        elsewhere = activations.new_zeros(len(activations))
        for other_activations, other_gradients in others:
            elsewhere += (other_activations * other_gradients).flatten(1).sum(1)
        grid = grid_of(tuple(activations.shape[2:]), input_positions(engine, inputs))
        is_real = real_tokens(inputs) if takes_tokens(engine) and self.has_grid else None
        return Reading(
            activations.unsqueeze(-1).flatten(2),
            gradients.unsqueeze(-1).flatten(2),
            elsewhere,
            grid if self.has_grid else None,
            None if is_real is None else is_real[list(samples)],
            engine.kind != "flat",
        )

    def activations(self, inputs: Inputs) -> Tensor:
        """Those of a `Reading`, for each sample."""
        engine, layer = engine_of(self.model, inputs), self.find_layer(inputs)
        with self.model.running_on(engine.device):
            recorded = engine.forward(inputs, [layer]).recorded[layer.site]
        return layer.concepts_first(recorded.detach()).float().unsqueeze(-1).flatten(2)

    def of_targets(
        self, source: Indexed, indices: np.ndarray, foci: Sequence[Focus], title: str
    ) -> Iterator[tuple[np.ndarray, Reading]]:
        """Read targets of the samples `indices`, which ascend. Each reading says which it has."""

        def read(batch: Batch) -> tuple[np.ndarray, Reading]:
            start, stop = indices.searchsorted([batch.indices[0], batch.indices[-1] + 1])
            samples = batch.indices.searchsorted(indices[start:stop]).tolist()
            return np.arange(start, stop), self(batch.inputs, samples, foci[start:stop])

        some = source.without_workers().restricted(np.unique(indices))
        device = self.model.engine(source.example()).device
        return (result for _, result in self.model.run(some, read, title, device))


def engine_of(model: ConceptModel, inputs: Inputs) -> Engine:
    """Only these two rules give a gradient that can be read along any direction."""
    return model.engine(inputs, None if model.composite == "input_x_gradient" else "epsilon")


def _branches(model: ConceptModel, engine: Engine) -> list[Layer]:
    """The parallel layers of a run in which no one layer carries the whole decision."""
    layers = model.find_layers(engine)
    is_default = engine.layers.has_default and layers == engine.layers.defaults()
    return layers if is_default and len(layers) > 1 else []


def read_layers(
    model: ConceptModel,
    inputs: Inputs,
    samples: Sequence[int],
    foci: Sequence[Focus],
    layers: list[Layer],
) -> list[tuple[Tensor, Tensor]]:
    """Each layer's activations and gradients, of shape (targets, channels, *positions)."""
    engine, extractor = engine_of(model, inputs), model.extractor(inputs)
    with model.running_on(engine.device):
        trace = engine.forward(inputs, layers)
        recorded = [trace.recorded[layer.site] for layer in layers]
        rows = torch.tensor(samples, device=engine.device)
        activations = [
            layer.concepts_first(x.detach())[rows].float()
            for layer, x in zip(layers, recorded, strict=True)
        ]
        gradients = [torch.empty_like(x) for x in activations]
        for served, weights in extractor.passes(trace, samples, foci):
            signals = torch.autograd.grad(
                trace.scores,
                recorded,
                weights.to(trace.scores),
                retain_graph=True,
                materialize_grads=True,
            )
            for layer, gradient, signal in zip(layers, gradients, signals, strict=True):
                gradient[served] = layer.concepts_first(signal)[rows[served]].float()
    return list(zip(activations, gradients, strict=True))
