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
from pcx.interpretation.method import Method
from pcx.interpretation.response import Response
from pcx.relevance.engine import Engine

_MOST_SAMPLES = 10_000


class VEBI(Method):
    """A few channels of several layers for each class, chosen by a non-negative lasso.

    Parameters
    ----------
    model : nn.Module, ConceptModel or fitted PCX
        The classifier, whose settings are inherited.
    layers : list of str, optional
        By default those of `model`, or if it names none, all activations with positions.
    classes : list or dict, optional
        As for `Method`. By default those of `model`.
    filters : int, default 20
        The most channels that a class gets.
    progress : bool, optional
        As for `Method`. By default as for `model`.
    """

    needs_fit = True

    def __init__(
        self,
        model: Any,
        layers: list[str] | None = None,
        classes: Classes = None,
        filters: int = 20,
        *,
        progress: bool | None = None,
    ) -> None:
        super().__init__(model, None, classes, progress=progress)
        self.layers = [layers] if isinstance(layers, str) else layers
        self.filters = filters

    def choose_layers(self, engine: Engine) -> list[str | None]:
        """Name `layers`, or else the inherited ones, or else all activations with positions."""
        names = self.layers or self._named_layers() or _activations(engine)
        if not names:
            raise ModelError("The model has no activation modules. Name VEBI's layers=[...].")
        return list(names)

    def fit(self, data: Any) -> Self:
        """Find sparse weights under which the channels' energies give the predicted class.

        Parameters
        ----------
        data : tensor, tuple, Dataset, DataLoader or path
            Training images, of which up to 10,000 are drawn if they can be read by index.

        Returns
        -------
        self
        """
        with self._fitting(data) as source:
            if isinstance(source, Indexed):
                source = source.sampled(_MOST_SAMPLES, np.random.default_rng(0))
            parts = [(_descriptors(each), each.logits) for each, _ in self.passes(source)]
            descriptors, logits = (
                torch.cat(part).cpu().double().numpy() for part in zip(*parts, strict=True)
            )
            predicted = logits.argmax(1)
            weights = np.zeros((logits.shape[1], descriptors.shape[1]), np.float32)
            for label in np.unique(predicted):
                _, _, weights[label] = lars_path(
                    descriptors,
                    (predicted == label).astype(float),
                    max_iter=self.filters,
                    method="lasso",
                    positive=True,
                    return_path=False,
                )
            self.weights_ = torch.from_numpy(weights)
        return self

    def weights(self, x: Tensor, response: Response, labels: Tensor) -> Tensor:
        """Give each channel's energy times its weight for the class, `(samples, channels)`."""
        return _descriptors(response) * self.weights_.to(labels.device)[labels]

    def members(self) -> Tensor:
        """Say which classes each channel was chosen for, `(channels, classes)`."""
        return self.weights_.T > 0


def _activations(engine: Engine) -> list[str]:
    return [
        layer.name
        for layer in engine.layers.usable()
        if isinstance(engine.network.modules[layer.site.module], types.Activation)
        and len(layer.shape) > 2
    ]


def _descriptors(response: Response) -> Tensor:
    """Each channel's share of its layer's sum of squares."""
    energies = [values.square().sum((2, 3)) for values in response.layers]
    return torch.cat([nn.functional.normalize(energy, p=1) for energy in energies], 1)
