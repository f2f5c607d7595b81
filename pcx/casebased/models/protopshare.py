"""ProtoPShare (Rymarczyk et al. 2021): a ProtoPNet whose classes share like prototypes."""

from functools import partial

import torch
from pydantic import Field, NonNegativeInt

from pcx.casebased.models.protopnet import ProtoPNet, ProtoPNetRecipe
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.plan import Change, Step
from pcx.casebased.training.projection import scan


class ProtoPShareRecipe(ProtoPNetRecipe):
    """How a `ProtoPShare` is trained: ProtoPNet's recipe, and then rounds of merging.

    Parameters
    ----------
    merge_rounds : int
        How often prototypes are merged. The head is tuned after each round.
    merge_share : float
        The share of the initial prototypes that each round finds a partner for.
    """

    head_epochs: NonNegativeInt = 25
    prune: bool = False
    merge_rounds: NonNegativeInt = 4
    merge_share: float = Field(0.1, gt=0, le=1)


class ProtoPShare(ProtoPNet):
    """A ProtoPNet that merges similar prototypes, so that classes share them.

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
        By default two 1 x 1 convolutions to 128 channels.
    activation : {"log", "linear"}, default="log"
        How a squared distance `d` becomes a score: `log((d + 1) / (d + 1e-4))`, or `-d`.

    References
    ----------
    Rymarczyk et al. (2021), "ProtoPShare: Prototypical Parts Sharing for Similarity Discovery in
    Interpretable Image Classification".
    """

    recipe = ProtoPShareRecipe

    def plan(self, recipe: ProtoPNetRecipe) -> list[Step]:
        """Plan ProtoPNet's steps, and then the rounds of merging.

        Parameters
        ----------
        recipe : ProtoPShareRecipe
            The keywords of `fit`.

        Returns
        -------
        list of Epoch or Change
            The steps, in order.
        """
        assert isinstance(recipe, ProtoPShareRecipe)
        n_at_start = self.n_classes * self.settings["prototypes_per_class"]
        merge = partial(self.merge, rank=max(1, round(recipe.merge_share * n_at_start)))
        steps = super().plan(recipe)
        for _ in range(recipe.merge_rounds):
            steps += [Change("merging", merge), *recipe.tune_head()]
        return steps

    @torch.no_grad()
    def merge(self, feed: Feed, rank: int) -> None:
        """Merge prototypes that are near to the same images, and add up their weights.

        Parameters
        ----------
        feed : Feed
            The training images.
        rank : int
            The threshold for merging is the `rank`-th smallest distance from a prototype to its
            nearest neighbour.
        """
        profiles = scan(self, feed).distances.T.double()
        gaps = torch.cdist(profiles, profiles).fill_diagonal_(torch.inf)
        gaps = torch.minimum(gaps, gaps.T)
        threshold = gaps.amin(1).kthvalue(min(rank, len(gaps))).values
        close = gaps <= threshold
        alive = torch.ones(len(gaps), dtype=torch.bool)
        for j in range(len(gaps)):
            if not alive[j]:
                continue
            later = torch.arange(len(gaps)) > j
            absorbed = close[j] & alive & later
            self.head.weight[:, j] += self.head.weight[:, absorbed].sum(1)
            self.head.own[j] |= self.head.own[absorbed].any(0)
            alive &= ~absorbed
        self.keep(alive.nonzero()[:, 0].to(feed.device))
