"""One forward pass of the private model, ready for any number of backward passes."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from zennit.core import Composite

from pcx.data.batches import Inputs, is_mask, main_input, map_tensors, sample_keys, with_shared
from pcx.errors import ModelError
from pcx.relevance.arrangements import AS_RETURNED, Arrangement
from pcx.relevance.axes import AxisTracer, Layout
from pcx.relevance.centres import Centres, select_embeddings
from pcx.relevance.composites import RuleBook
from pcx.relevance.detectors import call_adapted, keeps_order
from pcx.relevance.folding import Folds, FoldsChanged
from pcx.relevance.interpreter import Interpreter
from pcx.relevance.kernels import Kernels
from pcx.relevance.outputs import (
    Candidates,
    Kind,
    map_scores,
    select_scores,
    summary,
    with_constant_boxes,
)
from pcx.relevance.overrides import PlainPass
from pcx.relevance.private import device_of
from pcx.relevance.roles import Gate, Role, assign, is_data, is_tracked, layout_of, role_of
from pcx.relevance.signature import (
    STATES,
    call_model,
    class_scores,
    module_parts,
    parts_of,
    plain_logits,
)
from pcx.relevance.zennit_rules import apply_rule
from pcx.support.devices import image_layout, is_out_of_memory

INPUT = "input"  # as a part, what a dense layer reads


class Site(NamedTuple):
    """One tensor that a module returns, or the input of a dense layer."""

    module: str
    call: int = 0
    part: int | str = 0


Taps = Mapping[Site, Callable[[Tensor], Tensor]]


class SiteInfo(NamedTuple):
    """What a survey notes of a site."""

    role: Role
    first: Site  # where the same tensor was first returned
    layers_before: int


@dataclass
class Trace:
    """What a forward pass leaves behind. Its tensors are nodes of one autograd graph."""

    returned: Tensor = field(init=False)  # the model's own output, perhaps after a softmax
    scores: Tensor = field(init=False)  # the logits of each sample, candidate or pixel
    logits: Tensor = field(init=False)  # (samples, classes): each class's highest score
    candidates: Candidates | None = None  # a detector's
    source: Tensor = field(init=False)  # the input, or for tokens their embeddings
    recorded: dict[Site, Tensor] = field(default_factory=dict)
    tapped: dict[Site, Tensor] = field(default_factory=dict)
    calls: Counter[str] = field(default_factory=Counter)
    site_info: dict[Site, SiteInfo] = field(default_factory=dict)  # only in a survey
    axes: AxisTracer = field(default_factory=AxisTracer)  # likewise
    layers_run: int = 0
    shifts_input: bool = False  # whether the model centres its input itself
    may_be_reordered: bool = False  # whether a layer's rows may be in another order than the logits
    last_dense: tuple[Tensor, Tensor, Tensor | None] | None = None  # its input, weight and bias

    def weighted_by(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores or the logits, whichever `weights` are for, and these in that shape."""
        top = self.scores if weights.ndim > 2 else self.logits
        try:
            if weights.ndim <= 2 or weights.ndim == top.ndim:
                return top, weights.to(top).expand_as(top)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
        raise ModelError(
            f"Weights of the shape {tuple(weights.shape)} do not fit the model's scores, which "
            f"have the shape {tuple(top.shape)}."
        )


