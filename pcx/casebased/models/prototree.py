"""ProtoTree (Nauta et al. 2021): a soft decision tree with a prototype in each branch."""

from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from pcx.casebased.model import AddOn, CaseBasedModel, Network, require_count
from pcx.casebased.parts.similarity import Euclidean
from pcx.casebased.parts.tree import TreeHead
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.plan import Change, Epoch, Outcome, ProjectedRecipe, Step
from pcx.casebased.training.projection import project
from pcx.casebased.training.start import start_tree
from pcx.errors import ModelError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_DEPTH = 16
Inference = Literal["soft", "sample_max", "greedy"]


class ProtoTreeRecipe(ProjectedRecipe):
    """In the warm-up, only the last block of the backbone learns with the tree.

    halve_at : the epochs from which the rates are halved.
    prune_below : leaves that are no surer go. By default twice chance: 0.01 for 200 classes.
    """

    warm_up_epochs: NonNegativeInt = 30
    joint_epochs: NonNegativeInt = 70
    rate: NonNegativeFloat = 1e-3
    backbone_rate: NonNegativeFloat = 1e-5
    halve_at: list[NonNegativeInt] = Field(default=[60, 70, 80, 90])
    prune_below: float | None = Field(None, ge=0, lt=1)
    random_start_from: ClassVar[float] = 100


class ProtoTree(CaseBasedModel):
    """Returns class probabilities, or their logarithms. See `ProtoPNet` for the first arguments.

    `inference` "soft" weighs all leaves; "sample_max" takes the likeliest, and "greedy" the one
    that the likelier side of each branch leads to. It can be changed later, as an attribute.
    """

    recipe = ProtoTreeRecipe
    head: TreeHead

    def __init__(
        self,
        backbone: Network,
        n_classes: int,
        *,
        layer: str | None = None,
        depth: int = 9,
        add_on: AddOn | None = None,
        log_probabilities: bool = False,
        inference: Inference = "soft",
    ) -> None:
        require_count("depth", depth, MAX_DEPTH)
        default: AddOn = [{"type": "Conv2d", "out_channels": 256, "bias": False}, "Sigmoid"]
        super().__init__(
            backbone, n_classes, layer, default if add_on is None else add_on,
            depth=depth, log_probabilities=log_probabilities,
        )  # fmt: skip
        require_count("The head's size", n_classes * 2**depth, 10**9)
        if add_on is None:
            nn.init.xavier_normal_(self.extractor.add_on[0].weight)
        prototypes = 0.5 + 0.1 * torch.randn(2**depth - 1, self.channels)
        self.similarity = Euclidean(prototypes, "exp", 1e-14)
        self.head = TreeHead(n_classes, depth)
        self.inference = inference

    @property
    def inference(self) -> Inference:
        return self.settings["inference"]

    @inference.setter
    def inference(self, inference: Inference) -> None:
        if inference not in ("soft", "sample_max", "greedy"):
            raise ModelError(f"inference is 'soft', 'sample_max' or 'greedy', not {inference!r}.")
        self.settings["inference"] = inference

    @property
    def members(self) -> Tensor:
        return self.head.members_of(self.n_prototypes)

    def leaf_taken(self, scores: Tensor, label: int | None = None) -> Tensor:
        """The likeliest leaf; with a `label`, the one that adds most to that class."""
        arrivals = self.head.arrivals(
            (scores > 0.5).float() if self.inference == "greedy" else scores
        )
        if label is not None and self.inference == "soft":
            arrivals = arrivals + self.head.leaves.log_softmax(1)[:, label]
        return arrivals.argmax(1)

    def decide(self, scores: Tensor) -> Tensor:
        values = scores.detach() if self._passes_relevance else scores
        if self.inference == "soft":
            output = self.head(values)
        else:
            output = self.head.leaves.log_softmax(1)[self.leaf_taken(values)]
            output = output + 0 * values.sum(1, keepdim=True)  # the layers below stay in the graph
        if self._passes_relevance:
            return self.head.with_relevance(scores, output, self.leaf_taken(values))
        return output if self.settings["log_probabilities"] else output.exp()

    def prepare_for_relevance(self, is_lrp: bool) -> str:
        self.settings["log_probabilities"] = True  # the nearest thing to logits
        return super().prepare_for_relevance(is_lrp)

    def assess(self, z: Tensor, targets: Any, epoch: Epoch) -> Outcome:
        head = self.head
        arrivals = head.arrivals(self.score(z))
        output = head.mix(arrivals)

        def update_leaves(batch: int, batches: int) -> None:
            if batch == 0:  # each epoch replaces what the last one counted
                self._forgotten = head.leaves / batches
            gains = head.leaf_gains(arrivals, output, targets)
            head.leaves = (head.leaves - self._forgotten).relu() + gains

        return Outcome(
            output, {"cross_entropy": nn.functional.nll_loss(output, targets)}, update_leaves
        )

    def plan(self, recipe: Any) -> list[Step]:
        steps = recipe.first_steps(self)
        for number in range(recipe.warm_up_epochs + recipe.joint_epochs):
            joint = number >= recipe.warm_up_epochs
            rates: Any = dict.fromkeys(["late", "add_on", "prototypes"], recipe.rate)
            rates |= {"early": recipe.backbone_rate} if joint else {}
            scale = 0.5 ** sum(number >= start for start in recipe.halve_at)
            rates = {group: rate * scale for group, rate in rates.items()}
            steps.append(
                Epoch("joint" if joint else "warm-up", rates, {"cross_entropy": 1}, epsilon=1e-7)
            )
        return [
            *steps,
            Change("pruning", lambda _: self.prune(recipe.prune_below)),
            Change("projection", partial(project, self, distinct=recipe.distinct)),
        ]

    def start_on_patches(self, feed: Feed) -> None:
        start_tree(self, feed)

    def prune(self, below: float | None = None) -> "ProtoTree":
        """Remove the leaves that are no surer of a class than `below`, and needless branches."""
        chance = 1 / self.n_classes
        self.keep(self.head.prune(min(2 * chance, chance + 0.1) if below is None else below))
        return self

    def plot_tree(
        self, depth: int = 4, localisation: str = "upsampling", view: str = "crop"
    ) -> "Figure":
        """The first levels of the tree, with each branch's source patch. `report` draws all."""
        from pcx.casebased.explaining.figures import plot_tree

        return plot_tree(self, depth, localisation, view)
