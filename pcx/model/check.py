"""The self-check: how much of the logit reaches each layer."""

from typing import Any

import pandas as pd
import torch
from torch import nn
from zennit.core import Composite

from pcx.data.batches import map_tensors
from pcx.data.opening import open_source
from pcx.errors import ModelError
from pcx.relevance.engine import Engine
from pcx.relevance.private import own_torch_state

_SAMPLES = 4  # every layer's output is kept, so memory sets the limit


def check(
    model: nn.Module,
    batch: Any,
    *,
    composite: str | Composite = "epsilon",
    device: str | torch.device | None = None,
    output: int | str | None = None,
) -> pd.DataFrame:
    """List the layers that can be explained, in running order, from four samples.

    Columns: `layer`, `type`, `shape` (of one sample), `concepts`, `share` (of the predicted
    logits that reaches the layer; biases absorb the rest), `bypassed` (by a skip connection or a
    parallel branch) and `default` (the choice of `layer=None`).

    Raises `UnsupportedOperationError` if an operation between input and logits has no rule.
    """
    inputs = map_tensors(open_source(batch, model).example(_SAMPLES), lambda x: x[:_SAMPLES])
    engine = Engine(model, inputs, composite, device=device, output=output)
    if not engine.network.rules.is_lrp:
        raise ModelError(
            f"{engine.composite!r} does not distribute the logit. Use an LRP composite."
        )
    layers, default = engine.layers.usable(), engine.layers.default()
    with own_torch_state(engine.device):
        trace = engine.forward(inputs, layers, to_input=True)
        logits, outputs = trace.logits.detach().max(1)
        totals = [concepts.totals for concepts in engine.concepts(trace, layers, outputs)]
    return pd.DataFrame(
        {
            "layer": layer.name,
            "type": type(engine.network.modules[layer.site.module]).__name__,
            "shape": tuple(n for i, n in enumerate(layer.shape) if i != layer.batch_axis),
            "concepts": layer.concepts,
            "share": float((total * logits.sign()).sum() / logits.abs().sum()),
            "bypassed": layer.bypassed,
            "default": layer == default,
        }
        for layer, total in zip(layers, totals, strict=True)
    )
