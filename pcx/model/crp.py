"""Conditional heatmaps, local analysis and attribution graphs for one input."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from zennit import types
from zennit.core import Composite

from pcx.errors import DataError
from pcx.model.concept_model import ConceptModel, require_heatmaps
from pcx.relevance.conditional import Condition
from pcx.relevance.engine import normalise
from pcx.support.devices import host_array


class CRP:
    """Concept Relevance Propagation (Achtibat et al. 2023): where a concept counts in one input.

    Parameters
    ----------
    model : nn.Module, ConceptModel or fitted PCX
    composite : str or zennit Composite, optional
        By default the `heatmap_composite` of `model`: "epsilon_plus_flat" for CNNs,
        "signed_gamma" for transformers and other networks with LayerNorm, and "epsilon" for MLPs.
    device, concept, concept_axis, output : optional
        As for `ConceptModel`. By default those of `model`.

    Examples
    --------
    >>> from torch import nn
    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 2))
    >>> CRP(model).heatmaps(torch.rand(1, 3, 8, 8), [{"y": [1], "0": [5]}]).shape
    (1, 8, 8)
    """

    def __init__(
        self,
        model: Any,
        composite: str | Composite | None = None,
        *,
        device: str | torch.device | None = None,
        concept: Any = None,
        concept_axis: int | Mapping[str, int] | None = None,
        output: int | str | None = None,
    ) -> None:
        require_heatmaps(composite)
        self.concept_model = ConceptModel.of(
            model,
            heatmap_composite=composite,
            device=device,
            concept=concept,
            concept_axis=concept_axis,
            output=output,
        )

    def heatmaps(
        self, x: Any, conditions: Condition | Sequence[Condition], exclude_parallel: bool = True
    ) -> np.ndarray:
        """Compute a heatmap for each condition.

        Parameters
        ----------
        x : tensor with a batch axis of one, image or path
        conditions : dict or list of dict
            Such as `{"y": [281], "layer4": [7, 9]}`. "y" lists model outputs. Relevance must pass
            through one of the listed concepts in every listed layer. Without "y", it starts from
            the concepts' activations.
        exclude_parallel : bool, default True
            With False, relevance may also go around a listed layer.

        Returns
        -------
        ndarray of shape (conditions, *positions of the input)
        """
        return self.concept_model.heatmaps(x, conditions, exclude_parallel)

    def local_relevance(
        self, x: Any, mask: Any, layer: str, y: int, concepts: Sequence[int] | None = None
    ) -> pd.DataFrame:
        """Find the concepts whose heatmaps lie inside a region. Each takes one backward pass.

        Parameters
        ----------
        x : tensor with a batch axis of one, image or path
        mask : array or tensor of a heatmap's shape
        layer : str
        y : int
            The model output to explain.
        concepts : list of int, optional
            By default all of the layer.

        Returns
        -------
        DataFrame
            A row for each concept, largest first: `concept`, `relevance` inside the mask, and
            its `share` among the concepts listed.
        """
        inputs = self.concept_model.one_input(x)
        with self.concept_model.propagation(inputs, [layer]) as propagation:
            weights = torch.from_numpy(host_array(mask).astype(np.float32))
            weights = weights.to(propagation.engine.device)
            shape = propagation.heatmap(y, {}).shape[1:]
            if weights.shape != shape:
                raise DataError(
                    f"The mask has the shape {tuple(weights.shape)}; it needs {tuple(shape)}."
                )
            ids = list(range(propagation.layers[layer].concepts) if concepts is None else concepts)
            maps = (propagation.conditional({"y": y, layer: concept}) for concept in ids)
            inside = torch.stack([(heatmap * weights).sum() for heatmap in maps]).cpu()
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
        """Find the concepts of lower layers that a concept is built from.

        Parameters
        ----------
        x : tensor with a batch axis of one, image or path
        layer : str
        concept : int
        y : int, optional
            The model output to explain. By default relevance starts at the concept.
        widths : list of int, default (4, 2)
            At each depth, how many concepts a node keeps in every layer that feeds it directly.
        layers : list of str, optional
            The lower layers. By default the convolutions and dense layers.

        Returns
        -------
        DataFrame
            A row for each edge: `layer`, `concept`, `lower_layer`, `lower_concept` and `share`.
        """
        inputs = self.concept_model.one_input(x)
        if layers is None:
            engine = self.concept_model.heatmap_engine(inputs)
            layers = [
                each.name
                for each in engine.layers.usable()
                if isinstance(engine.network.modules[each.site.module], types.Linear)
            ]
        edges = []
        with self.concept_model.propagation(inputs, [layer, *layers]) as propagation:
            top = propagation.layers[layer]
            root, nodes = {top: propagation.mask(top, concept)}, [(top, concept)]
            for width in widths:
                parents, nodes = list(dict.fromkeys(nodes)), []
                for parent, index in parents:
                    feeding = propagation.feeding(parent)
                    masks = root | {parent: propagation.mask(parent, index)}
                    sums = propagation.relevance(y, masks, feeding) if feeding else []
                    for lower, values in zip(feeding, sums, strict=True):
                        shares, ids = normalise(values)[0].topk(min(width, lower.concepts))
                        for share, child in zip(shares.tolist(), ids.tolist(), strict=True):
                            edges.append((parent.name, index, lower.name, child, share))
                            nodes.append((lower, child))
        return pd.DataFrame(
            edges, columns=["layer", "concept", "lower_layer", "lower_concept", "share"]
        )
