"""ProtoPool (Rymarczyk et al. 2022): classes draw their prototypes from one pool."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional

from pcx.casebased.model import AddOn, CaseBasedModel, Network, require_count
from pcx.casebased.models.protopnet import PhasedRecipe, cluster_terms
from pcx.casebased.parts.heads import SlotHead
from pcx.casebased.parts.similarity import Euclidean
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.plan import Change, Epoch, Outcome, Step
from pcx.casebased.training.projection import project
from pcx.casebased.training.start import start_on_patches
from pcx.errors import ModelError

_LEANING = 0.3  # a few times the spread of the first logits


class ProtoPoolRecipe(PhasedRecipe):
    """sharpen_epochs : how long the slots take to settle on one prototype each."""

    warm_up_epochs: NonNegativeInt = 10
    joint_epochs: NonNegativeInt = 20
    head_epochs: NonNegativeInt = 25
    rate: NonNegativeFloat = 1.5e-3
    backbone_rate: NonNegativeFloat = 5e-5
    orthogonality: float = 1.0
    sharpen_epochs: PositiveInt = 30
    mixup: bool = True


class Mixed(NamedTuple):
    """The labels of blended images."""

    labels: Tensor
    others: Tensor
    share: float


class ProtoPool(CaseBasedModel):
    """Each class has `slots`, which are filled from `prototypes`. See `ProtoPNet` for the rest.

    With `mixed`, the slots' weights blend the prototypes as they are, as in CaBRNet.
    """

    recipe = ProtoPoolRecipe
    head: SlotHead

    def __init__(
        self,
        backbone: Network,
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
        default: AddOn = [{"type": "Conv2d", "out_channels": 256}, "Sigmoid"]
        super().__init__(
            backbone, n_classes, layer, default if add_on is None else add_on,
            prototypes=prototypes, slots=slots, mixed=mixed,
        )  # fmt: skip
        require_count("The head's size", n_classes * slots * (n_classes + prototypes), 10**9)
        self.similarity = Euclidean(torch.rand(prototypes, self.channels), "log")
        self.head = SlotHead(n_classes, slots, prototypes)

    def forward(self, x: Tensor) -> Tensor:
        return self.judge(self.extractor(x))[0] if self.settings["mixed"] else super().forward(x)

    def judge(self, z: Tensor) -> tuple[Tensor, Tensor]:
        if not self.settings["mixed"]:
            return super().judge(z)
        return self._blend(z, self.head.choice)[0], self.score(z)

    def score(self, z: Tensor) -> Tensor:
        """The focal similarity: how far the best cell stands out from the mean one."""
        mean = self.similarity.distances(z).mean((2, 3))
        return super().score(z) - self.similarity.activate(mean)

    def _blend(self, z: Tensor, choice: Tensor) -> tuple[Tensor, Tensor]:
        distances = self.similarity.distances(z).flatten(2)
        least = distances.min(2).values
        best, mean = (
            self.similarity.activate(torch.einsum("np,cpk->nck", values, choice))
            for values in (least, distances.mean(2))
        )
        return functional.linear((best - mean).flatten(1), self.head.weight), least

    def require_explainable(self) -> None:
        if self.settings["mixed"]:
            raise ModelError("This ProtoPool's slots still mix prototypes. Call model.harden().")

    def views(self, x: Tensor, labels: Tensor, epoch: Epoch) -> tuple[Tensor, Any]:
        share, order = float(torch.distributions.Beta(0.5, 0.5).sample()), torch.randperm(len(x))
        return share * x + (1 - share) * x[order], Mixed(labels, labels[order], share)

    def assess(self, z: Tensor, targets: Any, epoch: Epoch) -> Outcome:
        labels, others, share = targets if isinstance(targets, Mixed) else (targets, targets, 1.0)
        choice = self.head.choice.softmax(1)
        if epoch.sharpness:
            choice = functional.gumbel_softmax(self.head.choice * epoch.sharpness, 0.5, dim=1)
        output, least = self._blend(z, choice)
        fits = [functional.cross_entropy(output, y) for y in (labels, others)]
        classes, prototypes, slots = choice.shape
        favourites = choice.detach().sum(2).topk(min(slots, prototypes), dim=1).indices
        own = torch.zeros_like(least, dtype=torch.bool).scatter_(1, favourites[labels], True)
        directions = functional.normalize(choice, dim=1, eps=1e-8)
        overlap = 2 * (directions.mT @ directions).abs().triu(1).sum()
        terms = {
            "cross_entropy": share * fits[0] + (1 - share) * fits[1],
            "l1": self.head.foreign_weight(),
            "orthogonality": overlap / (classes * slots**2),
        }
        return Outcome(output, terms | cluster_terms(least, own, self.channels))

    def plan(self, recipe: Any) -> list[Step]:
        ahead = recipe.start != "random"  # an epoch of evenly mixed slots would undo that start
        epochs = [
            recipe.epoch(
                number, "slots", changes_images=recipe.mixup,
                sharpness=1000 * math.sqrt(min((number + ahead) / recipe.sharpen_epochs, 1)),
            )
            for number in range(recipe.warm_up_epochs + recipe.joint_epochs)
        ]  # fmt: skip
        projection = Change("projection", partial(project, self, distinct=recipe.distinct))
        return [
            *recipe.first_steps(self),
            *epochs,
            Change("pruning", lambda _: self.harden()),
            projection,
            *recipe.tune_head(),
        ]

    @torch.no_grad()
    def start_on_patches(self, feed: Feed) -> None:
        """The pool is dealt out to the classes, whose slots lean towards what they were dealt."""
        ids = torch.arange(self.n_prototypes, device=feed.device)
        owners, slots = ids % self.n_classes, ids // self.n_classes
        start_on_patches(self, feed, owners)
        for slot in range(self.head.choice.shape[2]):
            dealt = slots == slot % max(1, self.n_prototypes // self.n_classes)
            self.head.choice[owners[dealt], ids[dealt], slot] += _LEANING

    @torch.no_grad()
    def harden(self) -> "ProtoPool":
        """Give each slot its favourite prototype, and remove those that no slot has."""
        self.head.choice.copy_(self.head.hard_choice())
        self.settings["mixed"] = False
        self.keep(self.members.any(1).nonzero()[:, 0])
        return self
