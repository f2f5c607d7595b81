"""The layers of a model: which can be recorded, where their concepts lie, and the default one."""

import difflib
import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn

from pcx.errors import ModelError
from pcx.relevance import graph
from pcx.relevance.bases import ConceptBasis, codes_of
from pcx.relevance.network import Network, Site, Trace
from pcx.relevance.private import private_copy

_NAME = re.compile(r"(?P<module>.*?)(@(?P<call>\d+))?(\[(?P<part>\w+)\])?")


@dataclass(frozen=True)
class Layer:
    name: str
    site: Site
    shape: tuple[int, ...]  # with the batch axis
    batch_axis: int | None
    axis: int | None  # of the concepts
    reached: bool  # whether the logits depend on it
    bypassed: bool  # whether some path from the input to the logits avoids it
    definition: Any = field(default=None, compare=False)  # a zennit-crp Concept, if not channels
    basis: ConceptBasis | None = field(default=None, compare=False)
    device: torch.device | None = field(default=None, compare=False)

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

    def __init__(self, network: Network, trace: Trace, declared: str | None = None) -> None:
        self._declared = declared
        self._modules, self.calls = network.modules, trace.calls
        self._aliases = dict(network.model.named_modules(remove_duplicate=False))
        # Without a differentiable input, as with an EmbeddingBag, paths end at the first module.
        ends = map(_node, [trace.source, *trace.recorded.values()])
        top, bottom = trace.logits.grad_fn, next(filter(None, ends), None)
        reached = graph.below(top) if top else {}
        main_path = graph.on_every_path(top, bottom) if top and bottom else set()
        self._parts: dict[tuple[str, int], list[Site]] = {}
        for site in trace.recorded:
            self._parts.setdefault(site[:2], []).append(site)
        self.all: dict[Site, Layer] = {}
        for site, tensor in trace.recorded.items():
            shape, node = tuple(tensor.shape), _node(tensor)
            batch_axis = next((i for i, n in enumerate(shape[:2]) if n == len(trace.logits)), None)
            axis = 1 if tensor.ndim == 2 else trace.site_info[site].role.axis
            self.all[site] = Layer(
                self._name(site),
                site,
                shape,
                batch_axis,
                None if axis == batch_axis else axis,
                reached=node in reached,
                bypassed=node not in main_path,
                device=tensor.device,
            )
        self.site_info = trace.site_info
        self._hidden = {
            s for s, seen in self.site_info.items() if seen.layers_before < trace.layers_run
        }

    def _name(self, site: Site) -> str:
        call = f"@{site.call}" if self.calls[site.module] > 1 else ""
        return site.module + call + (f"[{site.part}]" if len(self._parts[site[:2]]) > 1 else "")

    def usable(self) -> list[Layer]:
        return [layer for layer in self.all.values() if layer.usable and layer.axis is not None]

    def hidden(self) -> list[Layer]:
        """The usable layers that another layer with weights comes after."""
        return [layer for layer in self.usable() if layer.site in self._hidden]

    def default(self) -> Layer:
        """The last feature map that all paths cross; without feature maps, the last hidden layer.

        Of several modules that return it, the outermost is named. Trailing modules without
        weights (activation, pooling) are left out, which gives `features.28` for VGG-16.
        """
        if self._declared is not None:
            return self.all[self._site(self._declared)]
        hidden = self.hidden()
        if not hidden:
            raise ModelError(
                "No module of this model returns a hidden layer that the logits depend on. "
                "Wrap the layer to explain in a module, such as nn.Identity(), and name it."
            )
        order = {site: i for i, site in enumerate(self.all)}

        def merit(layer: Layer) -> tuple[int, ...]:
            is_map = math.prod(layer.shape) > layer.concepts * layer.shape[layer.batch_axis or 0]
            weighted = _ends_in_weights(self._modules[layer.site.module])
            first = self.site_info[layer.site].first
            plain = layer.name == layer.site.module
            return not layer.bypassed, is_map, weighted, order[first], plain, order[layer.site]

        return max(hidden, key=merit)

    def find(self, name: str | None, axis: int | None = None, definition: Any = None) -> Layer:
        """The layer called `name`, `name@call` or `name[part]`; None gives the default."""
        layer = self.default() if name is None else self.all[self._site(name)]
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
                return replace(layer, axis=layer.axis or 1, definition=definition)
            axis = 1
        if axis is not None:
            ndim = len(layer.shape)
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
        if not sites:
            raise ModelError(f"{module!r} returns no new floating-point tensor. Choose another.")
        if match["part"] is not None:
            chosen = [site for site in sites if str(site.part) == match["part"]]
        else:
            reached = [site for site in sites if self.all[site].reached] or sites
            chosen = [s for s in reached if self.all[s].shape == self.all[reached[0]].shape]
        if len(chosen) != 1:
            options = " or ".join(repr(self.all[site].name) for site in sites)
            raise ModelError(f"{module!r} returns {len(sites)} tensors. Select {options}.")
        return chosen[0]

    def _module_name(self, name: str) -> str:
        bare = name.replace("_orig_mod.", "")
        for spelling in (name, bare, bare.removeprefix("module.")):
            if spelling and spelling in self._aliases:  # a shared module has several names
                return next(n for n, m in self._modules.items() if m is self._aliases[spelling])
        close = difflib.get_close_matches(name, list(self._modules), cutoff=0.5)
        hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise ModelError(f"The model has no layer {name!r}.{hint} pcx.check lists all layers.")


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


def _node(tensor: Tensor) -> torch.autograd.graph.Node | None:
    return torch.autograd.graph.get_gradient_edge(tensor).node if tensor.requires_grad else None


def _ends_in_weights(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential) and len(module):
        module = module[-1]
    return next(module.parameters(), None) is not None