class Network:
    """A private model under one composite."""

    def __init__(
        self,
        model: nn.Module,
        composite: str | Composite,
        output: int | str | None,
        head: Centres | None = None,
    ) -> None:
        self.model = model
        self.output = output  # the key of the scores; with a head, of the embeddings
        self.kind: Kind = "flat"  # as the last pass found it
        self._may_squash_maps = True
        self.rules = RuleBook(composite, model)
        self.modules = dict(model.named_modules())
        self.folds = Folds()
        self.kernels = Kernels()
        # Recording a module that returns its own input makes two tensors of one.
        self.may_split_aliases = True
        # What the survey has found.
        self.arrangements: dict[Site, Arrangement] = {}
        self.shared_keys: list[str] = []
        self.input_axis: int | None = None  # of the main input's channels
        self.integer_scale: float | None = None  # turns integer pixels into floats that act alike
        self.device = device_of(model)
        self.dtype = next((p.dtype for p in model.parameters()), torch.float32)
        self.head = head and head.placed(self.device, self.dtype)

    def _call(self, inputs: Inputs) -> Any:
        if self.head is None:
            return call_adapted(self.model, inputs, self.output)
        output = call_model(self.model, inputs)
        self.output, embeddings = select_embeddings(output, self.output, len(main_input(inputs)))
        return self.head.logits(embeddings)

    def returned_in(self, output: Any) -> Tensor:
        """Find what a trace calls `returned` in the result of `plain_output`."""
        assert self.output is not None
        return parts_of(output)[self.output] if self.head is None else output

    def plain_logits(self, model: nn.Module, inputs: Inputs, samples: int = 0) -> Tensor:
        """Compute the logits of a copy of the model, in an ordinary, differentiable pass."""
        if self.kind != "flat":
            raise ModelError(
                "This works on one row of logits for each sample, so not on a "
                f"{'detector' if self.kind == 'boxes' else 'segmenter'}."
            )
        if self.head is None:
            return plain_logits(model, inputs, self.output, samples)
        output, samples = call_model(model, inputs), samples or len(main_input(inputs))
        return class_scores(
            self.head.logits(select_embeddings(output, self.output, samples)[1]), [], 0
        )

    def plain_output(self, inputs: Inputs) -> Any:
        """Run the model as it was written, with no folding and no rule."""
        with torch.no_grad(), PlainPass():
            return self._call(map_tensors(inputs, partial(self.place, fast=False)))

    def infer(self, inputs: Inputs) -> Any:
        """Run the model with BatchNorm folded, and with no rule and no gradient."""
        while True:
            placed = map_tensors(inputs, self.place)
            assign(main_input(placed), Role())
            # A pass that only proposes folds is done again, so that every call rounds alike.
            with suppress(FoldsChanged), torch.no_grad():
                with Interpreter(self.rules, self.folds, self.kernels, None, False):
                    output = self._call(placed)
                if not self.folds.finish_pass():
                    return assign(output, None) if isinstance(output, Tensor) else output
            self.kernels.clear()

    def forward(
        self,
        inputs: Inputs,
        sites: Iterable[Site] | None,
        *,
        to_input: bool = False,
        dtype: torch.dtype | None = None,
        intervention: Any = None,
        taps: Taps | None = None,
        arrangements: Mapping[Site, Arrangement] | None = None,
    ) -> Trace:
        """Run the model and record `sites`; None surveys them all.

        Gradients start at the earliest recorded site unless `to_input` is set; everything below
        runs as plain inference. `dtype` is a lower precision to compute in. An `intervention`
        is a context around the pass, whose `edit` replaces the recorded tensor. `taps` summarise
        other sites on the way, with no gradient. `arrangements` replace those of the survey.
        """
        wanted = None if sites is None else set(sites)
        arranged = self.arrangements if arrangements is None else arrangements
        while True:
            try:
                return self._forward(
                    inputs, wanted, to_input, dtype, intervention, taps or {}, arranged
                )
            except FoldsChanged:
                self.kernels.clear()

    def _forward(
        self,
        inputs: Inputs,
        sites: set[Site] | None,
        to_input: bool,
        dtype: torch.dtype | None,
        intervention: Any,
        taps: Taps,
        arrangements: Mapping[Site, Arrangement],
    ) -> Trace:
        once = sites is None or not (sites or to_input)  # a survey or a probe
        kernels = None if once else self.kernels
        samples = len(main_input(inputs))
        mode = Interpreter(self.rules, self.folds, kernels, dtype, to_input, samples)
        trace = Trace()
        if sites is None:
            mode.axes = trace.axes
        mode.skips_zeros = self.kind == "boxes" and dtype is None and not to_input
        if self._may_squash_maps:
            mode.squashed_maps = []
        inputs, trace.source = self._with_roles(inputs, to_input, sites is None)
        recorder = _Recorder(self, trace, mode, sites, intervention, taps, arrangements, samples)
        with ExitStack() as stack:
            stack.callback(mode.saved.release)
            if self.rules.watches_modules:
                self._attach_rules(stack, mode)
            names = self.modules.keys() - {""} if sites is None else {site.module for site in sites}
            for name in names | {site.module for site in taps}:
                recorder.attach(stack, name)
            lowered = torch.autocast(self.device.type, dtype, enabled=dtype is not None)
            with lowered, mode.saved.hooks(), mode, intervention or nullcontext():
                output = self._call(inputs)
        if self.folds.finish_pass() and sites is not None:  # a survey needs no exact relevance
            raise FoldsChanged
        self._read_output(trace, output, mode)
        trace.layers_run, trace.shifts_input = mode.layers_run, mode.shifts_input
        is_in_order = self.kind == "boxes" and keeps_order(self.model)
        trace.may_be_reordered = mode.may_have_reordered and not is_in_order
        trace.last_dense = mode.last_dense if self.kind == "flat" else None
        if mode.embedded is not None and not trace.source.is_floating_point():
            trace.source = mode.embedded
        return trace

    def _read_output(self, trace: Trace, output: Any, mode: Interpreter) -> None:
        if self.head is not None:
            trace.returned = output
            trace.scores = class_scores(output, [], 0)
        else:
            self.kind, self.output, returned = select_scores(output, self.output, mode.samples)
            trace.returned = trace.scores = returned
            if self.kind == "boxes":
                trace.candidates = with_constant_boxes(output)
            elif self.kind == "maps":
                squashed = [*mode.squashed, *(mode.squashed_maps or [])]
                trace.scores = map_scores(returned, squashed, mode.layers_run)
            else:
                trace.scores = class_scores(returned, mode.squashed, mode.layers_run)
        trace.logits = summary(self.kind, trace.scores)
        self.kernels.may_pack = self.kind == "flat"  # other models get images of any size
        # Keeping every attention matrix costs memory, and only a final softmax is of use.
        self._may_squash_maps = self.kind == "maps" and trace.scores is not trace.returned

    def _with_roles(self, inputs: Inputs, to_input: bool, survey: bool) -> tuple[Inputs, Tensor]:
        """Place the inputs, and mark those that carry data. Also return the main one's leaf."""
        placed = map_tensors(with_shared(inputs, self.shared_keys), self.place)
        main = source = main_input(placed)
        if to_input and self.integer_scale is not None and not main.is_floating_point():
            source = main.to(self.dtype) * self.integer_scale
        # The model may overwrite its input, so it gets a copy of a leaf.
        given = source.requires_grad_().clone() if to_input and source.is_floating_point() else main
        assign(given, Role(layout=Layout.of_input(given) if survey else Layout()))
        if isinstance(placed, Tensor):
            return given, source
        marked = dict(placed)
        for key in sample_keys(placed):
            x = placed[key]
            if x is main:
                marked[key] = given
            elif not is_mask(key, x):
                x = x.requires_grad_().clone() if survey and x.is_floating_point() else x
                # Until a layer has read it, it may be weights for another input's activations.
                marked[key] = assign(x, Role(Gate.MAYBE, Layout(is_raw=True)))
        return marked, source

    def place(self, x: Tensor, fast: bool = True) -> Tensor:
        """Copy a tensor to the model's device. The model is free to overwrite the copy."""
        # On CUDA and MPS, some of torch's gradients are wrong for channels-last tensors.
        images = fast and x.ndim == 4 and self.device.type == "cpu"
        return x.detach().to(
            self.device,
            self.dtype if x.is_floating_point() else x.dtype,
            non_blocking=self.device.type == "cuda",
            copy=True,
            memory_format=image_layout(self.device) if images else torch.contiguous_format,
        )

    def _attach_rules(self, stack: ExitStack, mode: Interpreter) -> None:
        """Tell the interpreter which module is running, and apply rules for whole modules."""
        ruled: list[tuple[nn.Module, Any, Tensor]] = []

        def enter(name: str, module: nn.Module, args: tuple[Any, ...]) -> Any:
            if mode.paused:
                return None
            mode.running.append((name, module))
            rule = self.rules.for_module(name, module)
            if rule is None or not any(map(is_tracked, args)):
                return None
            if len(args) > 1:
                raise ModelError(f"A rule acts on one input, but module {name!r} takes several.")
            mode.paused = True
            self.folds.note_reader(args[0])
            ruled.append((module, rule, args[0]))
            return args[0].detach().clone()

        def leave(module: nn.Module, args: Any, output: Any) -> Any:
            if ruled and ruled[-1][0] is module:
                _, rule, x = ruled.pop()
                output = apply_rule(rule, module, x, output, self.rules.is_lrp)
                has_weights = next(module.parameters(), None) is not None
                is_first_layer = has_weights and layout_of(x).is_raw
                keeps_axes = output.ndim == x.ndim and not is_first_layer
                assign(output, Role(layout=layout_of(x) if keeps_axes else Layout()))
                mode.paused = False
            if not mode.paused:
                mode.running.pop()
            return output

        for name, module in self.modules.items():
            stack.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            stack.enter_context(module.register_forward_hook(leave))


