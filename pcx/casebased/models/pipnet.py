"""PIP-Net (Nauta et al. 2023): channels learn to be parts, and a sparse head counts them."""

import math

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.nn import functional

from pcx.casebased.model import CaseBasedModel
from pcx.casebased.network import AddOn, BackboneLike
from pcx.casebased.parts.backbone import Backbone
from pcx.casebased.parts.heads import SparseHead
from pcx.casebased.parts.similarity import ChannelShare
from pcx.casebased.training.plan import Change, Epoch, Group, Outcome, Rate, Recipe, Step
from pcx.casebased.training.projection import project
from pcx.data.views import random_colours, random_view


class PIPNetRecipe(Recipe):
    """How a `PIPNet` is trained: pretraining without labels, and then training with them.

    Parameters
    ----------
    pretraining_epochs, epochs : int
        The epochs without labels, and those with them.
    head_epochs : int
        How many of the first `epochs` train the head alone.
    frozen_epochs : int
        How many of the first `epochs` leave the backbone below its last block alone.
    backbone_rate, head_rate : float
        The highest learning rates, from which they fall along a cosine.
    """

    pretraining_epochs: NonNegativeInt = 10
    epochs: NonNegativeInt = 60
    head_epochs: NonNegativeInt = 3
    frozen_epochs: NonNegativeInt = 10
    backbone_rate: NonNegativeFloat = 5e-4
    head_rate: NonNegativeFloat = 0.05


class PIPNet(CaseBasedModel):
    """A classifier whose channels learn to be parts, which a sparse head counts.

    Every channel is a prototype. Unless `backbone` is a `Backbone`, its later strides are halved,
    for finer maps.

    Parameters
    ----------
    backbone : str, Module or Backbone
        `timm/NAME`, a torchvision name, or a module that `torch.fx` can trace, which is copied.
    n_classes : int
        The number of classes.
    layer : str, optional
        Where to cut the backbone. By default at its last feature map.
    add_on : sequence of str or dict, optional
        The layers after the backbone, as in `[{"type": "Conv2d", "out_channels": 64}, "Sigmoid"]`.
        By default there are none.
    threshold : float, default=0.1
        Lower prototype scores count as zero. If all class scores are zero, the model abstains.
    bias : bool, default=False
        Whether the head has a bias.

    References
    ----------
    Nauta et al. (2023), "PIP-Net: Patch-Based Intuitive Prototypes for Interpretable Image
    Classification".
    """

    recipe = PIPNetRecipe
    head: SparseHead

    def __init__(
        self,
        backbone: BackboneLike,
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
        """Compute each channel's largest softmax over the map, or zero below `threshold`.

        Parameters
        ----------
        z : Tensor of shape (n_samples, n_channels, rows, columns)
            Feature maps, as `extractor` gives them.

        Returns
        -------
        scores : Tensor of shape (n_samples, n_prototypes)
            The prototype scores.
        """
        presence = super().score(z)
        return presence * (presence >= self.settings["threshold"])

    def views(self, x: Tensor, labels: Tensor, epoch: Epoch) -> tuple[Tensor, Tensor]:
        """Make two views of each image that differ in colour, but hardly in place.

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
        images : Tensor of shape (2 * n_samples, n_colours, height, width)
            All first views, and then all second ones.
        targets : Tensor of shape (2 * n_samples,)
            Their classes.
        """
        return random_colours(random_view(torch.cat([x, x]), 0.1)), torch.cat([labels, labels])

    def assess(self, z: Tensor, targets: Tensor, epoch: Epoch) -> Outcome:
        """Compute PIP-Net's terms of the loss for a batch that holds two views of each image.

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
            "alignment", "presence" and "cross_entropy".
        """
        shares = z.softmax(1)
        presence = functional.adaptive_max_pool2d(shares, 1).flatten(1)
        output = self.head(presence)
        first_view, second_view = shares.chunk(2)
        agreement = (first_view * second_view).sum(1)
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
        """Pull the head's weights towards zero, which is how PIP-Net prunes."""
        self.head.weight.sub_(1e-3).clamp_(min=0)
        if self.head.bias is not None:
            self.head.bias.clamp_(min=0)

    def plan(self, recipe: PIPNetRecipe) -> list[Step]:
        """Plan pretraining, training with labels, and the search for source patches.

        Parameters
        ----------
        recipe : PIPNetRecipe
            The keywords of `fit`.

        Returns
        -------
        list of Epoch or Change
            The steps, in order.
        """
        return [
            *(_pretraining_epoch(recipe, number) for number in range(recipe.pretraining_epochs)),
            *(_labelled_epoch(recipe, number) for number in range(recipe.epochs)),
            Change("sources", lambda feed: project(self, feed, move=False)),
        ]


def _pretraining_epoch(recipe: PIPNetRecipe, number: int) -> Epoch:
    rate = _cosine(recipe.backbone_rate, number, recipe.pretraining_epochs)
    rates: dict[Group, Rate] = {"late": rate, "add_on": rate}
    weights = {"alignment": (number + 1) / recipe.pretraining_epochs, "presence": 5.0}
    return Epoch("pretraining", rates, weights, changes_images=True, batch_factor=2)


def _labelled_epoch(recipe: PIPNetRecipe, number: int) -> Epoch:
    period = min(10, recipe.epochs)  # the head's rate restarts after so many epochs
    rates: dict[Group, Rate] = {"head": _cosine(recipe.head_rate, number % period, period)}
    weights = {"cross_entropy": 2.0}
    if number < recipe.head_epochs:
        return Epoch("head", rates, weights, changes_images=True)
    rate = _cosine(recipe.backbone_rate, number, recipe.epochs)
    phase = "last block" if number < recipe.frozen_epochs else "joint"
    if phase == "joint":
        rates["early"] = rate
    rates["late"] = rates["add_on"] = rate
    weights |= {"alignment": 5.0, "presence": 2.0}
    return Epoch(phase, rates, weights, changes_images=True)


def _cosine(rate: float, epoch: int, epochs: int) -> Rate:
    """Falls to a hundredth of `rate` over `epochs`."""
    return lambda part: rate * (0.505 + 0.495 * math.cos(math.pi * (epoch + part) / epochs))
