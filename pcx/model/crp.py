"""Conditional heatmaps, local analysis and attribution graphs for one input."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn
from zennit import types
from zennit.core import Composite

from pcx.data.batches import Inputs
from pcx.data.opening import single_input
from pcx.errors import DataError, ModelError
from pcx.relevance import graph
from pcx.relevance.composites import ACTIVATION_SCORES
from pcx.relevance.conditional import Propagation
from pcx.relevance.engine import Engine, normalise
from pcx.relevance.gamma import heatmap_composite
from pcx.relevance.layers import Layer
from pcx.relevance.private import own_torch_state, weights_version

Condition = Mapping[str, Any]


class CRP:
    """Concept Relevance Propagation (Achtibat et al. 2023) for any model that pcx explains.

    `composite` None is epsilon-plus-flat for CNNs, "signed_gamma" for transformers and other
    networks with LayerNorm, and epsilon for MLPs. `concept` is a zennit-crp `Concept`, or a
    mapping from layers to such. Methods take one input `x` with its batch axis, or an image.
    """

    def __init__(
        self,
        model: nn.Module,
        composite: str | Composite | None = None,
        *,
        device: str | torch.device | None = None,
        concept: Any = None,
        concept_axis: int | Mapping[str, int] | None = None,
        output: int | str | None = None,
    ) -> None:
        if composite in ACTIVATION_SCORES:
            raise ModelError(
                f"{composite!r} has no heatmaps. Use a composite with a backward pass."
            )
        self.model, self.composite = model, composite or heatmap_composite(model)
        self._options: dict[str, Any] = {"device": device, "output": output}
        self._concept, self._concept_axis = concept, concept_axis
        self._engine: Engine | None = None
        self._marks: Any = None
        self._layers: dict[str, Layer] = {}

    def heatmaps(
        self, x: Any, conditions: Condition | Sequence[Condition], exclude_parallel: bool = True
    ) -> np.ndarray:
        """One heatmap for each condition, such as `{"y": [281], "layer4": [7, 9]}`.

        `"y"` lists model outputs. Relevance must pass through one of the listed concepts in every
        listed layer; with `exclude_parallel=False` it may also go around a layer. Without `"y"`,
        it starts from the concepts' activations.
        """
        conditions = [conditions] if isinstance(conditions, Mapping) else list(conditions)
        names = list({name: None for c in conditions for name in c if name != "y"})
        with self._propagation(single_input(x, self.model), names) as (shared, layers):
            maps = [
                shared.heatmap(
                    condition.get("y"),
                    {
                        layers[n]: shared.mask(layers[n], ids)
                        for n, ids in condition.items()
                        if n != "y"
                    },
                    exclude_parallel,
                )
                for condition in conditions
            ]
            return (torch.cat(maps) if maps else shared.heatmap(0, {})[:0]).cpu().numpy()

    def local_relevance(
        self, x: Any, mask: Any, layer: str, y: int, concepts: Sequence[int] | None = None
    ) -> pd.DataFrame:
        """How much of each concept's heatmap for output `y` lies inside `mask`, largest first.

        This takes one backward pass for each concept; `concepts` limits them. Columns: `concept`,
        `relevance`, and `share` (L1-normalised over the concepts listed).
        """
        with self._propagation(single_input(x, self.model), [layer]) as (shared, layers):
            found, weights = (
                layers[layer],
                torch.as_tensor(np.array(mask), device=shared.engine.device),
            )
            if weights.shape != (shape := shared.heatmap(y, {}).shape[1:]):
                raise DataError(
                    f"The mask has the shape {tuple(weights.shape)}; it needs {tuple(shape)}."
                )
            ids = list(range(found.concepts) if concepts is None else concepts)
            inside = torch.stack(
                [(shared.heatmap(y, {found: shared.mask(found, i)}) * weights).sum() for i in ids]
            ).cpu()
        table = pd.DataFrame({"concept": ids, "relevance": inside, "share": normalise(inside)})
        return table.sort_values("relevance", ascending=False, ignore_index=True)

    def graph(
        self,
        x: Any,
        layer: str,
        concept: int,
        y: int | None = None,
        widths: Sequence[int] = (4, 2),
        layers: Sequence[str] | None = None,
    ) -> pd.DataFrame:
        """The concepts of lower layers that a concept is built from, as a table of edges.

        Each node keeps its `widths[depth]` most relevant concepts in every one of `layers` that
        feeds it directly; by default these are the convolutions and dense layers. Columns:
        `layer`, `concept`, `lower_layer`, `lower_concept`, `share`.
        """
        inputs = single_input(x, self.model)
        if layers is None:
            engine = self._engine_for(inputs)
            modules = engine.network.modules
            usable = engine.layers.usable()
            layers = [u.name for u in usable if isinstance(modules[u.site.module], types.Linear)]
        edges = []
        with self._propagation(inputs, [layer, *layers]) as (shared, found):
            by_node = {shared.activation(each).grad_fn: each for each in found.values()}
            root = {found[layer]: shared.mask(found[layer], concept)}
            nodes = [(found[layer], concept)]
            for width in widths:
                parents, nodes = list(dict.fromkeys(nodes)), []
                for parent, index in parents:
                    top: Any = shared.activation(parent).grad_fn
                    reached = graph.below(top, stop_at=by_node.keys() - {top})  # type: ignore[arg-type]
                    feeding = [by_node[n] for n in reached if n in by_node and n is not top]
                    masks = root | {parent: shared.mask(parent, index)}
                    sums = shared.relevance(y, masks, feeding) if feeding else []
                    for lower, values in zip(feeding, sums, strict=True):
                        shares, ids = normalise(values)[0].topk(min(width, lower.concepts))
                        for share, child in zip(shares.tolist(), ids.tolist(), strict=True):
                            edges.append((parent.name, index, lower.name, child, share))
                            nodes.append((lower, child))
        return pd.DataFrame(
            edges, columns=["layer", "concept", "lower_layer", "lower_concept", "share"]
        )

    def neuron_heatmaps(
        self, inputs: Inputs, layer: str, concepts: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        """For each input of a batch, what drives one concept at one flat position; -1 is all."""
        with self._propagation(inputs, [layer]) as (shared, layers):
            found = layers[layer]
            mask = torch.zeros_like(activation := shared.activation(found).detach())
            for sample, (concept, position) in enumerate(zip(concepts, positions, strict=True)):
                if found.definition is not None or position < 0:
                    mask[sample] = shared.mask(found, concept)[sample]
                    continue
                channel = found.concepts_first(mask)[sample, concept]
                channel[np.unravel_index(min(position, channel.numel() - 1), channel.shape)] = 1
            # A neuron's relevance is its activation, which may be negative.
            return shared.heatmap(None, {found: mask * activation.sign()}).cpu().numpy()

    def direction_heatmap(self, inputs: Inputs, layer: str, vector: np.ndarray) -> np.ndarray:
        """What drives a layer's positive activations along `vector`, for one input."""
        with self._propagation(inputs, [layer]) as (shared, layers):
            found = layers[layer]
            mask = (shared.activation(found) > 0).to(shared.activation(found).dtype)
            found.concepts_first(mask).movedim(1, -1).mul_(mask.new_tensor(vector))
            return shared.heatmap(None, {found: mask})[0].relu().cpu().numpy()

    @contextmanager
    def _propagation(
        self, inputs: Inputs, names: Sequence[str]
    ) -> Iterator[tuple[Propagation, dict[str, Layer]]]:
        engine = self._engine_for(inputs)
        if new := [name for name in dict.fromkeys(names) if name not in self._layers]:
            found = engine.select(new, self._concept_axis, self._concept)
            self._layers.update(zip(new, found, strict=True))
        layers = {name: self._layers[name] for name in names}
        with own_torch_state(engine.device):
            yield Propagation(engine, inputs, list(layers.values())), layers

    def _engine_for(self, inputs: Inputs) -> Engine:
        marks = weights_version(self.model)
        if self._engine is None or marks != self._marks:  # the model may have been trained since
            self._engine = Engine(self.model, inputs, self.composite, **self._options)
            self._marks, self._layers = marks, {}
        return self._engine
