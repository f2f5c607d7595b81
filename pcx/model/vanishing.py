"""Refusing concept vectors that are made of next to no relevance."""

from collections.abc import Callable, Sequence

import numpy as np

from pcx.data.table import layer_group
from pcx.errors import ModelError
from pcx.relevance.layers import Layer

_LEAST_SHARE = 1e-5
_MOST_DEAD_ROWS = 10  # so few rows may all lack relevance by chance, behind dead ReLUs


def require_relevance(layers: Sequence[Layer], column: Callable[[str], np.ndarray]) -> None:
    """Judge each layer that all paths cross, and all together. `column` reads extracted rows."""
    logits = np.abs(column("samples/logit"))
    if not logits.any():
        return
    arrived = {layer.name: column(f"{layer_group(layer.name)}/norms").sum() for layer in layers}
    groups = [[layer.name] for layer in layers if not layer.bypassed]
    for names in [*groups, list(arrived)]:
        share = sum(arrived[name] for name in names) / logits.sum()
        if share < _LEAST_SHARE and (share > 0 or len(logits) > _MOST_DEAD_ROWS):
            raise ModelError(
                f"Relevance vanishes before it reaches {' and '.join(map(repr, names))}: only "
                f"{share:.0e} of the logits arrives, so the concepts there do not explain them. "
                "Check that the weights are loaded, or choose a later layer or another composite. "
                "pcx.check lists each layer's share."
            )
