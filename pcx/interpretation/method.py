"""The interface: for a batch, a method gives its relevant units, their scores and their maps."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import torch
import xxhash
from torch import Tensor, nn

from pcx.data.batches import Batch, main_input
from pcx.data.display import Display
from pcx.data.maps import resized, unit_range
from pcx.data.sources import Source, Stream
from pcx.errors import MismatchError, NotFittedError, PCXError
from pcx.interpretation.reader import LayerReader
from pcx.interpretation.response import Response, Targets
from pcx.model.concept_model import ConceptModel
from pcx.relevance.layers import Layer
from pcx.relevance.network import Trace
from pcx.support.devices import CPU


@dataclass(frozen=True, eq=False)
class Explained:
    """A batch with its explanations, which every metric reads.

    Attributes
    ----------
    method : Method
        What made the explanations.
    inputs : Tensor of shape (samples, channels, height, width)
    labels : Tensor of shape (samples,)
        The predicted classes.
    units : Tensor of shape (samples, k)
        The weightiest units first.
    cells, scores : Tensor of shape (samples, k)
        The flat position of each unit's highest score, and that score.
    weights : Tensor of shape (samples, k)
        How much each unit speaks for the prediction. Zero marks an empty place.
    maps : Tensor of shape (samples, k, height, width)
        From 0 to 1.
    all_scores : Tensor of shape (samples, all units)
    display : Display
        Turns inputs into pixels, and back.
    """

    method: "Method"
    inputs: Tensor
    labels: Tensor
    units: Tensor
    cells: Tensor
    scores: Tensor
    weights: Tensor
    maps: Tensor
    all_scores: Tensor
    display: Display

    def __repr__(self) -> str:
        return f"Explained({type(self.method).__name__}, maps of shape {tuple(self.maps.shape)})"

    @cached_property
    def combined(self) -> Tensor:
        """The weighted sum of each sample's maps, `(samples, height, width)` from 0 to 1."""
        return unit_range((self.maps * self.weights[..., None, None]).sum(1))

    def targets(self, places: int) -> Targets:
        """Name the first units, so that `Method.maps` can draw them again.

        Parameters
        ----------
        places : int
            The number of units for each sample.

        Returns
        -------
        Targets
            The labels `(samples,)`, and the units and cells `(samples, places)`.
        """
        return Targets(self.labels, self.units[:, :places], self.cells[:, :places])


