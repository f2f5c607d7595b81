"""Starting each prototype on a telling patch of its class.

From the published random start, a prototype is nearest to the plainest patches, such as sky. It
takes thousands of steps to leave them, and on few images it learns them by heart instead.
"""

from typing import NamedTuple, cast

import torch
from scipy.cluster.hierarchy import leaves_list, linkage
from torch import Tensor, nn

from pcx.casebased.network import PrototypeNetwork
from pcx.casebased.parts.similarity import vectors_at
from pcx.casebased.parts.tree import END, TreeHead
from pcx.casebased.training.feed import Feed
from pcx.errors import DataError

# Before the sigmoid: patches then differ without saturating it. A tree needs distances near 1.
_SPREAD = 0.7
_TREE_SPREAD = 0.18

_LEAF_LEAD = 8.0  # the logit of a leaf's class
_EXAGGERATION = 2.5  # of the step from the mean patch towards a branch's classes


class _Patches(NamedTuple):
    """Each image's most telling patch, after the add-on layers."""

    vectors: Tensor
    evidence: Tensor
    labels: Tensor
    directions: Tensor  # of the classes


@torch.no_grad()
def start_on_patches(model: PrototypeNetwork, feed: Feed, owners: Tensor) -> None:
    """`owners` is each prototype's class. Its prototypes come from different images."""
    vectors, evidence, labels, _ = _telling_patches(model, feed, _SPREAD)
    for label in labels.unique():
        ids = (owners == label).nonzero()[:, 0]
        rows = (labels == label).nonzero()[:, 0]
        best_rows = rows[evidence[rows].argsort(descending=True, stable=True)][: len(ids)]
        model.similarity.prototypes[ids[: len(best_rows)]] = vectors[best_rows]


@torch.no_grad()
def start_tree(model: PrototypeNetwork, head: TreeHead, feed: Feed) -> None:
    """Like classes get neighbouring leaves, and each branch leans towards its present side."""
    vectors, _, labels, directions = _telling_patches(model, feed, _TREE_SPREAD)
    classes = labels.unique()
    if len(classes) < 2:
        raise DataError(
            "All training images have the same label. A tree needs two classes or more."
        )
    points = nn.functional.normalize(directions[classes]).cpu().numpy()
    dendrogram = linkage(points, "ward", optimal_ordering=True)
    order = classes[leaves_list(dendrogram).tolist()]
    leaves = torch.arange(len(head.leaves), device=feed.device)
    owners = leaves * len(order) // len(leaves)
    head.leaves[leaves, order[owners]] = _LEAF_LEAD

    centres = torch.stack([vectors[labels == label].mean(0) for label in order]) - vectors.mean(0)
    leaf, level = ((head.paths % 2 == 1) & (head.paths != END)).nonzero().T
    branches = head.paths[leaf, level] // 2
    prototypes = model.similarity.prototypes
    sums = torch.zeros_like(prototypes).index_add_(0, branches, centres[owners[leaf]])
    counts = branches.bincount(minlength=len(prototypes)).clamp_min(1)
    prototypes.copy_(vectors.mean(0) + _EXAGGERATION * sums / counts[:, None])


def _telling_patches(model: PrototypeNetwork, feed: Feed, spread: float) -> _Patches:
    add_on = model.extractor.add_on
    ends_in_sigmoid = [type(layer) for layer in add_on[-2:]] == [nn.Conv2d, nn.Sigmoid]
    layers = add_on[:-1] if ends_in_sigmoid else add_on
    directions = _class_directions(model, feed)
    parts = []
    for values, labels in feed.backbone_outputs():
        z = layers(values)
        evidence = torch.einsum("ndhw,nd->nhw", values, directions[labels])
        best, cells = nn.functional.adaptive_avg_pool2d(evidence, z.shape[2:]).flatten(1).max(1)
        parts.append((vectors_at(z, cells[:, None])[:, 0], best, labels))
    vectors, evidence, labels = map(torch.cat, zip(*parts, strict=True))
    if ends_in_sigmoid:
        vectors = _standardise(cast(nn.Conv2d, add_on[-2]), vectors, spread).sigmoid()
    return _Patches(vectors, evidence, labels, directions)


def _class_directions(model: PrototypeNetwork, feed: Feed) -> Tensor:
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
