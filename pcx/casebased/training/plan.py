"""What a model tells the trainer: its recipe, its epochs, and each batch's loss."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import pandas as pd
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional

from pcx.casebased.network import PrototypeNetwork
from pcx.casebased.parts.heads import LinearHead
from pcx.casebased.training.feed import Feed
from pcx.support.settings import Settings

Group = Literal["early", "late", "add_on", "prototypes", "slots", "head"]
Rate = float | Callable[[float], float]  # a function gets the share of the epoch that has passed


class Recipe(Settings):
    """The settings of training that all models share.

    Parameters
    ----------
    batch_size : int
        Images in a batch. By default as in the loader, or else the published number.
    passes : int, optional
        Passes over the data in one epoch. By default enough for 30 batches, since the published
        schedules assume thousands of images.
    augment : {"none", "mirror", "crop"}
        Augmentation on top of any that the data has. "crop" mirrors, zooms, turns and shifts.
    precision : {"float32", "bfloat16"}
        The arithmetic of the backbone while it learns.
    random_state : int
        The seed of training.
    """

    batch_size: PositiveInt = 64
    passes: PositiveInt | None = None
    augment: Literal["none", "mirror", "crop"] = "none"
    precision: Literal["float32", "bfloat16"] = "float32"
    random_state: NonNegativeInt = Field(0, lt=2**32)


@dataclass(frozen=True)
class Epoch:
    """One epoch of a training plan.

    Parameters
    ----------
    phase : str
        Its name. Consecutive epochs of one phase share an optimiser.
    rates : mapping
        The learning rate of each group of parameters. Groups without one are frozen.
    weights : mapping
        The weight of each term of the loss.
    decay : mapping
        The weight decay of each group.
    epsilon : float
        Adam's epsilon.
    changes_images : bool
        Whether the batches go through the model's `views`.
    batch_factor : int
        What the recipe's batch size is multiplied by.
    sharpness : float
        How firmly ProtoPool's slots choose one prototype.
    """

    phase: str
    rates: Mapping[Group, Rate]
    weights: Mapping[str, float]
    decay: Mapping[Group, float] = field(default_factory=dict)
    epsilon: float = 1e-8
    changes_images: bool = False
    batch_factor: int = 1
    sharpness: float = 0.0


class Change(NamedTuple):
    """Something that is done to the model between epochs, such as pruning.

    Parameters
    ----------
    phase : str
        Its name in the history.
    apply : callable
        Does it, given the `Feed` of training images.
    """

    phase: str
    apply: Callable[[Feed], Any]


Step = Epoch | Change


class Outcome(NamedTuple):
    """What a model makes of one training batch.

    Parameters
    ----------
    class_scores : Tensor of shape (n_samples, n_classes)
        The model's output.
    terms : dict of Tensor
        The scalar terms of the loss, by name.
    after_step : callable, optional
        Called after the optimiser's step, with the batch's number and the number of batches.
    """

    class_scores: Tensor
    terms: dict[str, Tensor]
    after_step: Callable[[int, int], None] | None = None


class TrainableNetwork(PrototypeNetwork):
    """A `PrototypeNetwork` with the methods that the trainer calls. Each model fills them in."""

    history_: pd.DataFrame

    def plan(self, recipe: Any) -> list[Step]:
        """List the epochs of training, and what happens between them.

        Parameters
        ----------
        recipe : Recipe
            The keywords of `fit`.

        Returns
        -------
        list of Epoch or Change
            The steps, in order.
        """
        raise NotImplementedError

    def start_on_patches(self, feed: Feed) -> None:
        """Move the untrained prototypes near telling patches of their classes.

        Parameters
        ----------
        feed : Feed
            The training images.
        """
        raise NotImplementedError

    def views(self, x: Tensor, labels: Tensor, epoch: Epoch) -> tuple[Tensor, Any]:
        """Make what an epoch with `changes_images` trains on.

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
        images : Tensor of shape (n_views, n_colours, height, width)
            The changed images.
        targets : object
            What `assess` gets for them.
        """
        raise NotImplementedError

    def assess(self, z: Tensor, targets: Any, epoch: Epoch) -> Outcome:
        """Compute the terms of the loss for one batch.

        Parameters
        ----------
        z : Tensor of shape (n_samples, n_channels, rows, columns)
            Feature maps, as `extractor` gives them.
        targets : Tensor of shape (n_samples,) or object
            The true classes, or the targets that `views` gave.
        epoch : Epoch
            The current epoch.

        Returns
        -------
        Outcome
            The class scores `(n_samples, n_classes)`, and the scalar terms
            that `epoch.weights` names.
        """
        raise NotImplementedError

    def assess_head(self, scores: Tensor, labels: Tensor) -> Outcome:
        """Compute the terms of the loss that depend on a linear head.

        Parameters
        ----------
        scores : Tensor of shape (n_samples, n_prototypes)
            The prototype scores.
        labels : Tensor of shape (n_samples,)
            The true classes.

        Returns
        -------
        Outcome
            The class scores `(n_samples, n_classes)`, and the terms "cross_entropy" and "l1".
        """
        assert isinstance(self.head, LinearHead)
        output = self.head(scores)
        cross_entropy = functional.cross_entropy(output, labels)
        return Outcome(output, {"cross_entropy": cross_entropy, "l1": self.head.foreign_weight()})


class ProjectedRecipe(Recipe):
    """The settings of the models whose prototypes end as training patches.

    Parameters
    ----------
    start : {"auto", "patches", "random"}
        Whether an untrained model's prototypes start near patches of their classes, or at random.
        "auto" means "patches", except for a tree with 100 images a class or more.
    distinct : bool
        Whether to keep any two prototypes from being projected onto the same patch.
    """

    start: Literal["auto", "patches", "random"] = "auto"
    distinct: bool = False
    random_start_from: ClassVar[float] = math.inf  # images a class

    def first_steps(self, model: TrainableNetwork) -> list[Step]:
        """Plan what comes before the first epoch.

        Parameters
        ----------
        model : TrainableNetwork
            The model that will be trained.

        Returns
        -------
        list of Change
            The step that places the prototypes, or nothing for a random start.
        """

        def start(feed: Feed) -> None:
            has_few_images = len(feed.plain.indices) < self.random_start_from * model.n_classes
            if not model.is_trained and (has_few_images or self.start == "patches"):
                model.start_on_patches(feed)

        return [] if self.start == "random" else [Change("start", start)]