class Method(LayerReader):
    """Explains an image classifier by *units*: prototypes, channels or the like.

    Subclasses define `weights`, and where the defaults do not fit, `fields` and `maps`.

    Parameters
    ----------
    model : nn.Module, ConceptModel or fitted PCX
        The classifier. The method inherits its settings, such as `output` and `device`.
    layer : str, optional
        The layer to read. By default that of `model`, or else the last feature map.
    classes : list or dict, optional
        `classes[label]` is the model output for a label. By default those of `model`.
    progress : bool, optional
        Whether long work shows a progress bar. By default as for `model`.

    Attributes
    ----------
    model : nn.Module
        The user's module.
    concept_model : ConceptModel
        That module with all its settings.
    has_units : bool
        False if there is only one map, for the class.
    needs_fit : bool
        Whether `fit` has yet to be called.
    is_noise : bool
        Whether the maps are drawn at random.
    """

    has_units = True
    needs_fit = False
    is_noise = False
    _draw = 0
    _fitted_weights: str | None = None  # their checksum

    def fields(self, layers: list[Tensor], logits: Tensor) -> list[Tensor]:
        """Score each unit at each position.

        Parameters
        ----------
        layers : list of Tensor of shape (samples, channels, height, width)
        logits : Tensor of shape (samples, classes)

        Returns
        -------
        list of Tensor of shape (samples, units, height, width)
            By default the layers themselves.
        """
        return layers

    def weights(self, x: Tensor, response: Response, labels: Tensor) -> Tensor:
        """Say how much each unit speaks for a class.

        Parameters
        ----------
        x : Tensor of shape (samples, channels, height, width)
        response : Response
            The result of `respond(x)`.
        labels : Tensor of shape (samples,)

        Returns
        -------
        Tensor of shape (samples, units)
        """
        raise NotImplementedError

    def maps(self, x: Tensor, response: Response, targets: Targets) -> Tensor:
        """Show where in the images some units are.

        Parameters
        ----------
        x : Tensor of shape (samples, channels, height, width)
        response : Response
            The result of `respond(x)`.
        targets : Targets
            The `labels`, and `k` `units` and `cells` for each sample.

        Returns
        -------
        Tensor of shape (samples, k, height, width)
            From 0 to 1. By default the enlarged fields.
        """
        rows = [
            torch.stack([resized(response.field(i, unit), x.shape[2:]) for unit in units])
            for i, units in enumerate(targets.units.tolist())
        ]
        return unit_range(torch.stack(rows))

    def members(self) -> Tensor | None:
        """Say which classes each unit stands for.

        Returns
        -------
        Tensor of bool, of shape (units, classes), or None
            None if units have no classes.
        """
        return None

    def fit(self, data: Any) -> Self:
        """Learn from training images, if the method needs to.

        Parameters
        ----------
        data : tensor, tuple, Dataset, DataLoader or path

        Returns
        -------
        Method
            This method.
        """
        return self

    def require_fitted(self) -> None:
        """Refuse to go on without a fit that belongs to the model's present weights.

        Raises
        ------
        NotFittedError
            If the method needs a fit.
        MismatchError
            If the weights have changed since the fit.
        """
        name = type(self).__name__
        if self.needs_fit:
            raise NotFittedError(f"{name} is not fitted yet. Call fit(train).")
        if self._fitted_weights and self._fitted_weights != self.concept_model.digest():
            raise MismatchError(
                f"The model's weights have changed since {name} was fitted. Call fit again, or "
                "on(model) to keep what it has learned."
            )

    @torch.inference_mode(False)
    def explain(self, data: Any, top: int = 10, display: Display | None = None) -> Explained:
        """Find the units behind each prediction, with their maps.

        Parameters
        ----------
        data : tensor, tuple, Dataset, DataLoader, path or list of paths
            A batch of images. All of them and their maps are held in memory.
        top : int, default 10
            The number of units for each image.
        display : Display, optional
            Turns inputs into pixels. It is used if the images lie within its range.

        Returns
        -------
        Explained
        """
        self.require_fitted()
        if top < 1:
            raise PCXError(f"top must be at least 1, not {top}.")
        source = self.open(data, labelled=False)
        run = partial(self.concept_model.run, title=None, device=CPU)
        loaded = run(source, lambda batch: main_input(batch.inputs).cpu())
        x = torch.cat([images for _, images in loaded]).float()
        # As one batch while memory lasts: noise is seeded by the batch, and metrics draw it again.
        pieces = [columns for _, columns in run(Stream([x]), partial(self._columns, top=top))]
        columns = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
        if display is None or not display.holds(x):
            display = self.display(source, x)
        return Explained(method=self, inputs=x, display=display, **columns)

    def seed(self, x: Tensor) -> int:
        """Seed a method's noise by the images, so that it is not taken for a change.

        Parameters
        ----------
        x : Tensor of shape (samples, channels, height, width)

        Returns
        -------
        int
        """
        draw = self._draw if self.is_noise else 0
        return xxhash.xxh32_intdigest(x.cpu().contiguous().numpy().data, draw)

    def on(self, model: nn.Module | ConceptModel) -> Self:
        """Use this method, as it is fitted, on a changed version of its model.

        Parameters
        ----------
        model : nn.Module or ConceptModel
            Only its module counts: the settings stay those of this method.

        Returns
        -------
        Method
            A copy of this method.
        """
        other = copy.copy(self)
        other._concept_model = self.concept_model.with_module(model)
        other.model = other._concept_model.module
        other._draw = self._draw + 1
        if self._fitted_weights:
            other._fitted_weights = other.concept_model.digest()
        return other

    @contextmanager
    def _fitting(self, data: Any) -> Iterator[Source]:
        """Open training data, and tie what is learned from it to the model's present weights."""
        source = self.open(data)
        self._settle(source)
        self.needs_fit = True
        yield source
        self.needs_fit, self._fitted_weights = False, self.concept_model.digest()

    def _response(self, trace: Trace, layers: list[Layer], x: Tensor) -> Response:
        response = super()._response(trace, layers, x)
        if self.needs_fit:
            return response
        self.require_fitted()
        return response._replace(fields=self.fields(response.layers, response.logits))

    def _columns(self, batch: Batch, top: int) -> dict[str, Tensor]:
        """The attributes of `Explained` that have a row for each sample."""
        x = main_input(batch.inputs)
        response = self.respond(x)
        labels = response.logits.argmax(1)
        scores, cells = response.peaks()
        weights = self.weights(x, response, labels).detach().clamp_min(0)
        weights, units = weights.topk(min(top, weights.shape[1]), 1)
        targets = Targets(labels, units, cells.gather(1, units))
        columns = targets._asdict() | {
            "scores": scores.gather(1, units).float(),
            "weights": weights.float(),
            "maps": self.maps(x, response, targets).float(),
            "all_scores": scores.float(),
        }
        return {name: column.cpu() for name, column in columns.items()}
