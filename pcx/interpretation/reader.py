"""The half of a method that runs the model: its data, layers, classes and passes."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcx.data.batches import Batch, main_input
from pcx.data.classes import Classes, ClassMap, require_matching_labels, sign_problem
from pcx.data.display import Display
from pcx.data.labels import NO_LABEL
from pcx.data.preprocessing import normalisation_of, preprocessing_of
from pcx.data.sources import Indexed, InMemory, Source
from pcx.errors import DataError, ModelError
from pcx.interpretation.response import Response
from pcx.model.concept_model import ConceptModel
from pcx.model.tasks import Classification, Detection, Segmentation, task_of
from pcx.relevance.engine import Engine
from pcx.relevance.layers import Layer
from pcx.relevance.network import Trace
from pcx.relevance.private import private_copy


class LayerReader:
    """Reads some layers of an image classifier, with true gradients. `Method` builds on it."""

    _reads_concepts = False  # whether an inherited basis applies; otherwise layers are channels

    def __init__(
        self,
        model: Any,
        layer: str | None = None,
        classes: Classes = None,
        *,
        progress: bool | None = None,
    ) -> None:
        settings = ConceptModel.of(model, layers=layer, classes=classes, progress=progress)
        self._require_classifier(task_of(settings.task))
        self.model, self.layer, self.classes = settings.module, layer, classes
        self._concept_model = settings

    @property
    def concept_model(self) -> ConceptModel:
        """The `model` with all its settings, those given and those inherited."""
        if self._concept_model.model is not self.model:
            self._concept_model = self._concept_model.with_module(self.model)
        return self._concept_model

    def open(self, data: Any, labelled: bool = True) -> Source:
        """Open images. The first class folders settle the classes, unless a fit has done so.

        Parameters
        ----------
        data : tensor, tuple, Dataset, DataLoader, path or list of paths
            Anything that `PCX.fit` takes, or one image.
        labelled : bool, default True
            Whether its labels will be used, so that its class folders must match earlier ones.

        Returns
        -------
        Source
        """
        source = self.concept_model.open(data, labelled, sample_ndim=3)
        if main_input(source.example()).ndim != 4:
            raise DataError(
                "Interpretation methods take images: (samples, channels, height, width)."
            )
        if source.class_names:
            self._settle(source)
        return source

    def display(self, source: Source, x: Tensor) -> Display:
        """Find out how inputs are turned back into pixels.

        Parameters
        ----------
        source : Source
            The data, from `open`.
        x : Tensor of shape (samples, channels, height, width)
            Some of its images.

        Returns
        -------
        Display
            By the known normalisation if `x` lies within it, and else by the range of `x`.
        """
        settings = self.concept_model
        trained = settings.expectations.normalisation if settings.expectations else None
        declared = settings.preprocessing or preprocessing_of(self.model)
        display = Display.of(x, source.normalisation or trained or normalisation_of(declared))
        return display.in_order_of(source.transform or declared)

    def choose_layers(self, engine: Engine) -> list[str | None]:
        """Name the layers to read.

        Parameters
        ----------
        engine : Engine
            The model's private copy, which knows all its layers.

        Returns
        -------
        list of str
            By default one: `layer`, or else the inherited one, or else the last feature map.
        """
        names = self._named_layers() or [engine.layers.default().name]
        if len(names) > 1:
            raise ModelError(
                f"{type(self).__name__} reads one layer, but the model has the layers {names}. "
                "Name one with layer=."
            )
        return list(names)

    def engine(self, x: Tensor) -> tuple[Engine, list[Layer]]:
        """Give the model's private copy with true gradients, and the chosen layers in it.

        Parameters
        ----------
        x : Tensor of shape (samples, channels, height, width)

        Returns
        -------
        engine : Engine
        layers : list of Layer
        """
        settings = self._with_true_gradients()
        engine = settings.engine(x)
        if engine.kind != "flat":
            self._require_classifier(Detection() if engine.kind == "boxes" else Segmentation())
        return engine, settings.find_layers(engine, self.choose_layers(engine))

    def class_map(self, x: Tensor) -> ClassMap:
        """Say which model output stands for which label.

        Parameters
        ----------
        x : Tensor of shape (samples, channels, height, width)

        Returns
        -------
        ClassMap
        """
        settings = self.concept_model
        if settings.class_map is None:
            settings.class_map = self._adapted(InMemory(x[:1])).class_map
        assert settings.class_map is not None
        return settings.class_map

    def respond(self, x: Tensor) -> Response:
        """Run one forward pass.

        Parameters
        ----------
        x : Tensor of shape (samples, channels, height, width)

        Returns
        -------
        Response
            The `logits` of the data's classes, the `layers`, and the units' `fields`.
        """
        engine, layers = self.engine(x)
        with self.concept_model.running_on(engine.device), torch.no_grad():
            return self._response(engine.forward(x, layers), layers, x)

    def gradient(self, x: Tensor, objective: Callable[[Response], Tensor]) -> Tensor:
        """Differentiate a function of the response by the inputs.

        Parameters
        ----------
        x : Tensor of shape (samples, channels, height, width)
        objective : callable
            Turns a `Response` into one number.

        Returns
        -------
        Tensor of shape (samples, channels, height, width)
        """
        engine, layers = self.engine(x)
        with self.concept_model.running_on(engine.device):
            trace = engine.forward(x, layers, to_input=True)
            value = objective(self._response(trace, layers, x))
            (slope,) = torch.autograd.grad(value, trace.source)
        return slope.to(x)

    def scores_at(self, x: Tensor, unit: int, cell: int) -> Tensor:
        """Score one unit at one cell, in many versions of an image.

        Parameters
        ----------
        x : Tensor of shape (versions, channels, height, width)
        unit, cell : int
            The unit, and a flat position in its field.

        Returns
        -------
        Tensor of shape (versions,)
        """

        def score(batch: Batch) -> Tensor:
            response = self.respond(main_input(batch.inputs))
            samples = range(len(batch.indices))
            return torch.stack([response.field(i, unit).flatten()[cell] for i in samples])

        results = self.concept_model.run(InMemory(x), score, None, self.engine(x)[0].device)
        return torch.cat([scores for _, scores in results]).cpu().float()

    def passes(self, source: Source, labelled: bool = False) -> Iterator[tuple[Response, Tensor]]:
        """Respond to data batch by batch.

        Parameters
        ----------
        source : Source
            The data, from `open`.
        labelled : bool, default False
            Whether to use its labels, which are then checked against the predictions.

        Yields
        ------
        response : Response
        labels : Tensor of shape (samples,)
            The labels that are used, and elsewhere the predictions.
        """

        def respond(batch: Batch) -> Response:
            return self.respond(main_input(batch.inputs))

        example = main_input(source.example())
        device = self.engine(example)[0].device
        pairs = []
        for batch, response in self.concept_model.run(source, respond, type(self).__name__, device):
            predicted = response.logits.argmax(1).cpu().numpy()
            labels = predicted
            if labelled:
                given = self.class_map(example).numbers(batch)
                self.class_map(example).require_known(given, batch.indices)
                pairs.append((given, predicted))
                labels = np.where(given == NO_LABEL, predicted, given)
            yield response, torch.from_numpy(labels).to(device)
        if pairs:
            given, predicted = np.concatenate(pairs, axis=1)
            if problem := sign_problem(given, self.class_map(example)):
                raise DataError(problem)
            require_matching_labels(given, predicted)

    def training_maps(self, data: Any, seed: int) -> tuple[Tensor, Tensor]:
        """Collect the layer's values for as many random training images as fit in 2 GB.

        Parameters
        ----------
        data : tensor, tuple, Dataset, DataLoader or path
        seed : int
            Decides which images are drawn.

        Returns
        -------
        values : Tensor of shape (samples, channels, height, width)
        labels : Tensor of shape (samples,)
        """
        source = self.open(data)
        if not isinstance(source, Indexed):
            raise DataError("This needs images that can be read by index: a Dataset or a folder.")
        _, layers = self.engine(main_input(source.example()))
        most = 10**9 // math.prod(layers[0].shape)  # that shape has two samples
        passes = self.passes(source.sampled(most, np.random.default_rng(seed)), labelled=True)
        parts = [(response.layers[0], labels) for response, labels in passes]
        values, labels = map(torch.cat, zip(*parts, strict=True))
        return values, labels

    def _named_layers(self) -> list[str]:
        layers = self.layer or self.concept_model.layers or []
        return [layers] if isinstance(layers, str) else list(layers)

    def _with_true_gradients(self) -> ConceptModel:
        """The inherited composite and precision are those of concept vectors, not of scores."""
        settings = ConceptModel.of(
            self.concept_model, composite="input_x_gradient", precision="float32"
        )
        if not self._reads_concepts:
            settings.basis = settings.concept = None
        return settings

    def _plain_copy(self) -> nn.Module:
        """A private copy on the model's `device`, for code that calls it without an engine."""
        device = self.concept_model.device
        return self.concept_model.cached(
            ("plain copy", device), lambda: private_copy(self.model, device)
        )

    def _adapted(self, source: Source) -> ConceptModel:
        _, layers = self.engine(main_input(source.example()))
        settings = self._with_true_gradients()
        settings.layers = [layer.name for layer in layers]
        settings.concept_axis = {
            layer.name: layer.axis for layer in layers if layer.axis is not None
        }
        adapted = settings.adapted(source)
        self._require_classifier(task_of(adapted.task))
        return adapted

    def _require_classifier(self, task: object) -> None:
        if type(task) is Classification:
            return
        remedy = "To explain it all the same, pass ConceptModel.of(model, task='classification')."
        raise ModelError(
            f"{type(self).__name__} explains the class with the highest logit, but the model has "
            f"the task {type(task).__name__}. "
            + ("Use PCX or CRP." if isinstance(task, Detection | Segmentation) else remedy)
        )

    def _settle(self, source: Source) -> None:
        """Take from this data the classes and the kind of inputs, where those are still open."""
        settings = self.concept_model
        if settings.class_map is None or settings.expectations is None:
            adapted = self._adapted(source)
            settings.class_map, settings.expectations = adapted.class_map, adapted.expectations

    def _response(self, trace: Trace, layers: list[Layer], x: Tensor) -> Response:
        logits = trace.logits[:, self.class_map(x).outputs]
        grids = [_as_grid(layer, trace.recorded[layer.site]) for layer in layers]
        if not torch.is_grad_enabled():
            grids = [values.detach() for values in grids]
        return Response(logits, grids, [])


def _as_grid(layer: Layer, values: Tensor) -> Tensor:
    values = layer.concepts_first(values)
    if values.ndim == 3:  # tokens; those in front of the patches have no place
        side = math.isqrt(values.shape[2])
        return values[..., -(side**2) :].unflatten(2, (side, side))
    if values.ndim not in (2, 4):
        raise ModelError(f"{layer.name!r} is no feature map of an image. Choose another layer.")
    return values if values.ndim == 4 else values[..., None, None]
