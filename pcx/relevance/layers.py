"""The layers of a model: which can be recorded, where their concepts lie, and the default one."""

import difflib
import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from pcx.data.batches import Inputs
from pcx.errors import ModelError
from pcx.relevance.arrangements import AS_RETURNED, Arrangement, Frames, used_states
from pcx.relevance.axes import CHANNELS
from pcx.relevance.bases import ConceptBasis, codes_of
from pcx.relevance.cuts import Paths
from pcx.relevance.network import INPUT, Network, Site, Trace
from pcx.relevance.private import private_copy
from pcx.relevance.samples import SampleAxis, sample_axes
from pcx.relevance.signature import STATES

_NAME = re.compile(r"(?P<module>.*?)(@(?P<call>\d+))?(\[(?P<part>\w+)\])?")


@dataclass(frozen=True)
class Layer:
    name: str
    site: Site
    shape: tuple[int, ...]  # as recorded, with the batch axis
    batch_axis: int | None
    axis: int | None  # of the concepts
    reached: bool  # whether the logits depend on it
    bypassed: bool  # whether some path from an input to the logits avoids it
    definition: Any = field(default=None, compare=False)  # a zennit-crp Concept, if not channels
    basis: ConceptBasis | None = field(default=None, compare=False)
    device: torch.device | None = field(default=None, compare=False)
    arrangement: Arrangement = AS_RETURNED

    @property
    def usable(self) -> bool:
        return self.reached and self.batch_axis is not None and len(self.shape) > 1

    @cached_property
    def concepts(self) -> int:
        if self.definition is not None or self.basis is not None:
            return self.codes(torch.ones(self.shape, device=self.device)).shape[1]
        assert self.axis is not None
        return self.shape[self.axis]

    @property
    def positions(self) -> int:
        """How many positions each channel had in the survey."""
        others = (self.batch_axis, self.axis)
        return math.prod(length for axis, length in enumerate(self.shape) if axis not in others)

    @property
    def has_channels(self) -> bool:
        """Whether the concepts are the layer's channels."""
        return self.definition is None and self.basis is None

    def concepts_first(self, tensor: Tensor) -> Tensor:
        """A view of this layer's tensor as `(samples, channels, *positions)`."""
        assert self.batch_axis is not None and self.axis is not None
        return tensor.movedim((self.batch_axis, self.axis), (0, 1))

    def flat(self, tensor: Tensor) -> Tensor:
        """A value for each neuron, as `(samples, concepts, positions)`. A basis plays no part."""
        if self.definition is not None:
            sums = self.definition.attribute(
                tensor.contiguous(), layer_name=self.name, abs_norm=False
            )
            return sums.unsqueeze(-1)
        return self.concepts_first(tensor).unsqueeze(-1).flatten(2)

    def codes(self, activation: Tensor) -> Tensor:
        """How active each concept is, as `(samples, concepts, positions)`."""
        channels = self.flat(activation)
        return channels if self.basis is None else codes_of(self.basis, channels).detach()