@dataclass
class _Recorder:
    """The hooks that keep the tensors at `sites` during one pass; None stands for all."""

    network: Network
    trace: Trace
    mode: Interpreter
    sites: set[Site] | None
    intervention: Any
    taps: Taps
    arrangements: Mapping[Site, Arrangement]
    samples: int
    _first_sites: dict[Any, Site] = field(default_factory=dict)

    def attach(self, stack: ExitStack, name: str) -> None:
        module = self.network.modules[name]
        if isinstance(module, nn.Linear):
            stack.enter_context(module.register_forward_pre_hook(partial(self._before, name)))
        stack.enter_context(module.register_forward_hook(partial(self._after, name)))

    def _before(self, name: str, module: nn.Module, args: Any) -> Any:
        if self.mode.paused or not args:
            return None
        site = Site(name, self.trace.calls[name], INPUT)
        with self.mode.pause():
            if args[0].ndim == 2 and self._wants(site, args[0]):
                return self._keep(site, args[0]), *args[1:]
        return None

    def _after(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        if self.mode.paused:
            return None
        call = self.trace.calls[name]
        self.trace.calls[name] += 1
        with self.mode.pause():
            for part, tensor in module_parts(output).items():
                site, is_alias = Site(name, call, part), any(tensor is each for each in args)
                if site in self.taps:
                    arrangement = self.arrangements.get(site, AS_RETURNED)
                    arranged = arrangement.apply(tensor.detach(), self.samples)
                    self.trace.tapped[site] = self.taps[site](arranged)
                if self._wants(site, tensor) and (self.network.may_split_aliases or not is_alias):
                    output = with_part(output, part, self._keep(site, tensor))
        return output

    def _wants(self, site: Site, tensor: Tensor) -> bool:
        return is_data(tensor) if self.sites is None else site in self.sites

    def _keep(self, site: Site, tensor: Tensor) -> Tensor:
        """One copy stays as it is; the model goes on with another, perhaps in place."""
        role, arrangement = role_of(tensor), self.arrangements.get(site, AS_RETURNED)
        kept = assign(arrangement.apply(tensor, self.samples).clone().requires_grad_(), role)
        edited = kept if self.intervention is None else self.intervention.edit(kept)
        handed_on = assign(arrangement.undo(edited, tensor).clone(), role)
        self.trace.recorded[site] = kept
        if self.sites is None:
            first = self._first_sites.get(tensor.grad_fn, site)
            self._first_sites[handed_on.grad_fn] = first
            self.trace.site_info[site] = SiteInfo(role or Role(), first, self.mode.layers_run)
        return handed_on


def with_part(output: Any, part: int | str, tensor: Tensor) -> Any:
    """Return a module's output with one of its tensors replaced."""
    if isinstance(output, Tensor):
        return tensor
    if hasattr(output, "_replace"):
        return output._replace(**{str(part): tensor})
    if type(output) is tuple and part in STATES:
        return output[0], with_part(output[1], STATES.index(part), tensor)
    if isinstance(output, tuple | list):
        return type(output)(tensor if i == part else item for i, item in enumerate(output))
    output = copy.copy(output)
    if isinstance(output, Mapping):
        cast(MutableMapping[int | str, Tensor], output)[part] = tensor
    else:
        vars(output)[part] = tensor
    return output
