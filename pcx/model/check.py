"""The self-check: how much of the logit reaches each layer."""

from typing import Any

import pandas as pd
import torch
from zennit.core import Composite

from pcx.data.batches import take, with_shared
from pcx.errors import ModelError
from pcx.model.concept_model import ConceptModel
from pcx.relevance.engine import one_hot
from pcx.relevance.graph import RecurrentLayerError
from pcx.relevance.private import own_torch_state

_SAMPLES = 4  # every layer's output is kept, so memory sets the limit


def check(
    model: Any,
    batch: Any,
    *,
    composite: str | Composite | None = None,
    device: str | torch.device | None = None,
    output: int | str | None = None,
) -> pd.DataFrame:
    """List the layers that can be explained, and how much of the logit reaches each.

    Parameters
    ----------
    model : nn.Module, ConceptModel or fitted PCX
    batch : tensor, Dataset, DataLoader or path
        Real inputs, of which four are used.
    composite, device, output : optional
        As for `ConceptModel`. By default those of `model`.

    Returns
    -------
    DataFrame
        A row for each layer, in running order: `layer`, `type`, `shape` (of one sample),
        `concepts`, `share` (of the predicted logits that reaches the layer; biases absorb the
        rest), `bypassed` (by a skip connection or a parallel branch) and `default` (whether
        `layer=None` chooses it). Layers below an LSTM or GRU are left out.

    Raises
    ------
    UnsupportedOperationError
        If any other operation between input and logits has no rule.

    Examples
    --------
    >>> from torch import nn
    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    >>> check(model, torch.rand(4, 4))["concepts"].tolist()
    [8, 8, 3]
    """
    concept_model = ConceptModel.of(model, composite=composite, device=device, output=output)
    example = concept_model.open(batch).example(_SAMPLES)
    engine = concept_model.engine(example)
    inputs = take(with_shared(example, engine.network.shared_keys), slice(_SAMPLES))
    if not engine.network.rules.is_lrp:
        raise ModelError(
            f"{engine.composite!r} does not distribute the logit. Use an LRP composite."
        )
    # Named layers come with their axis of concepts, which may be unclear otherwise.
    named = concept_model.find_layers(engine) if concept_model.layers else []
    defaults = engine.layers.defaults() if engine.layers.has_default else []
    by_site = {layer.site: layer for layer in [*engine.layers.usable(), *defaults, *named]}
    layers = [by_site[site] for site in engine.layers.site_info if site in by_site]
    with own_torch_state(engine.device):
        try:
            trace = engine.forward(inputs, layers, to_input=True)
        except RecurrentLayerError:
            out_of_reach = engine.layers.below_recurrence - {layer.site for layer in named}
            layers = [layer for layer in layers if layer.site not in out_of_reach]
            if not layers:
                raise
            trace = engine.forward(inputs, layers)
        candidates = trace.logits.detach()
        if concept_model.class_map is not None:
            outputs = concept_model.class_map.output_array
            candidates = torch.full_like(candidates, -torch.inf)
            candidates[:, outputs] = trace.logits.detach()[:, outputs]
        logits, predicted = candidates.max(1)
        scores = engine.concepts(trace, layers, one_hot(trace, predicted))
    return pd.DataFrame(
        {
            "layer": layer.name,
            "type": type(engine.network.modules[layer.site.module]).__name__,
            "shape": tuple(
                n for i, n in enumerate(trace.recorded[layer.site].shape) if i != layer.batch_axis
            ),
            "concepts": layer.concepts,
            "share": float((concepts.totals * logits.sign()).sum() / logits.abs().sum()),
            "bypassed": layer.bypassed,
            "default": any(layer.site == default.site for default in defaults),
        }
        for layer, concepts in zip(layers, scores, strict=True)
    )
