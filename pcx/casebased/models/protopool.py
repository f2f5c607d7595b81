"""ProtoPool (Rymarczyk et al. 2022): classes draw their prototypes from one pool."""

import math
from functools import partial
from typing import NamedTuple

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional

from pcx.casebased.model import CaseBasedModel
from pcx.casebased.models.protopnet import PhasedRecipe, cluster_terms
from pcx.casebased.network import AddOn, BackboneLike, require_count
from pcx.casebased.parts.heads import SlotHead
from pcx.casebased.parts.similarity import Euclidean
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.plan import Change, Epoch, Outcome, Step
from pcx.casebased.training.projection import project
from pcx.casebased.training.start import start_on_patches
from pcx.errors import ModelError

_LEANING = 0.3  # a few times the spread of the first logits


class ProtoPoolRecipe(PhasedRecipe):
    """How a `ProtoPool` is trained: a `PhasedRecipe` in which the slots learn too.

    Parameters
    ----------
    orthogonality : float
        The loss's weight for slots of one class that choose the same prototype.
    sharpen_epochs : int
        How long the slots take to settle on one prototype each.
    mixup : bool
        Whether to train on blends of two images.
    """

    warm_up_epochs: NonNegativeInt = 10
    joint_epochs: NonNegativeInt = 20
    head_epochs: NonNegativeInt = 25
    rate: NonNegativeFloat = 1.5e-3
    backbone_rate: NonNegativeFloat = 5e-5
    orthogonality: float = 1.0
    sharpen_epochs: PositiveInt = 30
    mixup: bool = True


class MixupTargets(NamedTuple):
    """The two labels of each blended image, and the share of the first."""

    labels: Tensor
    others: Tensor
    share: float


