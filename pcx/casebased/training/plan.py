"""What a model tells the trainer: its recipe, its epochs, and each batch's loss."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from pcx.support.settings import Settings

if TYPE_CHECKING:
    from pcx.casebased.training.feed import Feed

Group = Literal["early", "late", "add_on", "prototypes", "slots", "head"]
Rate = float | Callable[[float], float]  # perhaps by how much of the epoch has passed


class Recipe(Settings):
    """What all models' recipes share.

    batch_size : by default that of the loader, or else the published one.
    passes : over the data in one epoch. By default enough for 30 batches, since the published
        schedules assume thousands of images.
    augment : added to the data's own. "crop" mirrors, zooms, turns and shifts.
    """

    batch_size: PositiveInt = 64
    passes: PositiveInt | None = None
    augment: Literal["none", "mirror", "crop"] = "none"
    precision: Literal["float32", "bfloat16"] = "float32"
    random_state: NonNegativeInt = Field(0, lt=2**32)


@dataclass(frozen=True)
class Epoch:
    """Groups without a rate are frozen. Each run of epochs of one `phase` has its own optimiser."""

    phase: str
    rates: Mapping[Group, Rate]
    weights: Mapping[str, float]  # of the terms of the loss
    decay: Mapping[Group, float] = field(default_factory=dict)
    epsilon: float = 1e-8  # Adam's
    changes_images: bool = False
    batch_factor: int = 1
    sharpness: float = 0.0  # of ProtoPool's slots


class Change(NamedTuple):
    """Something done to the model between epochs."""

    phase: str
    apply: Callable[["Feed"], Any]


Step = Epoch | Change


class Outcome(NamedTuple):
    class_scores: Tensor
    terms: dict[str, Tensor]
    after_step: Callable[[int, int], None] | None = None  # gets the batch's number, and how many


class ProjectedRecipe(Recipe):
    """For the models whose prototypes end as patches.

    start : an untrained model's prototypes start near "patches" of their classes, or at "random".
        "auto" is the first, but for a tree with 100 images a class or more, which it would hinder.
    distinct : project no two prototypes onto the same patch.
    """

    start: Literal["auto", "patches", "random"] = "auto"
    distinct: bool = False
    random_start_from: ClassVar[float] = math.inf  # images a class

    def first_steps(self, model: Any) -> list[Step]:
        def start(feed: "Feed") -> None:
            few = len(feed.plain.indices) < self.random_start_from * model.n_classes
            if not model.is_trained and (few or self.start == "patches"):
                model.start_on_patches(feed)

        return [] if self.start == "random" else [Change("start", start)]
