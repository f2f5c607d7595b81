"""VEBI (Oramas, Wang and Tuytelaars 2019): a few filters of any layer for each class."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.linear_model import lars_path
from torch import Tensor, nn
from zennit import types

from pcx.data.classes import Classes
from pcx.data.sources import Indexed
from pcx.errors import ModelError
from pcx.interpretation.method import Method, Response
from pcx.relevance.engine import Engine

_MOST_SAMPLES = 10_000


class VEBI(Method):
    """Each class gets up to `filters` channels of `layers`, by default all activations."""

    needs_fit = True

    def __init__(
        self,
        model: nn.Module,
        layers: list[str] | None = None,
        classes: Classes = None,
        filters: int = 20,
    ) -> None:
        super().__init__(model, None, classes)
        self.layers, self.filters = [layers] if isinstance(layers, str) else layers, filters

    def choose_layers(self, engine: Engine) -> list[str | None]:
        names: Any = self.layers or [
            layer.name
            for layer in engine.layers.usable()
            if isinstance(engine.network.modules[layer.site.module], types.Activation)
            and len(layer.shape) > 2
        ]
        if not names:
            raise ModelError("The model has no activation modules. Name VEBI's layers=[...].")
        return names

    def fit(self, data: Any) -> Self:
        """Sparse, non-negative weights under which each descriptor gives the predicted class."""
        source = self.open(data)
        if isinstance(source, Indexed):
            source = source.sampled(_MOST_SAMPLES, np.random.default_rng(0))
        parts = [(_descriptors(r), r.logits) for r, _ in self.passes(source)]
        values, logits = (
            torch.cat(part).cpu().double().numpy() for part in zip(*parts, strict=True)
        )
        weights = np.zeros((logits.shape[1], values.shape[1]), np.float32)
        for label in np.unique(predicted := logits.argmax(1)):
            path = lars_path(
                values, (predicted == label).astype(float), max_iter=self.filters, method="lasso",
                positive=True, return_path=False,
            )  # fmt: skip
            weights[label] = path[2]
        self.weights_, self.needs_fit = torch.from_numpy(weights), False
        return self

    def weights(self, x: Tensor, response: Response, labels: Tensor) -> Tensor:
        return _descriptors(response) * self.weights_.to(labels.device)[labels]

    def members(self) -> Tensor:
        return self.weights_.T > 0


def _descriptors(response: Response) -> Tensor:
    """Each channel's share of its layer's sum of squares."""
    energies = [values.square().sum((2, 3)) for values in response.layers]
    return torch.cat([nn.functional.normalize(energy, p=1) for energy in energies], 1)
