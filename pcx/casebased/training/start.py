"""Starting each prototype on a telling patch of its class.

From the published random start, a prototype is nearest to the plainest patches, such as sky. It
takes thousands of steps to leave them, and on few images it learns them by heart instead.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from scipy.cluster.hierarchy import leaves_list, linkage
from torch import Tensor, nn

from pcx.casebased.parts.similarity import vectors_at
from pcx.casebased.parts.tree import END
from pcx.casebased.training.feed import Feed
from pcx.errors import DataError

if TYPE_CHECKING:
    from pcx.casebased.model import CaseBasedModel

# Before the sigmoid: patches then differ without saturating it. A tree needs distances near 1.
_SPREAD, _TREE_SPREAD = 0.7, 0.18
_LEAF_LEAD, _EXAGGERATION = 8.0, 2.5


class _Patches(NamedTuple):
    """Each image's most telling patch, after the add-on layers."""

    vectors: Tensor
    evidence: Tensor
    labels: Tensor
    directions: Tensor  # of the classes


@torch.no_grad()
def start_on_patches(model: "CaseBasedModel", feed: Feed, owners: Tensor) -> None:
    """`owners` is each prototype's class. Its prototypes come from different images."""
    vectors, evidence, labels, _ = _telling_patches(model, feed, _SPREAD)
    for label in labels.unique():
        own, rows = (owners == label).nonzero()[:, 0], (labels == label).nonzero()[:, 0]
        rows = rows[evidence[rows].argsort(descending=True, stable=True)][: len(own)]
        model.similarity.prototypes[own[: len(rows)]] = vectors[rows]


@torch.no_grad()
def start_tree(model: "CaseBasedModel", feed: Feed) -> None:
    """Like classes get neighbouring leaves, and each branch leans towards its present side."""
    vectors, _, labels, directions = _telling_patches(model, feed, _TREE_SPREAD)
    present, head = labels.unique(), model.head
    if len(present) < 2:
        raise DataError(
            "All training images have the same label. A tree needs two classes or more."
        )
    points = nn.functional.normalize(directions[present]).cpu().numpy()
    order = present[leaves_list(linkage(points, "ward", optimal_ordering=True)).tolist()]
    leaves = torch.arange(len(head.leaves), device=feed.device)
    owners = leaves * len(order) // len(leaves)
    head.leaves[leaves, order[owners]] = _LEAF_LEAD
    centres = torch.stack([vectors[labels == label].mean(0) for label in order]) - vectors.mean(0)
    leaf, level = ((head.paths % 2 == 1) & (head.paths != END)).nonzero().T
    branches, prototypes = head.paths[leaf, level] // 2, model.similarity.prototypes
    sums = torch.zeros_like(prototypes).index_add_(0, branches, centres[owners[leaf]])
    counts = branches.bincount(minlength=len(prototypes)).clamp_min(1)
    prototypes.copy_(vectors.mean(0) + _EXAGGERATION * sums / counts[:, None])


def _telling_patches(model: "CaseBasedModel", feed: Feed, spread: float) -> _Patches:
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
        vectors = _standardise(add_on[-2], vectors, spread).sigmoid()
    return _Patches(vectors, evidence, labels, directions)


def _class_directions(model: "CaseBasedModel", feed: Feed) -> Tensor:
    """How each class's mean feature vector differs from that of all classes."""
    sums = torch.zeros(model.n_classes, model.extractor.backbone.channels, device=feed.device)
    counts = torch.zeros(model.n_classes, device=feed.device)
    for values, labels in feed.backbone_outputs():
        sums.index_add_(0, labels, values.mean((2, 3)))
        counts += labels.bincount(minlength=model.n_classes)
    means = sums / counts.clamp_min(1)[:, None]
    return means - means[counts > 0].mean(0)


def _standardise(layer: nn.Conv2d, outputs: Tensor, wanted: float) -> Tensor:
    """Change the layer so that these outputs of it have this spread, and if it can, no mean."""
    spread = outputs.std(0, correction=0).mean()
    scale = wanted / spread if spread > 1e-6 else 1.0
    layer.weight.mul_(scale)
    if layer.bias is None:
        return outputs * scale
    layer.bias.sub_(outputs.mean(0)).mul_(scale)
    return (outputs - outputs.mean(0)) * scale
