"""How closely each position of a feature map resembles each prototype."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcx.relevance.redirect import nonzero, redirect

Activation = Literal["log", "linear", "exp"]
Rounding = Literal["cdist", "protopnet", "prototree"]


class Similarity(nn.Module):
    """A distance, and a falling function of it. A `cell` is a flat position in the map."""

    prototypes: nn.Parameter  # (prototypes, channels)
    rounding: Rounding | None = None  # see `Euclidean`, the only one that heeds it

    def __init__(
        self, prototypes: Tensor, activation: Activation = "linear", epsilon: float = 1e-4
    ) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(prototypes)
        self.activation, self.epsilon = activation, epsilon

    def distances(self, z: Tensor) -> Tensor:
        """Compare every cell with every prototype, `(samples, prototypes, rows, columns)`."""
        raise NotImplementedError

    def pair_distances(self, vectors: Tensor, ids: Tensor | slice) -> Tensor:
        """Compare `vectors` `(..., len(ids), channels)` with the prototypes `ids`, one to one."""
        raise NotImplementedError

    def shares(self, vectors: Tensor, ids: Tensor | slice) -> Tensor:
        """How each pair's relevance is divided among the channels."""
        products = vectors * self.prototypes[ids]
        return products / nonzero(products.sum(-1, keepdim=True))

    def activate(self, distances: Tensor) -> Tensor:
        """Turn distances into similarities."""
        if self.activation == "log":
            distances = distances.relu()
            return torch.log((distances + 1) / (distances + self.epsilon))
        if self.activation == "exp":
            return torch.exp(-torch.sqrt(distances.abs() + self.epsilon))
        return -distances

    def maps(self, z: Tensor) -> Tensor:
        """Compute the similarity maps `(samples, prototypes, rows, columns)`."""
        return self.activate(self.distances(z))

    def nearest(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Each prototype's least distance and its cell, both `(samples, prototypes)`."""
        least, cells = self.distances(z).flatten(2).min(2)
        return least, cells

    def with_relevance(self, z: Tensor, scores: Tensor) -> Tensor:
        """Return `scores` such that their relevance goes to the nearest cells, as in PRP."""

        def pullback(signal: Tensor) -> Tensor:
            constant = z.detach().float()
            relevance = signal * scores.detach()
            ids = relevance.any(0).nonzero()[:, 0]
            cells = self.distances(constant).flatten(2).argmin(2)[:, ids]
            parts = self.shares(vectors_at(constant, cells), ids) * relevance[:, ids, None]
            return (placed(parts, cells, constant) / nonzero(constant)).to(z.dtype)

        return redirect(z, scores, pullback)

    def keep(self, ids: Tensor) -> None:
        """Remove all prototypes but `ids`."""
        self.prototypes = nn.Parameter(self.prototypes.detach()[ids])


class Euclidean(Similarity):
    """Squared distances.

    Expanding the square cancels most digits near a prototype, which is where the activation is
    steepest. So the least distances are computed again directly. `rounding` instead repeats the
    arithmetic of another tool, for a model that must give that tool's outputs.
    """

    def distances(self, z: Tensor) -> Tensor:
        """Expand the square, so that all distances come from a convolution."""
        if self.rounding == "cdist":
            distances = torch.cdist(z.flatten(2).mT, self.prototypes) ** 2
            return distances.mT.unflatten(2, z.shape[2:])
        kernels = self.prototypes[..., None, None]
        prototype_squares = kernels.square().sum((1, 2, 3))
        if self.rounding is None:
            return functional.conv2d(z, -2 * kernels, prototype_squares) + z.square().sum(
                1, keepdim=True
            )
        patch_squares = functional.conv2d(z**2, torch.ones_like(kernels))
        products = torch.conv2d(z, kernels)
        if self.rounding == "protopnet":
            return patch_squares + (prototype_squares[:, None, None] - 2 * products)
        return patch_squares + prototype_squares[:, None, None] - 2 * products

    def pair_distances(self, vectors: Tensor, ids: Tensor | slice) -> Tensor:
        """Sum the squared differences directly."""
        return (vectors - self.prototypes[ids]).square().sum(-1)

    def nearest(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Find the nearest cells, and outside training compute their distances exactly."""
        least, cells = super().nearest(z)
        if not (self.training or self.rounding):
            least = self.pair_distances(vectors_at(z, cells), slice(None))
        return least, cells

    def shares(self, vectors: Tensor, ids: Tensor | slice) -> Tensor:
        """Give the most relevance to the channels that match best."""
        closeness = 1 / ((vectors - self.prototypes[ids]).square() + 1e-12)
        return closeness / closeness.sum(-1, keepdim=True)


class DotProduct(Similarity):
    """Minus the scalar product."""

    def distances(self, z: Tensor) -> Tensor:
        """Negate every cell's product with every prototype."""
        return functional.conv2d(z, -self.prototypes[..., None, None])

    def pair_distances(self, vectors: Tensor, ids: Tensor | slice) -> Tensor:
        """Negate each pair's product."""
        return -(vectors * self.prototypes[ids]).sum(-1)


class Cosine(Similarity):
    """One minus the cosine."""

    def distances(self, z: Tensor) -> Tensor:
        """Compute every cell's cosine distance to every prototype."""
        lengths = z.norm(dim=1, keepdim=True) * self.prototypes.norm(dim=1)[:, None, None]
        return 1 - torch.conv2d(z, self.prototypes[..., None, None]) / (lengths + self.epsilon)

    def pair_distances(self, vectors: Tensor, ids: Tensor | slice) -> Tensor:
        """Compute each pair's cosine distance."""
        return 1 - functional.cosine_similarity(vectors, self.prototypes[ids], -1, self.epsilon)

    def activate(self, distances: Tensor) -> Tensor:
        """Return the cosine."""
        return 1 - distances


class ChannelShare(Similarity):
    """Each channel is a prototype, and scores its softmax over the channels."""

    def __init__(self, channels: int) -> None:
        super().__init__(torch.empty(channels, 0))

    def distances(self, z: Tensor) -> Tensor:
        """Negate each cell's softmax."""
        return -z.softmax(1)

    def pair_distances(self, vectors: Tensor, ids: Tensor | slice) -> Tensor:
        """Negate each vector's softmax at its prototype's channel."""
        return -(vectors.softmax(-1) * self.shares(vectors, ids)).sum(-1)

    def shares(self, vectors: Tensor, ids: Tensor | slice) -> Tensor:
        """Give all relevance to the prototype's channel."""
        channels = torch.arange(vectors.shape[-1], device=vectors.device)
        return (channels[ids, None] == channels).to(vectors.dtype).expand_as(vectors)


def vectors_at(z: Tensor, cells: Tensor) -> Tensor:
    """The feature vectors `(samples, k, channels)` at `cells` `(samples, k)`."""
    return z.flatten(2).mT[torch.arange(len(z), device=z.device)[:, None], cells]


def placed(vectors: Tensor, cells: Tensor, like: Tensor) -> Tensor:
    """The reverse of `vectors_at`: zeros, with the vectors added at their cells."""
    flat = vectors.new_zeros(len(like), like[0, 0].numel(), like.shape[1])
    flat.scatter_add_(1, cells[..., None].expand_as(vectors), vectors)
    return flat.mT.unflatten(2, like.shape[2:])
