"""PCX's concepts, with their conditional heatmaps."""

import numpy as np
import torch
from torch import Tensor

from pcx.data.display import smooth
from pcx.data.maps import unit_range
from pcx.errors import ModelError
from pcx.interpretation.method import Method
from pcx.interpretation.response import Response, Targets
from pcx.relevance.bases import ConceptBasis, codes_of
from pcx.relevance.engine import one_hot
from pcx.relevance.layers import Layer
from pcx.relevance.network import Trace


class Concepts(Method):
    """The concepts of a layer with the most relevance. A concept's score is its activation.

    Parameters
    ----------
    model : nn.Module, ConceptModel or fitted PCX
        The classifier. Its `composite` ranks the concepts, and its `heatmap_composite` draws
        them. With a `basis`, the units are its codes and, last, the remainder; else channels.
    layer, classes, progress : optional
        As for `Method`. By default those of `model`.

    Examples
    --------
    >>> from torch import nn
    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 2))
    >>> Concepts(model, "1").explain(torch.rand(4, 3, 8, 8), top=3)
    Explained(Concepts, maps of shape (4, 3, 8, 8))
    """

    _reads_concepts = True

    def weights(self, x: Tensor, response: Response, labels: Tensor) -> Tensor:
        """Give the concept vectors for `labels`, `(samples, concepts)`."""
        settings = self.concept_model
        engine = settings.engine(x)
        layers = settings.find_layers(engine, self.choose_layers(engine))
        outputs = labels.new_tensor(self.class_map(x).outputs)[labels]
        with settings.running_on(engine.device):
            trace = engine.forward(x, layers)
            return engine.concepts(trace, layers, one_hot(trace, outputs))[0].vectors

    def maps(self, x: Tensor, response: Response, targets: Targets) -> Tensor:
        """Give the heatmaps' smoothed positive parts, `(samples, k, height, width)`."""
        engine, (layer,) = self.engine(x)
        name = self.choose_layers(engine)[0] or layer.name  # the spelling that the settings use
        outputs = self.class_map(x).outputs
        maps = []
        for image, label, units in zip(x, targets.labels, targets.units.tolist(), strict=True):
            conditions = [{"y": [outputs[label]], name: [unit]} for unit in units]
            heatmaps = self.concept_model.heatmaps(image[None], conditions)
            maps.append([smooth(heatmap.clip(0), 5 / 224) for heatmap in heatmaps])
        return unit_range(torch.from_numpy(np.array(maps)))

    def _response(self, trace: Trace, layers: list[Layer], x: Tensor) -> Response:
        if layers[0].definition is not None:
            raise ModelError(
                "Concepts scores each concept at a place in the image, which the groups of "
                "concept= do not have. Define the concepts with basis=, or use channels."
            )
        response = super()._response(trace, layers, x)
        if layers[0].basis is None:
            return response
        return response._replace(fields=[_codes(layers[0].basis, response.layers[0])])


def _codes(basis: ConceptBasis, channels: Tensor) -> Tensor:
    """The codes, refused if they lack the gradient that an attack on them needs."""
    codes = codes_of(basis, channels)
    if channels.requires_grad and not codes.requires_grad:
        raise ModelError(
            "The basis gives its codes no gradient. Make encode differentiable, or leave out the "
            "metric 'misalignment'."
        )
    return codes
