"""The calls that every case-based model offers: fit, predict, explain, report and save."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from pcx.casebased.checkpoint import save_model
from pcx.casebased.inspection.local import CaseExplanation, explain
from pcx.casebased.inspection.overview import prototype_table
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.plan import Recipe, TrainableNetwork
from pcx.casebased.training.projection import project
from pcx.casebased.training.trainer import train
from pcx.data.batches import Batch, main_input
from pcx.model.inference import fast_inference
from pcx.model.passes import BatchLimit
from pcx.relevance.private import device_of
from pcx.support.progress import progress_bar

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Decision(NamedTuple):
    """What a case-based model makes of each sample.

    Attributes
    ----------
    label : ndarray of shape (n_samples,)
        The predicted class, or -1 where the model abstains.
    class_scores : ndarray of shape (n_samples, n_classes)
        The model's output.
    prototype_scores : ndarray of shape (n_samples, n_prototypes)
        How strongly each prototype is present.
    """

    label: np.ndarray
    class_scores: np.ndarray
    prototype_scores: np.ndarray


class CaseBasedModel(TrainableNetwork):
    """A classifier with built-in prototypes: the base class of `ProtoPNet` and its relatives.

    It is a torch module, and calling it gives the class scores. `PrototypeNetwork` describes its
    parameters and its parts.

    Attributes
    ----------
    recipe : type
        The `Recipe` whose fields are the keywords of `fit`.
    history_ : DataFrame
        After `fit`, a row for each step, with its phase, loss and accuracy.
    """

    recipe: ClassVar[type[Recipe]]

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
        """Train the model by its published recipe, on the device that it is on.

        Parameters
        ----------
        data : (images, labels), Dataset, DataLoader or path
            Labelled images that can be read by index.
        plain : (images, labels), Dataset, DataLoader or path, optional
            The images without augmentation, if `data` is augmented at random. Prototypes are
            projected onto these.
        out : str or Path, optional
            A run folder. The result is saved there, and the same call resumes an interrupted run.
        overwrite : bool, default=False
            Whether to start again if `out` already holds a run.
        progress : bool, default=True
            Whether to show progress bars.
        **recipe
            Fields of the model's `recipe`, such as `batch_size`.

        Returns
        -------
        self
            The trained model.
        """
        train(self, data, plain, self.recipe.checked(recipe), out, overwrite, progress)
        return self

    def predict(self, data: Any, progress: bool = True) -> Decision:
        """Classify images.

        Parameters
        ----------
        data : image, Tensor, Dataset, DataLoader or path
            One image or many.
        progress : bool, default=True
            Whether to show progress bars.

        Returns
        -------
        Decision
            The labels `(n_samples,)`, with the class scores and prototype scores behind them.
        """
        source = self.open(data)
        extract = fast_inference(self.extractor)
        limit = BatchLimit()

        def judge(batch: Batch) -> list[np.ndarray]:
            return [part.cpu().numpy() for part in self.judge(extract(main_input(batch.inputs)))]

        with torch.no_grad(), self.evaluating():
            batches = progress_bar("Predicting", progress, source.batches(device_of(self)))
            parts = [part for batch in batches for _, part in limit.pieces(batch, judge)]
        class_scores, scores = map(np.concatenate, zip(*parts, strict=True))
        labels = np.where(class_scores.any(1), class_scores.argmax(1), -1)
        return Decision(labels, class_scores, scores)

    def find_sources(self, data: Any, progress: bool = True) -> Self:
        """Find each prototype's nearest training patch, without moving the prototype.

        An imported model needs this before it can show its prototypes.

        Parameters
        ----------
        data : (images, labels), Dataset, DataLoader or path
            The labelled training images.
        progress : bool, default=True
            Whether to show progress bars.

        Returns
        -------
        self
            The model, with `sources` set.
        """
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
    ) -> CaseExplanation:
        """Explain one prediction by its prototypes: "this looks like that".

        Parameters
        ----------
        x : image, path or Tensor of shape (n_colours, height, width)
            One image.
        label : int or str, optional
            The class to explain. By default the predicted one.
        top : int, default=10
            The most prototypes that get a map. A tree shows its whole path.
        localisation : {"upsampling", "backprop", "smoothgrad", "prp", "random"}
            How a prototype's patch is found in an image.

        Returns
        -------
        CaseExplanation
            Each prototype's points, and where the strongest are found in the image.
        """
        return explain(self, x, label, top, localisation)

    def prototype_table(self) -> pd.DataFrame:
        """List the prototypes in use, with their classes and their source patches.

        Returns
        -------
        DataFrame
            A row for each prototype, with the `labels` of its classes and, once they are known,
            `source_index`, `source_label` and `source_cell`.
        """
        return prototype_table(self)

    def plot_prototypes(
        self, label: int | str | None = None, localisation: str = "upsampling", view: str = "box"
    ) -> "Figure":
        """Draw the source patches of the prototypes, up to 12 for each class.

        Parameters
        ----------
        label : int or str, optional
            The class to show. By default all, if there are at most 40.
        localisation : {"upsampling", "backprop", "smoothgrad", "prp", "random"}
            How a prototype's patch is found in an image.
        view : {"box", "crop", "heatmap"}, default="box"
            How a patch is shown. The box and the crop enclose the top 5 % of its map.

        Returns
        -------
        matplotlib.figure.Figure
            The figure.
        """
        from pcx.casebased.inspection.figures import plot_prototypes  # matplotlib loads slowly

        return plot_prototypes(self, label, localisation, view)

    def report(self, path: str | Path = "report.html", localisation: str = "upsampling") -> Path:
        """Write an HTML page with every prototype's source patch.

        Parameters
        ----------
        path : str or Path, default="report.html"
            The file, or a folder to put it in.
        localisation : {"upsampling", "backprop", "smoothgrad", "prp", "random"}
            How a prototype's patch is found in an image.

        Returns
        -------
        Path
            The file that was written.
        """
        from pcx.casebased.inspection.report import write_report  # its libraries load slowly

        return write_report(self, Path(path), localisation)

    def save(self, path: str | Path) -> None:
        """Write the model and its source images to one safetensors file, which holds no code.

        Parameters
        ----------
        path : str or Path
            A `.safetensors` file, or a folder to put `model.safetensors` in. `load_checkpoint`
            opens either.
        """
        save_model(self, Path(path))
