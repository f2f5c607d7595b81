"""ProtoPShare (Rymarczyk et al. 2021): a ProtoPNet whose classes share like prototypes."""

from functools import partial
from typing import Any

import torch
from pydantic import Field, NonNegativeInt

from pcx.casebased.models.protopnet import ProtoPNet, ProtoPNetRecipe
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.plan import Change, Step
from pcx.casebased.training.projection import scan


class ProtoPShareRecipe(ProtoPNetRecipe):
    """merge_share : the share of the first prototypes that each round finds a partner for."""

    head_epochs: NonNegativeInt = 25
    prune: bool = False
    merge_rounds: NonNegativeInt = 4
    merge_share: float = Field(0.1, gt=0, le=1)


class ProtoPShare(ProtoPNet):
    """Takes the arguments of `ProtoPNet`."""

    recipe = ProtoPShareRecipe

    def plan(self, recipe: Any) -> list[Step]:
        first = self.n_classes * self.settings["prototypes_per_class"]
        merge = partial(self.merge, rank=max(1, round(recipe.merge_share * first)))
        rounds = [Change("merging", merge), *recipe.tune_head()] * recipe.merge_rounds
        return super().plan(recipe) + rounds

    @torch.no_grad()
    def merge(self, feed: Feed, rank: int) -> None:
        """Merge prototypes that are near to the same images.

        The threshold is the `rank`-th smallest distance to a nearest neighbour.
        """
        profiles = scan(self, feed).distances.T.double()
        gaps = torch.cdist(profiles, profiles).fill_diagonal_(torch.inf)
        gaps = torch.minimum(gaps, gaps.T)
        close = gaps <= gaps.amin(1).kthvalue(min(rank, len(gaps))).values
        alive = torch.ones(len(gaps), dtype=torch.bool)
        for j in range(len(gaps)):
            absorbed = close[j] & alive & alive[j] & (torch.arange(len(gaps)) > j)
            self.head.weight[:, j] += self.head.weight[:, absorbed].sum(1)
            self.head.own[j] |= self.head.own[absorbed].any(0)
            alive &= ~absorbed
        self.keep(alive.nonzero()[:, 0].to(feed.device))
