"""PIP-Net (Nauta et al. 2023): channels learn to be parts, and a sparse head counts them."""

import math
from typing import Any

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.nn import functional

from pcx.casebased.model import AddOn, CaseBasedModel, Network
from pcx.casebased.parts.backbone import Backbone
from pcx.casebased.parts.heads import SparseHead
from pcx.casebased.parts.similarity import ChannelShare
from pcx.casebased.training.plan import Change, Epoch, Outcome, Rate, Recipe, Step
from pcx.casebased.training.projection import project
from pcx.data.views import random_colours, random_view


class PIPNetRecipe(Recipe):
    """Pretraining without labels, then `epochs` with them.

    head_epochs, frozen_epochs : of those, how many train the head alone, and how many leave the
        backbone below its last block alone.
    """

    pretraining_epochs: NonNegativeInt = 10
    epochs: NonNegativeInt = 60
    head_epochs: NonNegativeInt = 3
    frozen_epochs: NonNegativeInt = 10
    backbone_rate: NonNegativeFloat = 5e-4
    head_rate: NonNegativeFloat = 0.05


class PIPNet(CaseBasedModel):
    """Every channel is a prototype. Scores under `threshold` count as zero; if all do, it abstains.

    Unless `backbone` is a `Backbone`, its later strides are halved, for finer maps.
    """

    recipe = PIPNetRecipe
    head: SparseHead

    def __init__(
        self,
        backbone: Network,
        n_classes: int,
        *,
        layer: str | None = None,
        add_on: AddOn = (),
        threshold: float = 0.1,
        bias: bool = False,
    ) -> None:
        if not isinstance(backbone, Backbone):
            backbone = Backbone(backbone, layer, keep_resolution_above=100)
        super().__init__(backbone, n_classes, layer, add_on, threshold=threshold, bias=bias)
        self.similarity = ChannelShare(self.channels)
        self.head = SparseHead(n_classes, self.channels, bias)

    def score(self, z: Tensor) -> Tensor:
        presence = super().score(z)
        return presence * (presence >= self.settings["threshold"])

    def views(self, x: Tensor, labels: Tensor, epoch: Epoch) -> tuple[Tensor, Any]:
        """Two views that differ in colour, but hardly in place."""
        return random_colours(random_view(torch.cat([x, x]), 0.1)), torch.cat([labels, labels])

    def assess(self, z: Tensor, targets: Any, epoch: Epoch) -> Outcome:
        shares = z.softmax(1)
        presence = functional.adaptive_max_pool2d(shares, 1).flatten(1)
        output = self.head(presence)
        agreement = torch.mul(*shares.chunk(2)).sum(1)
        alignment = -torch.log(agreement + 1e-12).mean()
        seen = presence.unflatten(0, (2, -1)).sum(1).tanh()
        terms = {
            # Published as the mean of two directions, each with one view constant: half the slope.
            "alignment": (alignment + alignment.detach()) / 2,
            "presence": -torch.log(seen + 1e-8).mean(),
            "cross_entropy": functional.cross_entropy(output.square().log1p(), targets),
        }
        return Outcome(output, terms, self._shrink if "head" in epoch.rates else None)

    def _shrink(self, *_: int) -> None:
        """This is the pruning."""
        self.head.weight.sub_(1e-3).clamp_(min=0)
        if self.head.bias is not None:
            self.head.bias.clamp_(min=0)

    def plan(self, recipe: Any) -> list[Step]:
        steps: list[Step] = []
        for number in range(count := recipe.pretraining_epochs):
            rates: Any = dict.fromkeys(
                ["late", "add_on"], _cosine(recipe.backbone_rate, number, count)
            )
            weights = {"alignment": (number + 1) / count, "presence": 5.0}
            steps.append(Epoch("pretraining", rates, weights, changes_images=True, batch_factor=2))
        for number in range(recipe.epochs):
            period = min(10, recipe.epochs)
            phase, rates = "head", {"head": _cosine(recipe.head_rate, number % period, period)}
            weights = {"cross_entropy": 2.0}
            if number >= recipe.head_epochs:
                frozen = number < recipe.frozen_epochs
                groups = ["late", "add_on"] if frozen else ["early", "late", "add_on"]
                rates |= dict.fromkeys(groups, _cosine(recipe.backbone_rate, number, recipe.epochs))
                phase = "last block" if frozen else "joint"
                weights |= {"alignment": 5.0, "presence": 2.0}
            steps.append(Epoch(phase, rates, weights, changes_images=True))
        return [*steps, Change("sources", lambda feed: project(self, feed, move=False))]


def _cosine(rate: float, epoch: int, epochs: int) -> Rate:
    """Falls to a hundredth of `rate` over `epochs`."""
    return lambda part: rate * (0.505 + 0.495 * math.cos(math.pi * (epoch + part) / epochs))
