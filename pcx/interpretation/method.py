"""The interface: for a batch, a method gives its relevant units, their scores and their maps."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from pcx.data.batches import NO_LABEL, label_array, main_input
from pcx.data.classes import Classes, ClassMap, label_problem, map_classes, require_same_numbering
from pcx.data.display import Display
from pcx.data.maps import resized, unit_range
from pcx.data.opening import open_source
from pcx.data.preprocessing import preprocessing_of
from pcx.data.sources import Indexed, Source
from pcx.errors import DataError, ModelError, NotFittedError, PCXError
from pcx.relevance.engine import Engine
from pcx.relevance.layers import Layer
from pcx.relevance.private import own_torch_state, weights_version
from pcx.support.progress import progress_bar

_PIXELS_AT_ONCE = 1_300_000


class Response(NamedTuple):
    """One forward pass. Each of `fields` is `(samples, units, height, width)`."""

    logits: Tensor  # of the data's classes
    layers: list[Tensor]
    fields: list[Tensor]

    def peaks(self) -> tuple[Tensor, Tensor]:
        """Every unit's highest score and its cell, `(samples, units)`."""
        parts = [field.flatten(2).max(2) for field in self.fields]
        scores, cells = (torch.cat(part, 1) for part in zip(*parts, strict=True))
        return scores, cells

    def field(self, sample: int, unit: int) -> Tensor:
        for field in self.fields:
            if unit < field.shape[1]:
                return field[sample, unit]
            unit -= field.shape[1]
        raise IndexError(unit)


class Targets(NamedTuple):
    """What to draw maps of: a class for each sample, and `(samples, k)` units at their cells."""

    labels: Tensor
    units: Tensor
    cells: Tensor


@dataclass(frozen=True, eq=False)
class Explained:
    """A batch with its explanations, which every metric reads.

    `units`, `cells`, `scores` and `weights` are `(samples, k)`, the weightiest unit first. A weight
    of zero marks an empty place. `maps` is `(samples, k, height, width)`, in 0 to 1.
    """

    method: "Method"
    inputs: Tensor
    labels: Tensor  # predicted
    units: Tensor
    cells: Tensor
    scores: Tensor
    weights: Tensor
    maps: Tensor
    all_scores: Tensor  # (samples, all units)
    display: Display

    def __repr__(self) -> str:
        return f"Explained({type(self.method).__name__}, maps of shape {tuple(self.maps.shape)})"

    @cached_property
    def combined(self) -> Tensor:
        """One map for each sample: the weighted sum of its units' maps."""
        return unit_range((self.maps * self.weights[..., None, None]).sum(1))

    def targets(self, places: int) -> Targets:
        return Targets(self.labels, self.units[:, :places], self.cells[:, :places])