class ProtoPool(CaseBasedModel):
    """A classifier whose classes fill their slots from one shared pool of prototypes.

    Parameters
    ----------
    backbone : str, Module or Backbone
        `timm/NAME`, a torchvision name, or a module that `torch.fx` can trace, which is copied.
    n_classes : int
        The number of classes.
    layer : str, optional
        Where to cut the backbone. By default at its last feature map.
    prototypes : int, default=202
        The size of the pool. Training removes those that no slot chooses.
    slots : int, default=10
        How many prototypes each class can choose.
    add_on : sequence of str or dict, optional
        The layers after the backbone, as in `[{"type": "Conv2d", "out_channels": 64}, "Sigmoid"]`.
        By default a 1 x 1 convolution to 256 channels and a sigmoid.
    mixed : bool, default=False
        Whether the slots blend several prototypes, as in an unfinished model of CaBRNet. Such a
        model can be explained only after `harden`.

    References
    ----------
    Rymarczyk et al. (2022), "Interpretable Image Classification with Differentiable Prototypes
    Assignment".
    """

    recipe = ProtoPoolRecipe
    head: SlotHead

    def __init__(
        self,
        backbone: BackboneLike,
        n_classes: int,
        *,
        layer: str | None = None,
        prototypes: int = 202,
        slots: int = 10,
        add_on: AddOn | None = None,
        mixed: bool = False,
    ) -> None:
        require_count("prototypes", prototypes, least=2)
        require_count("slots", slots, 1_000)
        if add_on is None:
            add_on = [{"type": "Conv2d", "out_channels": 256}, "Sigmoid"]
        super().__init__(
            backbone,
            n_classes,
            layer,
            add_on,
            prototypes=prototypes,
            slots=slots,
            mixed=mixed,
        )
        require_count("The head's size", n_classes * slots * (n_classes + prototypes), 10**9)
        self.similarity = Euclidean(torch.rand(prototypes, self.channels), "log")
        self.head = SlotHead(n_classes, slots, prototypes)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the class scores of a batch of images, with mixed slots or settled ones.

        Parameters
        ----------
        x : Tensor of shape (n_samples, n_colours, height, width)
            Preprocessed images.

        Returns
        -------
        class_scores : Tensor of shape (n_samples, n_classes)
            The model's output.
        """
        if not self.settings["mixed"]:
            return super().forward(x)
        class_scores, _ = self.judge(self.extractor(x))
        return class_scores

    def judge(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Compute class scores and prototype scores, with mixed slots or settled ones.

        Parameters
        ----------
        z : Tensor of shape (n_samples, n_channels, rows, columns)
            Feature maps, as `extractor` gives them.

        Returns
        -------
        class_scores : Tensor of shape (n_samples, n_classes)
            The model's output.
        scores : Tensor of shape (n_samples, n_prototypes)
            The prototype scores.
        """
        if not self.settings["mixed"]:
            return super().judge(z)
        return self._blend(z, self.head.choice)[0], self.score(z)

    def score(self, z: Tensor) -> Tensor:
        """Compute the focal similarity: how far the best cell stands out from the mean one.

        Parameters
        ----------
        z : Tensor of shape (n_samples, n_channels, rows, columns)
            Feature maps, as `extractor` gives them.

        Returns
        -------
        scores : Tensor of shape (n_samples, n_prototypes)
            The prototype scores.
        """
        mean = self.similarity.distances(z).mean((2, 3))
        return super().score(z) - self.similarity.activate(mean)

    def _blend(self, z: Tensor, choice: Tensor) -> tuple[Tensor, Tensor]:
        """Compute class scores from slots that mix prototypes, and the least distances."""

        def slot_scores(distances: Tensor) -> Tensor:
            return self.similarity.activate(torch.einsum("np,cpk->nck", distances, choice))

        distances = self.similarity.distances(z).flatten(2)
        least = distances.min(2).values
        mean = distances.mean(2)
        focal = slot_scores(least) - slot_scores(mean)
        return functional.linear(focal.flatten(1), self.head.weight), least

    def require_explainable(self) -> None:
        """Refuse a model whose slots still mix prototypes."""
        if self.settings["mixed"]:
            raise ModelError("This ProtoPool's slots still mix prototypes. Call model.harden().")

    def views(self, x: Tensor, labels: Tensor, epoch: Epoch) -> tuple[Tensor, MixupTargets]:
        """Blend each image with another of the batch (mixup).

        Parameters
        ----------
        x : Tensor of shape (n_samples, n_colours, height, width)
            Preprocessed images.
        labels : Tensor of shape (n_samples,)
            The true classes.
        epoch : Epoch
            The current epoch.

        Returns
        -------
        images : Tensor of the shape of `x`
            The blends.
        targets : MixupTargets
            Both labels of each blend, and the share of the first.
        """
        share = float(torch.distributions.Beta(0.5, 0.5).sample())
        order = torch.randperm(len(x))
        return share * x + (1 - share) * x[order], MixupTargets(labels, labels[order], share)

    def assess(self, z: Tensor, targets: Tensor | MixupTargets, epoch: Epoch) -> Outcome:
        """Compute ProtoPool's terms of the loss for one batch.

        Parameters
        ----------
        z : Tensor of shape (n_samples, n_channels, rows, columns)
            Feature maps, as `extractor` gives them.
        targets : Tensor of shape (n_samples,) or MixupTargets
            The true classes, or the targets that `views` gave.
        epoch : Epoch
            The current epoch.

        Returns
        -------
        Outcome
            The class scores `(n_samples, n_classes)`, and the scalar terms
            "cross_entropy", "l1", "orthogonality", "cluster" and "separation".
        """
        if not isinstance(targets, MixupTargets):
            targets = MixupTargets(targets, targets, 1.0)
        labels, others, share = targets
        choice = self.head.choice.softmax(1)
        if epoch.sharpness:
            choice = functional.gumbel_softmax(self.head.choice * epoch.sharpness, 0.5, dim=1)
        output, least = self._blend(z, choice)
        first_loss = functional.cross_entropy(output, labels)
        second_loss = functional.cross_entropy(output, others)
        classes, prototypes, slots = choice.shape
        favourites = choice.detach().sum(2).topk(min(slots, prototypes), dim=1).indices
        of_class = torch.zeros_like(least, dtype=torch.bool).scatter_(1, favourites[labels], True)
        directions = functional.normalize(choice, dim=1, eps=1e-8)
        overlap = 2 * (directions.mT @ directions).abs().triu(1).sum()
        terms = {
            "cross_entropy": share * first_loss + (1 - share) * second_loss,
            "l1": self.head.foreign_weight(),
            "orthogonality": overlap / (classes * slots**2),
        }
        return Outcome(output, terms | cluster_terms(least, of_class, self.channels))

    def plan(self, recipe: ProtoPoolRecipe) -> list[Step]:
        """Plan epochs in which the slots sharpen, then pruning, projection and the head.

        Parameters
        ----------
        recipe : ProtoPoolRecipe
            The keywords of `fit`.

        Returns
        -------
        list of Epoch or Change
            The steps, in order.
        """
        steps = recipe.first_steps(self)
        # An epoch of evenly mixed slots would undo a start on patches.
        head_start = 0 if recipe.start == "random" else 1
        for number in range(recipe.warm_up_epochs + recipe.joint_epochs):
            settled = min((number + head_start) / recipe.sharpen_epochs, 1)
            sharpness = 1000 * math.sqrt(settled)
            steps.append(
                recipe.epoch(number, "slots", changes_images=recipe.mixup, sharpness=sharpness)
            )
        steps.append(Change("pruning", lambda _: self.harden()))
        steps.append(Change("projection", partial(project, self, distinct=recipe.distinct)))
        return steps + recipe.tune_head()

    @torch.no_grad()
    def start_on_patches(self, feed: Feed) -> None:
        """Deal the pool out to the classes, whose slots then lean towards what they were dealt.

        Parameters
        ----------
        feed : Feed
            The training images.
        """
        ids = torch.arange(self.n_prototypes, device=feed.device)
        owners = ids % self.n_classes
        slots = ids // self.n_classes
        start_on_patches(self, feed, owners)
        per_class = max(1, self.n_prototypes // self.n_classes)
        for slot in range(self.head.choice.shape[2]):
            dealt = slots == slot % per_class
            self.head.choice[owners[dealt], ids[dealt], slot] += _LEANING

    @torch.no_grad()
    def harden(self) -> "ProtoPool":
        """Give each slot its favourite prototype, and remove those that no slot has.

        Returns
        -------
        self
            The model, changed in place.
        """
        self.head.choice.copy_(self.head.hard_choice())
        self.settings["mixed"] = False
        self.keep(self.members.any(1).nonzero()[:, 0])
        return self
