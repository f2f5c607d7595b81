"""Starting each prototype on a telling patch of its class.

From the published random start, a prototype is nearest to the plainest patches, such as sky. It
takes thousands of steps to leave them, and on few images it learns them by heart instead.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from pcx.casebased.parts.similarity import vectors_at
from pcx.casebased.training.feed import Feed

if TYPE_CHECKING:
    from pcx.casebased.model import CaseBasedModel

_SPREAD = 0.7  # before the sigmoid: patches then differ without saturating it


@torch.no_grad()
def start_on_patches(model: "CaseBasedModel", feed: Feed, owners: Tensor) -> None:
    """`owners` is each prototype's class. Its prototypes come from different images."""
    add_on = model.extractor.add_on
    squashes = [type(layer) for layer in add_on[-2:]] == [nn.Conv2d, nn.Sigmoid]
    directions, parts = _class_directions(model, feed), []
    for values, labels in feed.backbone_outputs():
        z = (add_on[:-1] if squashes else add_on)(values)
        evidence = torch.einsum("ndhw,nd->nhw", values, directions[labels])
        best, cells = nn.functional.adaptive_avg_pool2d(evidence, z.shape[2:]).flatten(1).max(1)
        parts.append((vectors_at(z, cells[:, None])[:, 0], best, labels))
    vectors, evidence, labels = map(torch.cat, zip(*parts, strict=True))
    if squashes:
        vectors = _standardise(add_on[-2], vectors).sigmoid()
    for label in labels.unique():
        own, rows = (owners == label).nonzero()[:, 0], (labels == label).nonzero()[:, 0]
        rows = rows[evidence[rows].argsort(descending=True, stable=True)][: len(own)]
        model.similarity.prototypes[own[: len(rows)]] = vectors[rows]


def _class_directions(model: "CaseBasedModel", feed: Feed) -> Tensor:
    """How each class's mean feature vector differs from that of all classes."""
    sums = torch.zeros(model.n_classes, model.extractor.backbone.channels, device=feed.device)
    counts = torch.zeros(model.n_classes, device=feed.device)
    for values, labels in feed.backbone_outputs():
        sums.index_add_(0, labels, values.mean((2, 3)))
        counts += labels.bincount(minlength=model.n_classes)
    means = sums / counts.clamp_min(1)[:, None]
    return means - means[counts > 0].mean(0)


def _standardise(layer: nn.Conv2d, outputs: Tensor) -> Tensor:
    """Change the layer so that these outputs of it are centred and have the wanted spread."""
    centre = 0 if layer.bias is None else outputs.mean(0)
    spread = (outputs - centre).square().mean().sqrt()
    scale = _SPREAD / spread if spread > 1e-6 else 1.0
    layer.weight.mul_(scale)
    if layer.bias is not None:
        layer.bias.sub_(centre).mul_(scale)
    return (outputs - centre) * scale