class Method:
    """A method reads some layers of `model`. Its *units* are prototypes, channels or the like.

    Subclasses define `weights`, and where the defaults do not fit, `fields` and `maps`.
    """

    has_units = True  # false if there is only one map, for the class
    needs_fit = False
    is_noise = False  # whether the maps are drawn at random
    _draw = 0

    def __init__(self, model: nn.Module, layer: str | None = None, classes: Classes = None) -> None:
        self.model, self.layer, self.classes = model, layer, classes
        self._made: dict[str, Any] = {}  # what belongs to this model's weights
        self._marks: Any = None
        self._folders: list[str] | None = None

    def fields(self, layers: list[Tensor], logits: Tensor) -> list[Tensor]:
        """Each unit's score at each position."""
        return layers

    def weights(self, x: Tensor, response: Response, labels: Tensor) -> Tensor:
        """How much each unit speaks for `labels`, `(samples, units)`."""
        raise NotImplementedError

    def maps(self, x: Tensor, response: Response, targets: Targets) -> Tensor:
        """`(samples, k, height, width)` in 0 to 1. By default the enlarged fields."""
        rows = [
            torch.stack([resized(response.field(i, unit), x.shape[2:]) for unit in units])
            for i, units in enumerate(targets.units.tolist())
        ]
        return unit_range(torch.stack(rows))

    def members(self) -> Tensor | None:
        """Which classes each unit stands for, `(units, classes)`, if units have classes."""
        return None

    def fit(self, data: Any) -> Self:
        """Learn from training images, if the method needs to."""
        return self

    def require_fitted(self) -> None:
        if self.needs_fit:
            raise NotFittedError(f"{type(self).__name__} is not fitted yet. Call fit(train).")

    @torch.inference_mode(False)
    def explain(self, data: Any, top: int = 10, display: Display | None = None) -> Explained:
        """The `top` units behind the prediction for each of a batch of images."""
        self.require_fitted()
        if top < 1:
            raise PCXError(f"top must be at least 1, not {top}.")
        source = self.open(data)
        x = torch.cat([main_input(b.inputs).cpu() for b in source.batches(torch.device("cpu"))])
        response = self.respond(x := x.float())
        labels, (scores, cells) = response.logits.argmax(1), response.peaks()
        weights = self.weights(x, response, labels).detach().clamp_min(0)
        weights, units = weights.topk(min(top, weights.shape[1]), 1)
        targets = Targets(labels, units, cells.gather(1, units))
        maps = self.maps(x, response, targets)
        values = [part.cpu().float() for part in (scores.gather(1, units), weights, maps, scores)]
        fields: Any = [part.cpu() for part in targets] + values
        fields.append(display if display and display.holds(x) else self.display(source, x))
        return Explained(self, x, *fields)

    def open(self, data: Any) -> Source:
        source = open_source(data, self.model, sample_ndim=3)
        if main_input(source.example()).ndim != 4:
            raise DataError(
                "Interpretation methods take images: (samples, channels, height, width)."
            )
        require_same_numbering(self._folders, source.class_names)
        if self._folders is None and source.class_names:
            self._folders = source.class_names
            self._made.pop("classes", None)
        return source

    def display(self, source: Source, x: Tensor) -> Display:
        """The known normalisation if `x` lies within it, and else the range of `x` itself."""
        own = preprocessing_of(self.model)
        known = source.normalisation or (own and (list(own.mean), list(own.std)))
        display = Display.known(*known) if known else None
        return display if display and display.holds(x) else Display.estimated(x)

    def seed(self, x: Tensor) -> int:
        """The same for the same images, so that a method's own noise is not taken for a change."""
        return xxhash.xxh32_intdigest(x.cpu().contiguous().numpy().data, self._draw * self.is_noise)

    def made(self, name: str, make: Callable[[], Any]) -> Any:
        if (marks := weights_version(self.model)) != self._marks:
            self._made, self._marks = {}, marks
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    def on(self, model: nn.Module) -> Self:
        """The same fitted method on a changed copy of its model."""
        other = copy.copy(self)
        other.model, other._made, other._draw = model, {}, self._draw + 1
        return other

    def choose_layers(self, engine: Engine) -> list[str | None]:
        return [self.layer]

    def engine(self, x: Tensor) -> tuple[Engine, list[Layer]]:
        """With true gradients."""

        def build() -> tuple[Engine, list[Layer]]:
            engine = Engine(self.model, x, "input_x_gradient")
            return engine, engine.select(self.choose_layers(engine))

        return self.made("engine", build)

    def class_map(self, x: Tensor) -> ClassMap:
        outputs = self.engine(x)[0].n_outputs
        return self.made("classes", lambda: map_classes(self.classes, self._folders, outputs))

    def respond(self, x: Tensor) -> Response:
        engine, layers = self.engine(x)
        with own_torch_state(engine.device), torch.no_grad():
            return self._response(engine.forward(x, layers), layers, x)

    def gradient(self, x: Tensor, objective: Callable[[Response], Tensor]) -> Tensor:
        engine, layers = self.engine(x)
        with own_torch_state(engine.device):
            trace = engine.forward(x, layers, to_input=True)
            return torch.autograd.grad(objective(self._response(trace, layers, x)), trace.source)[
                0
            ].to(x)

    def _response(self, trace: Any, recorded: list[Layer], x: Tensor) -> Response:
        logits = trace.logits[:, self.class_map(x).outputs]
        layers = [_as_grid(each, trace.recorded[each.site]) for each in recorded]
        if not torch.is_grad_enabled():
            layers = [values.detach() for values in layers]
        return Response(logits, layers, [] if self.needs_fit else self.fields(layers, logits))

    def scores_at(self, x: Tensor, unit: int, cell: int) -> Tensor:
        """One unit's score at one cell, for many versions of an image."""
        scores = []
        for some in x.split(max(1, _PIXELS_AT_ONCE // x[0].numel())):
            response = self.respond(some)
            scores += [response.field(i, unit).flatten()[cell] for i in range(len(some))]
        return torch.stack(scores).cpu().float()

    def passes(self, source: Source, labelled: bool = False) -> Iterator[tuple[Response, Tensor]]:
        """Each batch's response, and its labels; the predictions where it has none."""
        device = self.engine(example := main_input(source.example()))[0].device
        pairs = []
        for batch in progress_bar(type(self).__name__, True, source.batches(device)):
            response, labels = self.respond(main_input(batch.inputs)), label_array(batch)
            predicted = response.logits.argmax(1).cpu().numpy()
            if labelled:
                self.class_map(example).require_known(labels, batch.indices)
                pairs.append((labels, predicted))
            labels = np.where((labels == NO_LABEL) | (not labelled), predicted, labels)
            yield response, torch.from_numpy(labels).to(device)
        if pairs and (problem := label_problem(*np.concatenate(pairs, axis=1))):
            raise DataError(problem)

    def training_maps(self, data: Any, seed: int) -> tuple[Tensor, Tensor]:
        """The layer's values and the labels of as many random training images as fit in 2 GB."""
        source = self.open(data)
        if not isinstance(source, Indexed):
            raise DataError("This needs images that can be read by index: a Dataset or a folder.")
        x = main_input(source.example())
        most = 10**9 // math.prod(self.engine(x)[1][0].shape)  # that shape has two samples
        passes = self.passes(source.sampled(most, np.random.default_rng(seed)), labelled=True)
        parts = [(response.layers[0], labels) for response, labels in passes]
        values, labels = map(torch.cat, zip(*parts, strict=True))
        return values, labels


def _as_grid(layer: Layer, values: Tensor) -> Tensor:
    values = layer.concepts_first(values)
    if values.ndim == 3:  # tokens; those in front of the patches have no place
        side = math.isqrt(values.shape[2])
        return values[..., -(side**2) :].unflatten(2, (side, side))
    if values.ndim not in (2, 4):
        raise ModelError(f"{layer.name!r} is no feature map of an image. Choose another layer.")
    return values if values.ndim == 4 else values[..., None, None]
