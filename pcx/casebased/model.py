"""What all case-based models share: extractor, similarity and head, and the user's calls."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pcx.casebased.parts.backbone import Backbone
from pcx.casebased.parts.layers import Spec, build_add_on
from pcx.casebased.parts.similarity import Euclidean, Similarity
from pcx.casebased.parts.sources import SourcePatches
from pcx.casebased.training.plan import Epoch, Outcome, Recipe, Step
from pcx.data.batches import main_input
from pcx.data.classes import ClassMap
from pcx.data.display import Display
from pcx.data.opening import open_source
from pcx.data.preprocessing import Preprocessing, require_normalisation
from pcx.data.sources import Source
from pcx.errors import ModelError
from pcx.model.inference import fast_inference
from pcx.relevance.private import device_of
from pcx.support.limits import MAX_CLASSES
from pcx.support.progress import progress_bar

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pcx.casebased.explaining.local import CaseExplanation

Network = str | nn.Module
AddOn = Sequence[Spec | str]
MAX_PROTOTYPES = 200_000


class Decision(NamedTuple):
    """For each sample: its class (-1 if the model abstains), and the scores behind it."""

    label: np.ndarray
    class_scores: np.ndarray
    prototype_scores: np.ndarray


class CaseBasedModel(nn.Module):
    """Calling it gives the class scores.

    Attributes
    ----------
    extractor, similarity, head : the three parts
    scores : passes the prototype scores on; `PCX` takes them as its concepts
    sources : the training patch behind each prototype, once they are known
    is_trained : once true, `fit` goes on from the present weights
    history_ : after `fit`, a row for each epoch
    """

    recipe: ClassVar[type[Recipe]]
    similarity: Similarity
    head: Any

    def __init__(
        self, backbone: Network, n_classes: int, layer: str | None, add_on: AddOn, **settings: Any
    ) -> None:
        super().__init__()
        require_count("n_classes", n_classes, MAX_CLASSES, least=2)
        if not isinstance(backbone, Backbone):
            backbone = Backbone(backbone, layer)
        elif layer not in (None, backbone.layer):
            raise ModelError(f"The Backbone is cut at {backbone.layer!r}. Leave out layer=.")
        layers, self.channels = build_add_on(add_on, backbone.channels)
        self.extractor: Any = nn.Sequential(OrderedDict(backbone=backbone, add_on=layers))
        self.scores = nn.Identity()
        self.settings = {"n_classes": n_classes, "add_on": list(add_on), **settings}
        self.n_classes, self.class_names = n_classes, [str(c) for c in range(n_classes)]
        self.sources: SourcePatches | None = None
        self.is_trained = self._passes_relevance = False
        self.eval()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):  # a part that is added later starts in the model's mode
            value.train(self.training)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        self.is_trained = True
        super()._load_from_state_dict(*arguments, **options)

    def forward(self, x: Tensor) -> Tensor:
        z = self.extractor(x)
        if self._passes_relevance:
            scores = self.similarity.with_relevance(z, self.score(z.detach()))
        else:
            scores = self.score(z)
        return self.decide(self.scores(scores))

    def score(self, z: Tensor) -> Tensor:
        """Each prototype's score `(samples, prototypes)` for a batch of feature maps."""
        return self.similarity.activate(self.similarity.nearest(z)[0])

    def decide(self, scores: Tensor) -> Tensor:
        return self.head(scores)

    def prepare_for_relevance(self, is_lrp: bool) -> str:
        """Called by the relevance engine on its own copy. Returns the layer of the concepts."""
        self.require_explainable()
        self._passes_relevance = is_lrp
        if isinstance(self.similarity, Euclidean):
            self.similarity.rounding = None
        return "scores"

    def support(self, scores: Tensor, labels: Tensor | int) -> Tensor:
        """How much each prototype speaks for a class under a linear head: its points."""
        if isinstance(self.similarity, Euclidean) and self.similarity.activation == "linear":
            scores = 1 / (1 - scores)  # minus a distance is never positive
        return scores * self.head.weights()[labels].detach()

    def require_explainable(self) -> None:
        """Refuse a model whose class scores do not follow from its prototype scores."""

    @property
    def n_prototypes(self) -> int:
        return len(self.similarity.prototypes)

    @property
    def members(self) -> Tensor:
        """Which classes each prototype stands for, `(prototypes, classes)`."""
        return self.head.members

    @property
    def preprocessing(self) -> Preprocessing | None:
        return self.extractor.backbone.preprocessing

    @preprocessing.setter
    def preprocessing(self, preprocessing: Preprocessing | None) -> None:
        self.extractor.backbone.preprocessing = preprocessing

    @property
    def classes(self) -> ClassMap:
        return ClassMap(list(range(self.n_classes)), self.class_names)

    def keep(self, ids: Tensor) -> None:
        """Remove all prototypes but these."""
        self.similarity.keep(ids)
        self.head.keep(ids)
        self.sources = self.sources and self.sources.keep(ids)

    def plan(self, recipe: Any) -> list[Step]:
        """The epochs of training, and what happens between them."""
        raise NotImplementedError

    def views(self, x: Tensor, labels: Tensor, epoch: Epoch) -> tuple[Tensor, Any]:
        """What an epoch that `changes_images` trains on, and its targets."""
        raise NotImplementedError

    def assess(self, z: Tensor, targets: Any, epoch: Epoch) -> Outcome:
        """The terms of the loss for a batch of feature maps."""
        raise NotImplementedError

    def assess_head(self, scores: Tensor, labels: Tensor) -> Outcome:
        """The terms that depend on the head."""
        output = self.head(scores)
        fit = nn.functional.cross_entropy(output, labels)
        return Outcome(output, {"cross_entropy": fit, "l1": self.head.foreign_weight()})

    def fit(
        self,
        data: Any,
        *,
        plain: Any = None,
        out: str | Path | None = None,
        overwrite: bool = False,
        progress: bool = True,
        **recipe: Any,
    ) -> Self:
        """Train by the model's published recipe; see its `Recipe` for the keywords.

        If `data` is augmented at random, `plain` holds the images as they are, for projection.
        With a folder `out`, the result is saved there and an interrupted call resumes.
        """
        from pcx.casebased.training.trainer import train

        train(self, data, plain, self.recipe.checked(recipe), out, overwrite, progress)
        return self

    def open(self, data: Any) -> Source:
        source = open_source(data, self, sample_ndim=3)
        if own := self.preprocessing:
            require_normalisation([own.mean, own.std], source.normalisation)
        return source

    def display(self, x: Tensor) -> Display:
        """How inputs like these become pictures."""
        if self.sources is not None:
            return self.sources.display
        own = self.preprocessing
        return Display.known(list(own.mean), list(own.std)) if own else Display.estimated(x)

    def predict(self, data: Any, progress: bool = True) -> Decision:
        """Classify one image, a batch, a Dataset, a DataLoader or image files."""
        source, parts = self.open(data), []
        extract = fast_inference(self.extractor)
        with torch.no_grad(), self.evaluating():
            for batch in progress_bar("Predicting", progress, source.batches(device_of(self))):
                parts.append(self.judge(extract(main_input(batch.inputs))))
        class_scores, scores = (torch.cat(part).cpu().numpy() for part in zip(*parts, strict=True))
        labels = np.where(class_scores.any(1), class_scores.argmax(1), -1)
        return Decision(labels, class_scores, scores)

    def judge(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Class scores and prototype scores for a batch of feature maps."""
        scores = self.scores(self.score(z))
        if not scores.isfinite().all():
            raise ModelError("A prototype score is NaN or infinite. Check inputs and weights.")
        return self.decide(scores), scores

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, after which each module is in the mode in which it was."""
        in_training = [module for module in self.modules() if module.training]
        try:
            if in_training:
                self.eval()
            yield
        finally:
            for module in in_training:
                module.training = True

    def find_sources(self, data: Any, progress: bool = True) -> Self:
        """Find each prototype's nearest training patch, without moving it; for imported models."""
        from pcx.casebased.training.feed import Feed
        from pcx.casebased.training.projection import project

        with self.evaluating():
            project(self, Feed(self, data, progress=progress), move=False)
        return self

    def explain(
        self,
        x: Any,
        label: int | str | None = None,
        *,
        top: int = 10,
        localisation: str = "upsampling",
    ) -> "CaseExplanation":
        """This looks like that: the prototypes behind one prediction, or behind `label`."""
        from pcx.casebased.explaining.local import explain

        return explain(self, x, label, top, localisation)

    def prototype_table(self) -> pd.DataFrame:
        """Every prototype in use, with its classes and its source patch."""
        from pcx.casebased.explaining.overview import prototype_table

        return prototype_table(self)

    def plot_prototypes(
        self, label: int | str | None = None, localisation: str = "upsampling", view: str = "box"
    ) -> "Figure":
        """The source patches of one class's prototypes, or of all classes."""
        from pcx.casebased.explaining.figures import plot_prototypes

        return plot_prototypes(self, label, localisation, view)

    def report(self, path: str | Path = "report.html", localisation: str = "upsampling") -> Path:
        """Write an HTML page with every prototype's source patch, and return its path."""
        from pcx.casebased.explaining.report import write_report

        return write_report(self, Path(path), localisation)

    def save(self, path: str | Path) -> None:
        """Write the model and its source images to one safetensors file. It holds no code."""
        from pcx.casebased.files.checkpoint import save_model

        save_model(self, Path(path))


def require_count(name: str, value: Any, most: int = MAX_PROTOTYPES, least: int = 1) -> None:
    if not (isinstance(value, int | np.integer) and least <= value <= most):
        raise ModelError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
