"""ProtoPNet (Chen et al. 2019): each class has its own prototypes."""

from functools import partial
from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from pcx.casebased.model import AddOn, CaseBasedModel, Network, require_count
from pcx.casebased.parts.heads import LinearHead
from pcx.casebased.parts.similarity import Euclidean
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.plan import Change, Epoch, Outcome, ProjectedRecipe, Recipe, Step
from pcx.casebased.training.projection import project, scan
from pcx.casebased.training.start import start_on_patches
from pcx.errors import ModelError


class PhasedRecipe(ProjectedRecipe):
    """Warm-up on a frozen backbone, joint training, projection, and then the head alone.

    rate, backbone_rate, head_rate : the joint phase divides them by ten every `decay_every` epochs.
    cluster, separation, l1 : the weights of these terms of the loss.
    """

    batch_size: PositiveInt = 80
    warm_up_epochs: NonNegativeInt = 5
    joint_epochs: NonNegativeInt = 10
    head_epochs: NonNegativeInt = 20
    rate: NonNegativeFloat = 3e-3
    backbone_rate: NonNegativeFloat = 1e-4
    head_rate: NonNegativeFloat = 1e-4
    decay_every: PositiveInt = 5
    weight_decay: NonNegativeFloat = 1e-3
    cluster: float = 0.8
    separation: float = -0.08
    l1: NonNegativeFloat = 1e-4

    def loss_weights(self) -> dict[str, float]:
        terms = self.model_dump(
            include={"cluster", "separation", "l1", "orthogonality", "subspaces"}
        )
        return {"cross_entropy": 1.0, **terms}

    def epoch(self, number: int, *more_groups: str, **options: Any) -> Epoch:
        joint = number - self.warm_up_epochs
        rates: Any = dict.fromkeys(["add_on", "prototypes", *more_groups], self.rate)
        if joint >= 0:
            rates |= dict.fromkeys(["early", "late"], self.backbone_rate)
            rates = {k: rate * 0.1 ** (joint // self.decay_every) for k, rate in rates.items()}
        decay: Any = dict.fromkeys(["early", "late", "add_on"], self.weight_decay)
        return Epoch(
            "joint" if joint >= 0 else "warm-up", rates, self.loss_weights(), decay, **options
        )

    def tune_head(self) -> list[Step]:
        return [Epoch("head", {"head": self.head_rate}, self.loss_weights())] * self.head_epochs


class ProtoPNetRecipe(PhasedRecipe):
    """project_every : joint epochs between projections. One always ends the phase.

    prune : remove each prototype unless `prune_least` of its `prune_nearest` images have its class.
    """

    project_every: PositiveInt = 10
    prune: bool = True
    prune_nearest: PositiveInt = 6
    prune_least: PositiveInt = 3


class ProtoPNet(CaseBasedModel):
    """`backbone` is `timm/NAME`, a torchvision name, a module or a `Backbone`, cut at `layer`.

    `add_on` lists the layers after it; by default two 1 x 1 convolutions to 128 channels.
    """

    recipe: ClassVar[type[Recipe]] = ProtoPNetRecipe
    head: LinearHead
    default_channels = 128

    def __init__(
        self,
        backbone: Network,
        n_classes: int,
        *,
        layer: str | None = None,
        prototypes_per_class: int = 10,
        add_on: AddOn | None = None,
        activation: Literal["log", "linear"] = "log",
    ) -> None:
        require_count("prototypes_per_class", prototypes_per_class, 1_000)
        if activation not in ("log", "linear"):
            raise ModelError(f"activation must be 'log' or 'linear', not {activation!r}.")
        conv = {"type": "Conv2d", "out_channels": self.default_channels}
        default: AddOn = [conv, "ReLU", conv, "Sigmoid"]
        super().__init__(
            backbone, n_classes, layer, default if add_on is None else add_on,
            prototypes_per_class=prototypes_per_class, activation=activation,
        )  # fmt: skip
        require_count("The head's size", n_classes**2 * prototypes_per_class, 10**9)
        self.similarity = Euclidean(
            torch.rand(n_classes * prototypes_per_class, self.channels), activation
        )
        self.head = LinearHead(n_classes, prototypes_per_class, -0.5)

    def assess(self, z: Tensor, targets: Any, epoch: Epoch) -> Outcome:
        least = self.similarity.nearest(z)[0]
        outcome = self.assess_head(self.similarity.activate(least), targets)
        outcome.terms.update(cluster_terms(least, self.members.T[targets], self.channels))
        return outcome

    def plan(self, recipe: Any) -> list[Step]:
        projection = [Change("projection", partial(self.project, distinct=recipe.distinct))]
        steps = recipe.first_steps(self)
        for number in range(recipe.warm_up_epochs + recipe.joint_epochs):
            done = number - recipe.warm_up_epochs
            if done > 0 and done % recipe.project_every == 0:
                steps += projection + recipe.tune_head()
            steps.append(recipe.epoch(number))
        steps += projection + recipe.tune_head()
        if recipe.prune:
            prune = partial(self.prune, nearest=recipe.prune_nearest, least=recipe.prune_least)
            steps += [Change("pruning", prune), *recipe.tune_head()]
        return steps

    def start_on_patches(self, feed: Feed) -> None:
        start_on_patches(self, feed, self.members.int().argmax(1))

    def project(self, feed: Feed, distinct: bool = False) -> None:
        project(self, feed, distinct=distinct)

    def prune(self, feed: Feed, nearest: int = 6, least: int = 3) -> None:
        """Remove prototypes whose nearest images show other classes. Each class keeps one."""
        found, members = scan(self, feed), self.members.cpu()
        rows = found.distances.argsort(dim=0, stable=True)[:nearest]
        votes = members.gather(1, found.labels[rows].T).sum(1)
        kept = votes >= least
        best = (votes[:, None] + 1).masked_fill(~members, 0).argmax(0)
        kept[best[members.any(0) & ~members[kept].any(0)]] = True
        self.keep(kept.nonzero()[:, 0].to(feed.device))


def cluster_terms(distances: Tensor, own: Tensor, cap: float) -> dict[str, Tensor]:
    """How near each image is to the prototypes of its class, and to all others."""
    return {
        name: distances.masked_fill(~among, cap).min(1).values.mean()
        for name, among in (("cluster", own), ("separation", ~own))
    }