class Layers:
    """Every module output of one recorded pass, in running order."""

    def __init__(
        self, network: Network, trace: Trace, pair: Inputs, declared: str | None = None
    ) -> None:
        self._declared = declared
        self._modules, self.calls = network.modules, trace.calls
        self._aliases = dict(network.model.named_modules(remove_duplicate=False))
        self.site_info = trace.site_info
        self._parts: dict[tuple[str, int], list[Site]] = {}
        for site in trace.recorded:
            self._parts.setdefault(site[:2], []).append(site)
        paths = Paths(trace.logits.grad_fn)
        nodes = {site: get_gradient_edge(x).node for site, x in trace.recorded.items()}
        reached = {site: x for site, x in trace.recorded.items() if nodes[site] in paths.reached}
        samples = sample_axes(network, pair, reached)
        self._by_site: dict[Site, Layer] = {}
        for site, tensor in trace.recorded.items():
            layout = self.site_info[site].role.layout
            axes = layout.axes(tensor, network.input_axis if layout.is_raw else CHANNELS)
            batch_axis, arrangement = samples.get(site, SampleAxis(None))
            if (axes, batch_axis, tensor.ndim) == ([0, 2], 1, 3):
                axes, arrangement = [2], used_states(tensor, trace.logits)
            elif tensor.ndim == 2 and batch_axis is not None:
                axes = [1 - batch_axis]
            is_clear = len(axes) == 1 and axes[0] != batch_axis
            self._by_site[site] = Layer(
                self._name(site),
                site,
                tuple(arrangement.apply(tensor.detach(), len(trace.logits)).shape),
                batch_axis,
                axes[0] if is_clear else None,
                reached=site in reached,
                bypassed=nodes[site] not in paths.always_crossed,
                device=tensor.device,
                arrangement=arrangement,
            )
        self.all = {site: layer for site, layer in self._by_site.items() if site.part != INPUT}
        below_layer = paths.beneath(trace.axes.layer_nodes)
        self._hidden = {site for site, node in nodes.items() if node in below_layer}
        below_recurrence = paths.beneath(trace.axes.recurrent_nodes)
        self.below_recurrence = {site for site, node in nodes.items() if node in below_recurrence}
        self._kind, self._scores_shape = network.kind, trace.scores.shape
        dense = self._dense_carriers(paths, nodes) if network.kind != "flat" else []
        self._defaults = dense or self._carriers(paths, nodes)

    def _name(self, site: Site) -> str:
        call = f"@{site.call}" if self.calls[site.module] > 1 else ""
        plain = [each for each in self._parts[site[:2]] if each.part not in (INPUT, *STATES)]
        return site.module + call + ("" if plain == [site] else f"[{site.part}]")

    def usable(self) -> list[Layer]:
        return [layer for layer in self.all.values() if layer.usable and layer.axis is not None]

    def hidden(self) -> list[Layer]:
        """The usable layers that another layer with weights comes after."""
        return [layer for layer in self.usable() if layer.site in self._hidden]

    def arrangements(self) -> dict[Site, Arrangement]:
        return {site: layer.arrangement for site, layer in self._by_site.items()}

    @property
    def has_default(self) -> bool:
        return self._declared is not None or (self._has_hidden_layer() and bool(self._defaults))

    def _has_hidden_layer(self) -> bool:
        """What a dense layer reads counts too, unless it is only the model's input."""
        layouts = [self.site_info[layer.site].role.layout for layer in self._defaults]
        return bool(self.hidden()) or not all(layout.is_raw for layout in layouts)

    def defaults(self) -> list[Layer]:
        """The last feature map that all paths cross; without feature maps, the last hidden layer.

        Where no one layer carries the whole decision, these are the parallel layers that do.
        """
        if self._declared is not None:
            return [self._by_site[self._site(self._declared)]]
        if not self._has_hidden_layer():
            raise ModelError(
                "No module of this model returns a hidden layer that the logits depend on, with "
                "an axis of samples. Wrap the layer to explain in a module, such as "
                "nn.Identity(), and name it."
            )
        if not self._defaults:
            raise ModelError(
                "Some branch bypasses every hidden layer of this model, so none explains its whole "
                "decision. Name a layer from pcx.check, or pass the joined branches through a "
                "module such as nn.Identity()."
            )
        return self._defaults

    def default(self) -> Layer:
        """The default layer, for what can read only one."""
        layers = self.defaults()
        if len(layers) > 1:
            raise ModelError(
                f"This works on one layer, but the model decides in the parallel branches "
                f"{[layer.name for layer in layers]}. Name one of them."
            )
        return layers[0]

    def _carriers(self, paths: Paths, nodes: dict[Site, Node]) -> list[Layer]:
        """Find the best layers that together carry all relevance, each part of it once."""
        hidden = [
            layer
            for site, layer in self._by_site.items()
            if site in self._hidden and layer.usable and layer.axis is not None
        ]
        order = {site: place for place, site in enumerate(self._by_site)}
        hidden.sort(key=lambda layer: self._merit(layer, order))
        # Relevance cannot pass a recurrent layer, and preprocessing has no concepts.
        within_reach = [x for x in hidden if x.site not in self.below_recurrence]
        learned = [x for x in within_reach if not self.site_info[x.site].role.layout.is_raw]
        outputs = [layer for layer in learned if layer.site.part != INPUT]
        for candidates in (outputs, learned, within_reach, hidden):
            whole = [layer for layer in candidates if not layer.bypassed]
            if whole and (whole[-1] in learned or not learned):
                return whole[-1:]
            parallel = [layer for layer in candidates if layer.bypassed]
            cut = paths.parallel_cut([nodes[layer.site] for layer in parallel]) if parallel else ()
            if cut:
                return [layer for site, layer in self._by_site.items() if nodes[site] in cut]
        return []

    def last_shared_map(self) -> Layer | None:
        """The last hidden layer with places in the input that all paths cross."""
        return next((layer for layer in reversed(self.maps()) if not layer.bypassed), None)

    def map_below_tokens(self, conditioned: list[Layer]) -> Layer | None:
        """In a model like DETR, the last image map before the tokens, if `conditioned` is above.

        Its transformer attends to the borders to know where it is. Traced further down, that
        relevance piles up on the outermost pixels, and outshines the object.
        """
        if not self.has_default or any(len(layer.shape) != 3 for layer in self.defaults()):
            return None
        maps = [x for x in self.maps() if len(x.shape) == 4 and x.axis == 1 and not x.bypassed]
        order = list(self._by_site)
        if not maps or any(order.index(x.site) <= order.index(maps[-1].site) for x in conditioned):
            return None
        return maps[-1]

    def maps(self) -> list[Layer]:
        """The learned, hidden layers that have places in the input. The best comes last."""
        order = {site: place for place, site in enumerate(self._by_site)}
        maps = [
            layer
            for layer in self.hidden()
            if layer.site not in self.below_recurrence
            and not self.site_info[layer.site].role.layout.is_raw
            and self._has_places(layer)
        ]
        if self._kind == "maps":  # learned upsampling may follow the class layer
            maps = [x for x in maps if x.concepts != self._scores_shape[1]] or maps
        return sorted(maps, key=lambda layer: self._merit(layer, order))

    def _has_places(self, layer: Layer) -> bool:
        """Queries and proposals are no places. The top of a pyramid may be a single cell."""
        if self._kind == "flat":
            return layer.positions > 1
        if layer.arrangement != AS_RETURNED:
            return False
        if len(layer.shape) == 4 and layer.axis == 1:
            return True
        lengths = [n for i, n in enumerate(layer.shape) if i not in (layer.batch_axis, layer.axis)]
        by_candidate = self._kind == "boxes" and self._scores_shape[1] in lengths
        return layer.positions > 1 and not by_candidate

    def _dense_carriers(self, paths: Paths, nodes: dict[Site, Node]) -> list[Layer]:
        """The last map that all paths cross, or else the levels of a pyramid above it."""
        shared = self.last_shared_map()
        lower = paths.beneath([nodes[shared.site]]) if shared else set()
        above = [x for x in self.maps() if x.bypassed and nodes[x.site] not in lower]
        grids = [layer for layer in above if len(layer.shape) == 4]
        # A level may feed the next, and then only its copy at a module's end is parallel to that.
        outermost = [x for x in grids if x.name.endswith("]")]
        cuts = []
        for candidates in (grids, outermost, above):
            cut = paths.parallel_cut([nodes[x.site] for x in candidates]) if candidates else ()
            cuts.append([layer for site, layer in self._by_site.items() if nodes[site] in cut])
        levels = max(cuts, key=_sizes)
        return [shared] if shared and _sizes(levels) < 2 else levels

    def _merit(self, layer: Layer, order: dict[Site, int]) -> tuple[int, ...]:
        """Of several modules that return one tensor, the outermost is named.

        Trailing modules without weights (activation, pooling) are left out, which gives
        `features.28` for VGG-16.
        """
        is_output = layer.site.part != INPUT
        is_map = math.prod(layer.shape) > layer.concepts * layer.shape[layer.batch_axis or 0]
        weighted = _ends_in_weights(self._modules[layer.site.module])
        first = self.site_info[layer.site].first
        plain = layer.name == layer.site.module
        return is_output, is_map, weighted, order[first], plain, order[layer.site]

    def find(self, name: str | None, axis: int | None = None, definition: Any = None) -> Layer:
        """The layer called `name`, `name@call` or `name[part]`; None gives the default."""
        layer = self.default() if name is None else self._by_site[self._site(name)]
        if not layer.reached:
            raise ModelError(
                f"No relevance reaches {name!r}: it is detached, feeds only a gate or attention "
                "weights, or the logits do not use it. pcx.check lists the usable layers."
            )
        if not layer.usable:
            raise ModelError(
                f"{name!r} returns the shape {layer.shape}, which lacks an axis of samples or "
                "of concepts. pcx.check lists the usable layers."
            )
        if isinstance(definition, ConceptBasis):
            return _with_basis(self.find(name, axis), definition)
        if definition is not None:
            if not all(callable(getattr(definition, m, None)) for m in ("attribute", "mask")):
                raise ModelError(
                    "basis= takes an object with the methods encode and decode, and concept= a "
                    f"zennit-crp Concept, not {definition!r}."
                )
            if type(definition).__name__ != "ChannelConcept":
                if layer.arrangement != AS_RETURNED:
                    raise ModelError(
                        f"{name!r} does not have one row for each sample, which a zennit-crp "
                        "Concept needs. Choose another layer, or use basis=."
                    )
                return replace(layer, axis=layer.axis or 1, definition=definition)
            axis = 1
        if axis is not None:
            has_frames = isinstance(layer.arrangement, Frames)  # an axis that the module lacks
            ndim = len(layer.shape) - 1 if has_frames else len(layer.shape)
            if not -ndim <= axis < ndim or axis % ndim == layer.batch_axis:
                raise ModelError(f"concept_axis={axis} does not fit the shape {layer.shape}.")
            layer = replace(layer, axis=axis % ndim)
        if layer.axis is None:
            raise ModelError(
                f"It is unclear which axis of {name!r} {layer.shape} holds the concepts. "
                "Name it, as in concept_axis=-1."
            )
        return layer

    def _site(self, name: str) -> Site:
        match = _NAME.fullmatch(name) if isinstance(name, str) else None
        if match is None:
            raise ModelError(f"Give the layer's name in named_modules(), not {type(name)}.")
        module = self._module_name(match["module"])
        calls, call = self.calls[module], int(match["call"] or 0)
        if calls == 0:
            raise ModelError(
                f"The module {module!r} never runs on this input, so it cannot be recorded. "
                "pcx.check lists the usable layers."
            )
        if call >= calls or (calls > 1 and match["call"] is None):
            raise ModelError(
                f"The module {module!r} runs {calls} times in one pass. Pick a call, "
                f"from '{module}@0' to '{module}@{calls - 1}'."
            )
        sites = self._parts.get((module, call), [])
        if match["part"] != INPUT:
            sites = [site for site in sites if site.part != INPUT]
        if not sites:
            raise ModelError(f"{module!r} returns no new floating-point tensor. Choose another.")
        layers = [self._by_site[site] for site in sites]
        if match["part"] is not None:
            chosen = [layer for layer in layers if str(layer.site.part) == match["part"]]
        else:
            reached = [layer for layer in layers if layer.reached] or layers
            reached = [layer for layer in reached if layer.site.part not in STATES] or reached
            chosen = [layer for layer in reached if layer.shape == reached[0].shape]
        if len(chosen) != 1:
            options = " or ".join(repr(layer.name) for layer in layers)
            raise ModelError(f"{module!r} returns {len(sites)} tensors. Select {options}.")
        return chosen[0].site

    def _module_name(self, name: str) -> str:
        bare = name.replace("_orig_mod.", "")
        for spelling in (name, bare, bare.removeprefix("module.")):
            if spelling and spelling in self._aliases:  # a shared module has several names
                return next(n for n, m in self._modules.items() if m is self._aliases[spelling])
        close = difflib.get_close_matches(name, list(self._modules), cutoff=0.5)
        hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise ModelError(f"The model has no layer {name!r}.{hint} pcx.check lists all layers.")


def _sizes(layers: list[Layer]) -> int:
    return len({layer.positions for layer in layers})


def _with_basis(layer: Layer, basis: ConceptBasis) -> Layer:
    if isinstance(basis, nn.Module):
        basis = cast(ConceptBasis, private_copy(basis, layer.device))
    sample = torch.ones(2, layer.concepts, device=layer.device)
    try:
        rebuilt = basis.decode(basis.encode(sample))
        problem = None if rebuilt.shape == sample.shape else f"it rebuilds {tuple(rebuilt.shape)}"
    except (RuntimeError, TypeError, AttributeError) as error:
        problem = str(error)
    if problem:
        raise ModelError(
            f"The basis does not fit {layer.name!r}, which has {layer.concepts} channels: "
            f"{problem}. encode must turn (positions, channels) into one tensor of codes, and "
            "decode those back."
        )
    return replace(layer, basis=basis)


def _ends_in_weights(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential) and len(module):
        module = module[-1]
    return next(module.parameters(), None) is not None
