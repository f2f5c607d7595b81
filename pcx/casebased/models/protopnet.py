"""ProtoPNet (Chen et al. 2019): each class has its own prototypes."""

from functools import partial
from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from pcx.casebased.model import CaseBasedModel
from pcx.casebased.network import AddOn, BackboneLike, require_count
from pcx.casebased.parts.heads import LinearHead
from pcx.casebased.parts.similarity import Euclidean
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.plan import Change, Epoch, Group, Outcome, ProjectedRecipe, Recipe, Step
from pcx.casebased.training.projection import project, scan
from pcx.casebased.training.start import start_on_patches
from pcx.errors import ModelError


class PhasedRecipe(ProjectedRecipe):
    """Warm-up on a frozen backbone, joint training, projection, and then the head alone.

    Parameters
    ----------
    warm_up_epochs, joint_epochs : int
        The epochs with a frozen backbone, and those in which it learns too.
    head_epochs : int
        The epochs that train the head alone, after each projection, pruning or merging.
    rate, backbone_rate, head_rate : float
        The learning rates of add-on layers and prototypes, of the backbone, and of the head.
    decay_every : int
        The joint phase divides its rates by ten after each so many epochs.
    weight_decay : float
        The weight decay of backbone and add-on layers.
    cluster, separation : float
        The loss's weights for the distance to the nearest prototype of an image's class, and to
        the nearest of another class.
    l1 : float
        The loss's weight for the head's connections to other classes' prototypes.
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
        """Collect the weights of the terms of the loss.

        Returns
        -------
        dict of float
            Each term's weight, by name.
        """
        terms = self.model_dump(
            include={"cluster", "separation", "l1", "orthogonality", "subspaces"}
        )
        return {"cross_entropy": 1.0, **terms}

    def epoch(self, number: int, *more_groups: Group, **options: Any) -> Epoch:
        """Plan one epoch of the warm-up or of the joint phase.

        Parameters
        ----------
        number : int
            The epoch, counted from 0 at the start of the warm-up.
        *more_groups : str
            Further groups of parameters that learn at `rate`.
        **options
            Further fields of the `Epoch`.

        Returns
        -------
        Epoch
            Its phase, rates and loss.
        """
        rates: dict[Group, float] = {"add_on": self.rate, "prototypes": self.rate}
        rates |= dict.fromkeys(more_groups, self.rate)
        decay: dict[Group, float] = {
            "early": self.weight_decay,
            "late": self.weight_decay,
            "add_on": self.weight_decay,
        }
        if number < self.warm_up_epochs:
            return Epoch("warm-up", rates, self.loss_weights(), decay, **options)
        rates["early"] = rates["late"] = self.backbone_rate
        scale = 0.1 ** ((number - self.warm_up_epochs) // self.decay_every)
        rates = {group: rate * scale for group, rate in rates.items()}
        return Epoch("joint", rates, self.loss_weights(), decay, **options)

    def tune_head(self) -> list[Step]:
        """Plan the epochs that train the head alone.

        Returns
        -------
        list of Epoch
            `head_epochs` of them.
        """
        return [Epoch("head", {"head": self.head_rate}, self.loss_weights())] * self.head_epochs


class ProtoPNetRecipe(PhasedRecipe):
    """How a `ProtoPNet` is trained: a `PhasedRecipe` that ends with pruning.

    Parameters
    ----------
    project_every : int
        The joint epochs between two projections. One always ends the phase.
    prune : bool
        Whether to remove prototypes whose nearest images show other classes.
    prune_nearest, prune_least : int
        A prototype stays if at least `prune_least` of its `prune_nearest` images have its class.
    """

    project_every: PositiveInt = 10
    prune: bool = True
    prune_nearest: PositiveInt = 6
    prune_least: PositiveInt = 3


class ProtoPNet(CaseBasedModel):
    """A classifier that adds up how closely an image's patches resemble each class's prototypes.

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
    Chen et al. (2019), "This Looks Like That: Deep Learning for Interpretable Image Recognition".

    Examples
    --------
    >>> from pcx import demo
    >>> from pcx.casebased import ProtoPNet
    >>> images, labels = demo.load("train")
    >>> model = ProtoPNet(demo.SmallCNN(), n_classes=10, prototypes_per_class=1)
    >>> short = {"warm_up_epochs": 1, "joint_epochs": 0, "head_epochs": 1, "passes": 1}
    >>> model = model.fit((images[:100], labels[:100]), progress=False, **short)
    >>> model.predict(images[:5], progress=False).class_scores.shape
    (5, 10)
    >>> model.explain(images[0]).maps.shape  # where the class's one prototype is found
    (1, 28, 28)
    """

    recipe: ClassVar[type[Recipe]] = ProtoPNetRecipe
    head: LinearHead
    default_channels = 128

    def __init__(
        self,
        backbone: BackboneLike,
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
        if add_on is None:
            convolution = {"type": "Conv2d", "out_channels": self.default_channels}
            add_on = [convolution, "ReLU", convolution, "Sigmoid"]
        super().__init__(
            backbone,
            n_classes,
            layer,
            add_on,
            prototypes_per_class=prototypes_per_class,
            activation=activation,
        )
        require_count("The head's size", n_classes**2 * prototypes_per_class, 10**9)
        self.similarity = Euclidean(
            torch.rand(n_classes * prototypes_per_class, self.channels), activation
        )
        self.head = LinearHead(n_classes, prototypes_per_class, -0.5)

    def assess(self, z: Tensor, targets: Tensor, epoch: Epoch) -> Outcome:
        """Compute ProtoPNet's terms of the loss for one batch.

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
            "cross_entropy", "l1", "cluster" and "separation".
        """
        least, _ = self.similarity.nearest(z)
        outcome = self.assess_head(self.similarity.activate(least), targets)
        outcome.terms.update(cluster_terms(least, self.members.T[targets], self.channels))
        return outcome

    def plan(self, recipe: ProtoPNetRecipe) -> list[Step]:
        """Plan warm-up, joint training with projections, and pruning.

        Parameters
        ----------
        recipe : ProtoPNetRecipe
            The keywords of `fit`.

        Returns
        -------
        list of Epoch or Change
            The steps, in order.
        """
        projection = Change("projection", partial(self.project, distinct=recipe.distinct))
        steps = recipe.first_steps(self)
        for number in range(recipe.warm_up_epochs + recipe.joint_epochs):
            joint_epochs_done = number - recipe.warm_up_epochs
            if joint_epochs_done > 0 and joint_epochs_done % recipe.project_every == 0:
                steps += [projection, *recipe.tune_head()]
            steps.append(recipe.epoch(number))
        steps += [projection, *recipe.tune_head()]
        if recipe.prune:
            prune = partial(self.prune, nearest=recipe.prune_nearest, least=recipe.prune_least)
            steps += [Change("pruning", prune), *recipe.tune_head()]
        return steps

    def start_on_patches(self, feed: Feed) -> None:
        """Move each prototype onto a telling patch of its class.

        Parameters
        ----------
        feed : Feed
            The training images.
        """
        start_on_patches(self, feed, self.members.int().argmax(1))

    def project(self, feed: Feed, distinct: bool = False) -> None:
        """Move each prototype onto the nearest training patch of its class.

        Parameters
        ----------
        feed : Feed
            The training images.
        distinct : bool, default=False
            Whether to keep any two prototypes from landing on the same patch.
        """
        project(self, feed, distinct=distinct)

    def prune(self, feed: Feed, nearest: int = 6, least: int = 3) -> None:
        """Remove the prototypes whose nearest images show other classes. Each class keeps one.

        Parameters
        ----------
        feed : Feed
            The training images.
        nearest : int, default=6
            How many of a prototype's nearest images are looked at.
        least : int, default=3
            How many of those must have its class.
        """
        found = scan(self, feed)
        members = self.members.cpu()
        rows = found.distances.argsort(dim=0, stable=True)[:nearest]
        votes = members.gather(1, found.labels[rows].T).sum(1)
        kept = votes >= least
        best_of_class = (votes[:, None] + 1).masked_fill(~members, 0).argmax(0)
        emptied_classes = members.any(0) & ~members[kept].any(0)
        kept[best_of_class[emptied_classes]] = True
        self.keep(kept.nonzero()[:, 0].to(feed.device))


def cluster_terms(distances: Tensor, of_class: Tensor, cap: float) -> dict[str, Tensor]:
    """Measure how near each image is to the prototypes of its class, and to all others.

    `distances` and the mask `of_class` are `(samples, prototypes)`. Masked ones count as `cap`.
    """
    return {
        "cluster": distances.masked_fill(~of_class, cap).min(1).values.mean(),
        "separation": distances.masked_fill(of_class, cap).min(1).values.mean(),
    }
