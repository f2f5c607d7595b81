"""Looking at inputs through a model, without explaining them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pcx.artifacts import surface
from pcx.artifacts.margins import has_margins, margins_in
from pcx.data.batches import Batch, Inputs, main_input
from pcx.data.sources import Indexed
from pcx.model.concept_model import ConceptModel
from pcx.model.depths import projected, takes_tokens
from pcx.model.grid import grid_of, input_positions, resized
from pcx.relevance.layers import Layer

T = TypeVar("T")
PALETTE = "colours by place"
OF_THE_INPUT = (
    "columns",
    "surface by place",
    "surface",
    "edges",
    "layout",
    "fine layout",
    "colours",
    PALETTE,
)
OF_PLACES = "edges", "layout", "fine layout"  # these also tell where in the input an object is
_MOST_CHANNELS, _LAYOUT_VALUES = 160, 500
_COST_OF_VIEWS = 1 / 3  # of a forward pass
Views = dict[str, np.ndarray]  # each is (samples, channels, *cells); an overall view has no cells
Change = Callable[[Inputs, np.random.Generator], Inputs]


class Outputs(NamedTuple):
    logits: Tensor  # of the data's classes; their margins, if the task has such
    summaries: Tensor  # the depths of a store, side by side


class _SeenEnough(Exception):
    """Ends a forward pass after the last layer that is looked at."""


class Observer:
    """Shows samples in several views: of the input itself, and of the model's first depths.

    `model` must have been adapted to `source`. Samples are named by their data set indices.
    """

    def __init__(self, model: ConceptModel, source: Indexed, depths: int = 2) -> None:
        self.model, self.source = model, source
        example = source.example()
        self.extractor = model.extractor(example)
        self.engine = engine = self.extractor.engine
        self.has_margins = has_margins(self.extractor.task)
        self.passes = 0.0  # the work so far, in forward passes of one sample
        self.are_tokens = takes_tokens(engine)
        self.positions = input_positions(engine, example)
        x = main_input(example)
        self._axis = engine.network.input_axis if x.ndim > 2 else None
        self.is_table = x.ndim == 2 or len(self.positions) > 3
        self.is_image = len(self.positions) == 2
        self.scale = float(self.values(source.example(16)).std().nan_to_num()) or 1.0
        usable = {layer.name: layer for layer in engine.layers.usable()}
        early = [usable[name] for name in model.depths if name in usable][:depths]
        self.layers = [layer for layer in early if self._cells(layer)]

    def values(self, inputs: Inputs) -> Tensor:
        """The main input as (samples, channels, *positions). A table's row has one channel."""
        x = main_input(inputs).float()
        return x.unsqueeze(1) if self._axis is None else x.movedim(self._axis, 1)

    def with_values(self, inputs: Inputs, values: Tensor) -> Inputs:
        """The same inputs with other `values`."""
        main = main_input(inputs)
        x = values.squeeze(1) if self._axis is None else values.movedim(1, self._axis)
        if not main.is_floating_point():
            x = x.round().clamp(0, 1 if main.dtype == torch.bool else torch.iinfo(main.dtype).max)
        x = x.to(main.dtype).contiguous()
        if isinstance(inputs, Tensor):
            return x
        return {key: x if value is main else value for key, value in inputs.items()}

    def load(self, indices: np.ndarray) -> Tensor:
        """The values of these samples, all at the size of the data's first."""
        parts = [self.values(x.inputs).cpu() for x in self.source.load_by_size(indices)]
        return torch.cat([at_size(part, self.positions) for part in parts])

    def views(self, indices: np.ndarray, *changes: Change) -> Views:
        """All views of these samples, after the `changes`."""
        self.passes += _COST_OF_VIEWS * len(indices)
        found = self.run(indices, lambda batch: self._views(changed(batch, changes)))
        return {name: np.concatenate([part[name] for part in found]) for name in found[0]}

    def outputs(self, indices: np.ndarray, *changes: Change) -> Outputs:
        """The results of a whole forward pass over these samples, after the `changes`."""
        self.passes += len(indices)
        found = self.run(indices, lambda batch: self._outputs(changed(batch, changes)))
        return Outputs(*map(torch.cat, zip(*found, strict=True)))

    def run(self, indices: np.ndarray, work: Callable[[Batch], T]) -> list[T]:
        """The result of `work` on each batch of these samples."""
        source = self.source.restricted(indices).without_workers()
        return [x for _, x in self.model.run(source, work, None, self.engine.device)]

    def _outputs(self, inputs: Inputs) -> Outputs:
        depths = self.extractor.depths
        with self.model.running_on(self.engine.device):
            trace = self.engine.forward(inputs, self.extractor.layers, taps=depths.taps(inputs))
            summaries = list(depths.read(inputs, trace).values())
        logits = trace.logits.detach().float()[:, self.extractor.classes.output_array]
        if self.has_margins:
            logits = margins_in(trace, self.extractor.task, logits)
        return Outputs(logits.cpu(), torch.cat(summaries or [logits], 1).cpu())

    def _views(self, inputs: Inputs) -> Views:
        views: dict[str, Tensor] = {}
        with self.model.running_on(self.engine.device):
            if self.layers:
                taps = {x.site: partial(self._tap, x, inputs, views) for x in self.layers}
                with suppress(_SeenEnough):
                    self.engine.forward(inputs, self.extractor.layers, taps=taps)
            views |= self._of_input(self.values(inputs).to(self.engine.device) / self.scale)
        return {name: view.nan_to_num().cpu().numpy() for name, view in views.items()}

    def _tap(
        self, layer: Layer, inputs: Inputs, views: dict[str, Tensor], output: Tensor
    ) -> Tensor:
        values = layer.concepts_first(output).float()
        grid = grid_of(tuple(values.shape[2:]), input_positions(self.engine, inputs))
        cells = self._cells(layer)
        assert grid is not None and cells is not None
        maps = values if values.shape[2:] == grid.shape else grid.maps(values.flatten(2))
        maps = surface.mean_in_cells(maps, cells).clone()
        mean = maps.flatten(2).mean(2)
        views[f"{layer.name} by place"] = _narrowed(maps, _MOST_CHANNELS)
        if self.is_image and grid.shape == cells:  # a strided layer sees a mark in several phases
            nearby = functional.max_pool2d(maps, 3, 1, 1)
            views[f"{layer.name} nearby"] = _narrowed(nearby, _MOST_CHANNELS)
        views[layer.name] = _narrowed(mean.sign() * mean.abs().sqrt(), _MOST_CHANNELS)
        # A model of sequences may reorder its batch, which only a whole pass would notice.
        if self.is_image and layer is self.layers[-1]:
            raise _SeenEnough
        return output

    def _cells(self, layer: Layer) -> tuple[int, ...] | None:
        """Those of the first sample, so that inputs of other sizes get the same."""
        shape = layer.concepts_first(torch.empty(layer.shape, device="meta")).shape
        grid = None if self.is_table else grid_of(tuple(shape[2:]), self.positions)
        return None if grid is None else surface.cells_of(grid.shape)

    def _of_input(self, x: Tensor) -> dict[str, Tensor]:
        if self.is_table:
            return {"columns": _narrowed(x.flatten(1), _LAYOUT_VALUES)}
        is_rgb = self.is_image and x.shape[1] == 3
        cells = surface.cells_of(self.positions, smallest=3)
        by_place = surface.surface_map(x, cells)
        side = int((_LAYOUT_VALUES / min(x.shape[1], 3)) ** (1 / len(self.positions)))
        layout = surface.mean_in_cells(x, tuple(min(side, size) for size in self.positions))
        views = {
            "surface by place": by_place,
            "surface": surface.surface_summary(by_place, is_rgb),
            "edges": surface.edge_summary(x),
            "layout": _narrowed(layout.flatten(1), _LAYOUT_VALUES),
        }
        if self.is_image:
            same_size = surface.mean_in_cells(x, self.positions)
            views["fine layout"] = _narrowed(surface.fine_layout(same_size), _LAYOUT_VALUES)
        if is_rgb:
            palette = surface.palette_map(x, cells)
            views |= {PALETTE: palette.sqrt(), "colours": surface.palette_summary(palette)}
        return views


def changed(batch: Batch, changes: tuple[Change, ...]) -> Inputs:
    """Each change draws the same numbers whatever comes after it, so that passes are paired."""
    inputs = batch.inputs
    for place, change in enumerate(changes):
        inputs = change(inputs, np.random.default_rng([place, *batch.indices.tolist()]))
    return inputs


def at_size(values: Tensor, positions: tuple[int, ...]) -> Tensor:
    if values.shape[2:] == positions:
        return values
    flat = resized(values.flatten(0, 1).float().cpu().numpy(), positions)
    return torch.from_numpy(flat).unflatten(0, values.shape[:2])


def _narrowed(view: Tensor, most: int) -> Tensor:
    return view if view.shape[1] <= most else projected(view.movedim(1, -1), most).movedim(-1, 1)
