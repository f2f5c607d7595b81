"""TesNet (Wang et al. 2021): each class's prototypes are an orthonormal basis."""

import torch
from pydantic import NonNegativeInt
from torch import Tensor
from torch.nn import functional

from pcx.casebased.models.protopnet import ProtoPNet, ProtoPNetRecipe, cluster_terms
from pcx.casebased.network import AddOn, BackboneLike
from pcx.casebased.parts.similarity import DotProduct
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.plan import Epoch, Outcome


class TesNetRecipe(ProtoPNetRecipe):
    """How a `TesNet` is trained: ProtoPNet's recipe with two more terms, and without pruning.

    Parameters
    ----------
    orthogonality : float
        The loss's weight for how far each class's prototypes are from orthonormal.
    subspaces : float
        The loss's weight for the distances between the classes' subspaces.
    """

    joint_epochs: NonNegativeInt = 15
    prune: bool = False
    orthogonality: float = 1e-4
    subspaces: float = -1e-7


class TesNet(ProtoPNet):
    """A ProtoPNet whose prototypes form an orthonormal basis for each class.

    A prototype's score is the largest projection of a patch onto it.

    Parameters
    ----------
    backbone : str, Module or Backbone
        `timm/NAME`, a torchvision name, or a module that `torch.fx` can trace, which is copied.
    n_classes : int
        The number of classes.
    layer : str, optional
        Where to cut the backbone. By default at its last feature map.
    prototypes_per_class : int, default=10
        How many prototypes each class starts with.
    add_on : sequence of str or dict, optional
        The layers after the backbone, as in `[{"type": "Conv2d", "out_channels": 64}, "Sigmoid"]`.
        By default two 1 x 1 convolutions to 64 channels.

    References
    ----------
    Wang et al. (2021), "Interpretable Image Recognition by Constructing Transparent Embedding
    Space".
    """

    recipe = TesNetRecipe
    default_channels = 64

    def __init__(
        self,
        backbone: BackboneLike,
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
        """Point each prototype towards a telling patch of its class, at unit length.

        Parameters
        ----------
        feed : Feed
            The training images.
        """
        super().start_on_patches(feed)
        self._normalise()

    def assess(self, z: Tensor, targets: Tensor, epoch: Epoch) -> Outcome:
        """Compute TesNet's terms of the loss for one batch.

        Parameters
        ----------
        z : Tensor of shape (n_samples, n_channels, rows, columns)
            Feature maps, as `extractor` gives them.
        targets : Tensor of shape (n_samples,)
            The true classes.
        epoch : Epoch
            The current epoch.

        Returns
        -------
        Outcome
            The class scores `(n_samples, n_classes)`, and the scalar terms
            of `ProtoPNet`, with "orthogonality" and "subspaces".
        """
        distances = self.similarity.distances(z).flatten(2)
        outcome = self.assess_head(-distances.min(2).values, targets)
        lengths = z.flatten(2).norm(dim=1, keepdim=True).clamp_min(1e-12)
        negative_cosines = (distances / lengths).min(2).values
        terms = outcome.terms | cluster_terms(negative_cosines, self.members.T[targets], cap=1)
        terms |= self._basis_terms()
        return Outcome(outcome.class_scores, terms, after_step=lambda *_: self._normalise())

    def _basis_terms(self) -> dict[str, Tensor]:
        # Classes may have lost prototypes, so their bases are padded with zeros.
        of_class = self.members.T
        basis_size = int(of_class.sum(1).max())
        real, ids = of_class.int().topk(basis_size, dim=1)
        bases = self.similarity.prototypes.index_select(0, ids.flatten()).view(*ids.shape, -1)
        bases = bases * real[..., None]
        projections = (bases.mT @ bases).flatten(1)
        products = projections @ projections.T
        squared_distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
        return {
            "orthogonality": (bases @ bases.mT - torch.diag_embed(real)).abs().sum(),
            "subspaces": (squared_distances.clamp_min(1e-12) / 2).sqrt().triu(1).sum(),
        }

    def project(self, feed: Feed, distinct: bool = False) -> None:
        """Point each prototype towards the best training patch of its class, at unit length.

        Parameters
        ----------
        feed : Feed
            The training images.
        distinct : bool, default=False
            Whether to keep any two prototypes from landing on the same patch.
        """
        super().project(feed, distinct)
        self._normalise()

    @torch.no_grad()
    def _normalise(self) -> None:
        self.similarity.prototypes.copy_(functional.normalize(self.similarity.prototypes))
