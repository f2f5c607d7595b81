"""The network that all case-based models share: extractor, similarity and head."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from pcx.casebased.parts.backbone import Backbone
from pcx.casebased.parts.heads import LinearHead
from pcx.casebased.parts.layers import Spec, build_add_on
from pcx.casebased.parts.similarity import Euclidean, Similarity
from pcx.casebased.parts.sources import SourcePatches
from pcx.casebased.parts.tree import TreeHead
from pcx.data.classes import ClassMap
from pcx.data.display import Display
from pcx.data.opening import open_source
from pcx.data.preprocessing import Preprocessing, normalisation_of, require_normalisation
from pcx.data.sources import Source
from pcx.errors import ModelError
from pcx.relevance.redirect import detached
from pcx.support.limits import MAX_CLASSES

BackboneLike = str | nn.Module
AddOn = Sequence[Spec | str]
MAX_PROTOTYPES = 200_000


class FeatureExtractor(nn.Sequential):
    """The backbone, followed by the add-on layers."""

    backbone: Backbone
    add_on: nn.Sequential


class PrototypeNetwork(nn.Module):
    """A network that classifies an image by comparing its patches with prototypes.

    It holds the weights and the forward pass. `CaseBasedModel` adds training, files and
    explanations, and each model supplies `similarity` and `head`.

    Parameters
    ----------
    backbone : str, Module or Backbone
        The network that turns images into feature maps.
    n_classes : int
        The number of classes.
    layer : str or None
        Where to cut the backbone; None for its last feature map.
    add_on : sequence of str or dict
        The layers after the backbone.
    **settings
        The model's further arguments, which a checkpoint stores.

    Attributes
    ----------
    extractor : Module
        `extractor.backbone`, followed by `extractor.add_on`.
    similarity : Module
        Compares feature maps with its `prototypes` `(n_prototypes, n_channels)`.
    head : Module
        Turns prototype scores into class scores.
    scores : Module
        Passes the prototype scores on unchanged. `PCX` takes them as its concepts.
    class_names : list of str
        A name for each class.
    sources : SourcePatches or None
        The training patch behind each prototype, once these are known.
    is_trained : bool
        Once true, `fit` goes on from the present weights.
    """

    similarity: Similarity
    head: LinearHead | TreeHead

    def __init__(
        self,
        backbone: BackboneLike,
        n_classes: int,
        layer: str | None,
        add_on: AddOn,
        **settings: Any,
    ) -> None:
        super().__init__()
        require_count("n_classes", n_classes, MAX_CLASSES, least=2)
        if not isinstance(backbone, Backbone):
            backbone = Backbone(backbone, layer)
        elif layer not in (None, backbone.layer):
            raise ModelError(f"The Backbone is cut at {backbone.layer!r}. Leave out layer=.")
        layers, self.channels = build_add_on(add_on, backbone.channels)
        self.extractor = FeatureExtractor(OrderedDict(backbone=backbone, add_on=layers))
        self.scores = nn.Identity()
        self.settings = {"n_classes": n_classes, "add_on": list(add_on), **settings}
        self.n_classes = n_classes
        self.class_names = [str(label) for label in range(n_classes)]
        self.sources: SourcePatches | None = None
        self.is_trained = False
        self._passes_relevance = False
        self.eval()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):  # a part that is added later starts in the model's mode
            value.train(self.training)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        self.is_trained = True
        super()._load_from_state_dict(*arguments, **options)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the class scores of a batch of images.

        Parameters
        ----------
        x : Tensor of shape (n_samples, n_colours, height, width)
            Preprocessed images.

        Returns
        -------
        class_scores : Tensor of shape (n_samples, n_classes)
            The model's output.
        """
        z = self.extractor(x)
        if self._passes_relevance:
            scores = self.similarity.with_relevance(z, self.score(detached(z)))
        else:
            scores = self.score(z)
        return self.decide(self.scores(scores))

    def score(self, z: Tensor) -> Tensor:
        """Compute how strongly each prototype is present in each feature map.

        Parameters
        ----------
        z : Tensor of shape (n_samples, n_channels, rows, columns)
            Feature maps, as `extractor` gives them.

        Returns
        -------
        scores : Tensor of shape (n_samples, n_prototypes)
            The prototype scores.
        """
        return self.similarity.activate(self.similarity.nearest(z)[0])

    def decide(self, scores: Tensor) -> Tensor:
        """Turn prototype scores into class scores.

        Parameters
        ----------
        scores : Tensor of shape (n_samples, n_prototypes)
            The prototype scores.

        Returns
        -------
        class_scores : Tensor of shape (n_samples, n_classes)
            The model's output.
        """
        return self.head(scores)

    def prepare_for_relevance(self, is_lrp: bool) -> str:
        """Make the network ready for relevance. The engine calls this on its private copy.

        Parameters
        ----------
        is_lrp : bool
            Whether LRP's relevance is propagated, and not a plain gradient.

        Returns
        -------
        str
            The name of the layer whose outputs are the concepts.
        """
        self.require_explainable()
        self._passes_relevance = is_lrp
        if isinstance(self.similarity, Euclidean):
            self.similarity.rounding = None
        return "scores"

    def support(self, scores: Tensor, labels: Tensor | int) -> Tensor:
        """Compute how much each prototype speaks for a class. A tree has no such points.

        Parameters
        ----------
        scores : Tensor of shape (n_samples, n_prototypes)
            The prototype scores.
        labels : int or Tensor of shape (n_samples,)
            The class, for all samples or for each.

        Returns
        -------
        points : Tensor of shape (n_samples, n_prototypes)
            Each score times its weight in the head.
        """
        if isinstance(self.similarity, Euclidean) and self.similarity.activation == "linear":
            scores = 1 / (1 - scores)  # minus a distance is never positive
        assert isinstance(self.head, LinearHead)
        return scores * self.head.weights()[labels].detach()

    def require_explainable(self) -> None:
        """Refuse a model whose class scores do not follow from its prototype scores."""

    @property
    def n_prototypes(self) -> int:
        """The number of prototypes, which pruning lowers."""
        return len(self.similarity.prototypes)

    @property
    def members(self) -> Tensor:
        """Which classes each prototype stands for: booleans `(n_prototypes, n_classes)`."""
        assert isinstance(self.head, LinearHead)
        return self.head.members

    @property
    def preprocessing(self) -> Preprocessing | None:
        """How image files become inputs, or None if that is not known. It can be set."""
        return self.extractor.backbone.preprocessing

    @preprocessing.setter
    def preprocessing(self, preprocessing: Preprocessing | None) -> None:
        self.extractor.backbone.preprocessing = preprocessing

    @property
    def classes(self) -> ClassMap:
        """The map between class numbers and class names."""
        return ClassMap(list(range(self.n_classes)), self.class_names)

    def keep(self, ids: Tensor) -> None:
        """Remove all prototypes but these, in place.

        Parameters
        ----------
        ids : Tensor of shape (n_kept,)
            The prototypes that stay, in ascending order.
        """
        self.similarity.keep(ids)
        self.head.keep(ids)
        if self.sources is not None:
            self.sources = self.sources.keep(ids)

    def open(self, data: Any) -> Source:
        """Wrap data for reading, and check that it is normalised as the model expects.

        Parameters
        ----------
        data : image, Tensor, Dataset, DataLoader or path
            The images, with or without labels.

        Returns
        -------
        Source
            The data, to be read in batches.
        """
        source = open_source(data, self, sample_ndim=3)
        if preprocessing := self.preprocessing:
            require_normalisation([preprocessing.mean, preprocessing.std], source.normalisation)
        return source

    def display(self, x: Tensor) -> Display:
        """Find out how the model's inputs are turned back into pictures.

        Parameters
        ----------
        x : Tensor of shape (n_samples, n_colours, height, width)
            Preprocessed images.

        Returns
        -------
        Display
            The input values of black and white; estimated from `x` if no known ones fit it.
        """
        if self.sources is not None:
            return self.sources.display
        return Display.of(x, normalisation_of(self.preprocessing))

    def judge(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Compute class scores and prototype scores, and check that the latter are finite.

        Parameters
        ----------
        z : Tensor of shape (n_samples, n_channels, rows, columns)
            Feature maps, as `extractor` gives them.

        Returns
        -------
        class_scores : Tensor of shape (n_samples, n_classes)
            The model's output.
        scores : Tensor of shape (n_samples, n_prototypes)
            The prototype scores.
        """
        scores = self.scores(self.score(z))
        if not scores.isfinite().all():
            raise ModelError("A prototype score is NaN or infinite. Check inputs and weights.")
        return self.decide(scores), scores

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Enter evaluation mode for a `with` block, and then restore each module's mode."""
        in_training = [module for module in self.modules() if module.training]
        try:
            if in_training:
                self.eval()
            yield
        finally:
            for module in in_training:
                module.training = True


def require_count(name: str, value: Any, most: int = MAX_PROTOTYPES, least: int = 1) -> None:
    """Refuse a value that is not a whole number from `least` to `most`."""
    if not (isinstance(value, int | np.integer) and least <= value <= most):
        raise ModelError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
