"""TesNet (Wang et al. 2021): each class's prototypes are an orthonormal basis."""

from typing import Any

import torch
from pydantic import NonNegativeInt
from torch import Tensor
from torch.nn import functional

from pcx.casebased.model import AddOn, Network
from pcx.casebased.models.protopnet import ProtoPNet, ProtoPNetRecipe, cluster_terms
from pcx.casebased.parts.similarity import DotProduct
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.plan import Epoch, Outcome


class TesNetRecipe(ProtoPNetRecipe):
    """orthogonality, subspaces : the weights of these terms of the loss."""

    joint_epochs: NonNegativeInt = 15
    prune: bool = False
    orthogonality: float = 1e-4
    subspaces: float = -1e-7


class TesNet(ProtoPNet):
    """Like `ProtoPNet`, with 64 channels. A score is the projection onto a prototype."""

    recipe = TesNetRecipe
    default_channels = 64

    def __init__(
        self,
        backbone: Network,
        n_classes: int,
        *,
        layer: str | None = None,
        prototypes_per_class: int = 10,
        add_on: AddOn | None = None,
    ) -> None:
        super().__init__(
            backbone,
            n_classes,
            layer=layer,
            prototypes_per_class=prototypes_per_class,
            add_on=add_on,
        )
        del self.settings["activation"]
        self.similarity = DotProduct(functional.normalize(self.similarity.prototypes.detach()))

    def start_on_patches(self, feed: Feed) -> None:
        super().start_on_patches(feed)
        self._normalise()

    def assess(self, z: Tensor, targets: Any, epoch: Epoch) -> Outcome:
        distances = self.similarity.distances(z).flatten(2)
        scores, terms, _ = self.assess_head(-distances.min(2).values, targets)
        lengths = z.flatten(2).norm(dim=1, keepdim=True).clamp_min(1e-12)
        terms |= cluster_terms((distances / lengths).min(2).values, self.members.T[targets], 1)
        return Outcome(scores, terms | self._basis_terms(), lambda *_: self._normalise())

    def _basis_terms(self) -> dict[str, Tensor]:
        own = self.members.T  # classes may have lost prototypes, so their bases are padded
        real, ids = own.int().topk(int(own.sum(1).max()), dim=1)
        bases = self.similarity.prototypes.index_select(0, ids.flatten()).view(*ids.shape, -1)
        bases = bases * real[..., None]
        projections = (bases.mT @ bases).flatten(1)
        products = projections @ projections.T
        squares = products.diagonal() + products.diagonal()[:, None] - 2 * products
        return {
            "orthogonality": (bases @ bases.mT - torch.diag_embed(real)).abs().sum(),
            "subspaces": (squares.clamp_min(1e-12) / 2).sqrt().triu(1).sum(),
        }

    def project(self, feed: Feed, distinct: bool = False) -> None:
        super().project(feed, distinct)
        self._normalise()

    @torch.no_grad()
    def _normalise(self) -> None:
        self.similarity.prototypes.copy_(functional.normalize(self.similarity.prototypes))
