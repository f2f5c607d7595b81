"""ProtoTree (Nauta et al. 2021): a soft decision tree with a prototype in each branch."""

from functools import partial
from typing import TYPE_CHECKING, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from pcx.casebased.model import CaseBasedModel
from pcx.casebased.network import AddOn, BackboneLike, require_count
from pcx.casebased.parts.similarity import Euclidean
from pcx.casebased.parts.tree import Inference, TreeHead
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.plan import Change, Epoch, Group, Outcome, ProjectedRecipe, Step
from pcx.casebased.training.projection import project
from pcx.casebased.training.start import start_tree
from pcx.errors import ModelError
from pcx.relevance.redirect import detached

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_DEPTH = 16


class ProtoTreeRecipe(ProjectedRecipe):
    """How a `ProtoTree` is trained: warm-up, joint training, pruning and projection.

    Parameters
    ----------
    warm_up_epochs, joint_epochs : int
        The epochs in which only the backbone's last block learns with the tree, and those in which
        all of it does.
    rate, backbone_rate : float
        The learning rates from the backbone's last block on, and below it.
    halve_at : list of int
        The epochs at which the rates are halved.
    prune_below : float, optional
        Leaves that are no surer of a class than this are removed. By default twice chance, which
        is 0.01 for 200 classes, but at most 0.1 above chance.
    """

    warm_up_epochs: NonNegativeInt = 30
    joint_epochs: NonNegativeInt = 70
    rate: NonNegativeFloat = 1e-3
    backbone_rate: NonNegativeFloat = 1e-5
    halve_at: list[NonNegativeInt] = Field(default=[60, 70, 80, 90])
    prune_below: float | None = Field(None, ge=0, lt=1)
    random_start_from: ClassVar[float] = 100


class ProtoTree(CaseBasedModel):
    """A soft decision tree, in which each branch asks whether its prototype is in the image.

    Parameters
    ----------
    backbone : str, Module or Backbone
        `timm/NAME`, a torchvision name, or a module that `torch.fx` can trace, which is copied.
    n_classes : int
        The number of classes.
    layer : str, optional
        Where to cut the backbone. By default at its last feature map.
    depth : int, default=9
        The number of levels. Before pruning, the tree has `2**depth` leaves.
    add_on : sequence of str or dict, optional
        The layers after the backbone, as in `[{"type": "Conv2d", "out_channels": 64}, "Sigmoid"]`.
        By default a 1 x 1 convolution to 256 channels and a sigmoid.
    log_probabilities : bool, default=False
        Whether the class scores are log-probabilities, and not probabilities.
    inference : {"soft", "sample_max", "greedy"}, default="soft"
        "soft" weighs all leaves. "sample_max" takes the likeliest, and "greedy" the one that the
        likelier side of each branch leads to.

    References
    ----------
    Nauta et al. (2021), "Neural Prototype Trees for Interpretable Fine-grained Image Recognition".
    """

    recipe = ProtoTreeRecipe
    head: TreeHead

    def __init__(
        self,
        backbone: BackboneLike,
        n_classes: int,
        *,
        layer: str | None = None,
        depth: int = 9,
        add_on: AddOn | None = None,
        log_probabilities: bool = False,
        inference: Inference = "soft",
    ) -> None:
        require_count("depth", depth, MAX_DEPTH)
        has_default_add_on = add_on is None
        if add_on is None:
            add_on = [{"type": "Conv2d", "out_channels": 256, "bias": False}, "Sigmoid"]
        super().__init__(
            backbone,
            n_classes,
            layer,
            add_on,
            depth=depth,
            log_probabilities=log_probabilities,
        )
        require_count("The head's size", n_classes * 2**depth, 10**9)
        if has_default_add_on:
            nn.init.xavier_normal_(self.extractor.add_on.get_parameter("0.weight"))
        prototypes = 0.5 + 0.1 * torch.randn(2**depth - 1, self.channels)
        self.similarity = Euclidean(prototypes, "exp", epsilon=1e-14)
        self.head = TreeHead(n_classes, depth)
        self.inference = inference

    @property
    def inference(self) -> Inference:
        """How the leaves give the output: "soft", "sample_max" or "greedy". It can be set."""
        return self.settings["inference"]

    @inference.setter
    def inference(self, inference: Inference) -> None:
        if inference not in ("soft", "sample_max", "greedy"):
            raise ModelError(f"inference is 'soft', 'sample_max' or 'greedy', not {inference!r}.")
        self.settings["inference"] = inference

    @property
    def members(self) -> Tensor:
        """The classes of the leaves below each prototype: booleans `(n_prototypes, n_classes)`."""
        return self.head.members_of(self.n_prototypes)

    def leaf_taken(self, scores: Tensor, label: int | None = None) -> Tensor:
        """Find the leaf in which each sample most likely ends.

        Parameters
        ----------
        scores : Tensor of shape (n_samples, n_prototypes)
            The prototype scores.
        label : int, optional
            With soft inference, find instead the leaf that adds most to this class.

        Returns
        -------
        Tensor of shape (n_samples,)
            Rows of `head.leaves` and `head.paths`.
        """
        return self.head.leaf_taken(scores, self.inference, label)

    def decide(self, scores: Tensor) -> Tensor:
        """Send prototype scores down the tree, as `inference` says.

        Parameters
        ----------
        scores : Tensor of shape (n_samples, n_prototypes)
            The prototype scores.

        Returns
        -------
        class_scores : Tensor of shape (n_samples, n_classes)
            The classes' probabilities, or their logarithms.
        """
        values = detached(scores) if self._passes_relevance else scores
        if self.inference == "soft":
            output = self.head(values)
        else:
            output = self.head.leaves.log_softmax(1)[self.leaf_taken(values)]
            output = output + 0 * values.sum(1, keepdim=True)  # the layers below stay in the graph
        if self._passes_relevance:
            return self.head.with_relevance(scores, output, self.leaf_taken(values))
        return output if self.settings["log_probabilities"] else output.exp()

    def prepare_for_relevance(self, is_lrp: bool) -> str:
        """Make the tree ready for relevance, and switch its output to log-probabilities.

        Parameters
        ----------
        is_lrp : bool
            Whether LRP's relevance is propagated, and not a plain gradient.

        Returns
        -------
        str
            The name of the layer whose outputs are the concepts.
        """
        self.settings["log_probabilities"] = True  # the nearest thing to logits
        return super().prepare_for_relevance(is_lrp)

    def assess(self, z: Tensor, targets: Tensor, epoch: Epoch) -> Outcome:
        """Compute the tree's loss for one batch. The leaves learn without gradients.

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
            Log-probabilities `(n_samples, n_classes)`, the scalar term "cross_entropy", and the
            update of the leaves.
        """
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

    def plan(self, recipe: ProtoTreeRecipe) -> list[Step]:
        """Plan warm-up, joint training, pruning and projection.

        Parameters
        ----------
        recipe : ProtoTreeRecipe
            The keywords of `fit`.

        Returns
        -------
        list of Epoch or Change
            The steps, in order.
        """
        steps = recipe.first_steps(self)
        for number in range(recipe.warm_up_epochs + recipe.joint_epochs):
            phase = "warm-up" if number < recipe.warm_up_epochs else "joint"
            rates: dict[Group, float] = {
                "late": recipe.rate,
                "add_on": recipe.rate,
                "prototypes": recipe.rate,
            }
            if phase == "joint":
                rates["early"] = recipe.backbone_rate
            halvings = [start for start in recipe.halve_at if start <= number]
            rates = {group: rate * 0.5 ** len(halvings) for group, rate in rates.items()}
            steps.append(Epoch(phase, rates, {"cross_entropy": 1}, epsilon=1e-7))
        return [
            *steps,
            Change("pruning", lambda _: self.prune(recipe.prune_below)),
            Change("projection", partial(project, self, distinct=recipe.distinct)),
        ]

    def start_on_patches(self, feed: Feed) -> None:
        """Give similar classes neighbouring leaves, and place each prototype to tell them apart.

        Parameters
        ----------
        feed : Feed
            The training images.
        """
        start_tree(self, self.head, feed)

    def prune(self, below: float | None = None) -> "ProtoTree":
        """Remove the leaves that are unsure of their class, and the branches left needless.

        Parameters
        ----------
        below : float, optional
            Leaves whose top probability is no higher go. By default twice chance, but at most 0.1
            above chance.

        Returns
        -------
        self
            The model, changed in place.
        """
        if below is None:
            chance = 1 / self.n_classes
            below = min(2 * chance, chance + 0.1)
        self.keep(self.head.prune(below))
        return self

    def plot_tree(
        self, depth: int = 4, localisation: str = "upsampling", view: str = "crop"
    ) -> "Figure":
        """Draw the first levels of the tree, with each branch's source patch.

        Parameters
        ----------
        depth : int, default=4
            How many levels to draw, at most 7. `report` shows them all.
        localisation : {"upsampling", "backprop", "smoothgrad", "prp", "random"}
            How a prototype's patch is found in an image.
        view : {"box", "crop", "heatmap"}, default="crop"
            How a patch is shown. The box and the crop enclose the top 5 % of its map.

        Returns
        -------
        matplotlib.figure.Figure
            The figure.
        """
        from pcx.casebased.inspection.figures import plot_tree  # matplotlib loads slowly

        return plot_tree(self, self.head, depth, localisation, view)
