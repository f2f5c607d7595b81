"""One forward pass of the private model, ready for any number of backward passes."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, MutableMapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from zennit.core import Composite

from pcx.data.batches import Inputs, main_input, map_tensors
from pcx.errors import ModelError
from pcx.relevance.composites import RuleBook
from pcx.relevance.folding import Folds, FoldsChanged
from pcx.relevance.interpreter import Interpreter
from pcx.relevance.kernels import Kernels
from pcx.relevance.overrides import PlainPass
from pcx.relevance.private import device_of
from pcx.relevance.roles import Role, assign, is_data, is_tracked, role_of
from pcx.relevance.signature import call_model, class_scores, parts_of, select_logits
from pcx.relevance.zennit_rules import apply_rule


class Site(NamedTuple):
    """One tensor that a module returns."""

    module: str
    call: int = 0
    part: int | str = 0


class SiteInfo(NamedTuple):
    """What a survey notes of a site."""

    role: Role
    first: Site  # where the same tensor was first returned
    layers_before: int


@dataclass
class Trace:
    """What a forward pass leaves behind. Its tensors are nodes of one autograd graph."""

    returned: Tensor = field(init=False)  # the model's own output, perhaps after a softmax
    logits: Tensor = field(init=False)
    source: Tensor = field(init=False)  # the input, or for tokens their embeddings
    recorded: dict[Site, Tensor] = field(default_factory=dict)
    calls: Counter[str] = field(default_factory=Counter)
    site_info: dict[Site, SiteInfo] = field(default_factory=dict)  # only in a survey
    layers_run: int = 0
    last_dense: tuple[Tensor, Tensor, Tensor | None] | None = None  # its input, weight and bias


class Network:
    """A private model under one composite."""

    def __init__(
        self, model: nn.Module, composite: str | Composite, output: int | str | None
    ) -> None:
        self.model = model
        self.output = output
        self.rules = RuleBook(composite, model)
        self.modules = dict(model.named_modules())
        self.folds = Folds()
        self.kernels = Kernels()
        # Recording a module that returns its own input makes two tensors of one.
        self.may_split_aliases = True
        self.device = device_of(model)
        self.dtype = next((p.dtype for p in model.parameters()), torch.float32)

    def plain_output(self, inputs: Inputs) -> Any:
        """Run the model as it was written, with no folding and no rule."""
        with torch.no_grad(), PlainPass():
            return call_model(self.model, map_tensors(inputs, partial(self.place, fast=False)))

    def infer(self, inputs: Inputs) -> Any:
        """Run the model with BatchNorm folded, and with no rule and no gradient."""
        while True:
            placed = map_tensors(inputs, self.place)
            assign(main_input(placed), Role(axis=1))
            # A pass that only proposes folds is done again, so that every call rounds alike.
            with suppress(FoldsChanged), torch.no_grad():
                with Interpreter(self.rules, self.folds, self.kernels, None, False):
                    output = call_model(self.model, placed)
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
    ) -> Trace:
        """Run the model and record `sites`; None surveys them all.

        Gradients start at the earliest recorded site unless `to_input` is set; everything below
        runs as plain inference. `dtype` is a lower precision to compute in. An `intervention`
        is a context around the pass, whose `edit` replaces the recorded tensor.
        """
        wanted = None if sites is None else set(sites)
        while True:
            try:
                return self._forward(inputs, wanted, to_input, dtype, intervention)
            except FoldsChanged:
                self.kernels.clear()

    def _forward(
        self,
        inputs: Inputs,
        sites: set[Site] | None,
        to_input: bool,
        dtype: torch.dtype | None,
        intervention: Any,
    ) -> Trace:
        once = sites is None or not (sites or to_input)  # a survey or a probe
        kernels = None if once else self.kernels
        mode = Interpreter(self.rules, self.folds, kernels, dtype, to_input)
        inputs = map_tensors(inputs, self.place)
        source = main_input(inputs)
        trace = Trace()
        trace.source = source
        main = source
        if to_input and source.is_floating_point():
            main = source.requires_grad_().clone()  # the model may overwrite its input
            inputs = map_tensors(inputs, lambda x: main if x is source else x)
        assign(main, Role(axis=1))
        with ExitStack() as stack:
            stack.callback(mode.saved.release)
            if self.rules.watches_modules:
                self._attach_rules(stack, mode)
            seen: dict[Any, Site] = {}
            names = self.modules.keys() - {""} if sites is None else {site.module for site in sites}
            for name in names:
                record = partial(
                    _record, trace, mode, sites, seen, self.may_split_aliases, intervention, name
                )
                stack.enter_context(self.modules[name].register_forward_hook(record))
            lowered = torch.autocast(self.device.type, dtype, enabled=dtype is not None)
            with lowered, mode.saved.hooks(), mode, intervention or nullcontext():
                output = call_model(self.model, inputs)
        if self.folds.finish_pass() and sites is not None:  # a survey needs no exact relevance
            raise FoldsChanged
        self.output, scores = select_logits(output, self.output, len(main))
        trace.returned = scores
        trace.logits = class_scores(scores, mode.squashed, mode.layers_run)
        trace.layers_run = mode.layers_run
        trace.last_dense = mode.last_dense
        if mode.embedded is not None:
            trace.source = mode.embedded
        return trace

    def place(self, x: Tensor, fast: bool = True) -> Tensor:
        """Copy a tensor to the model's device. The model is free to overwrite the copy."""
        images = fast and x.ndim == 4
        return x.detach().to(
            self.device,
            self.dtype if x.is_floating_point() else x.dtype,
            non_blocking=self.device.type == "cuda",
            copy=True,
            memory_format=torch.channels_last if images else torch.contiguous_format,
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
                assign(output, Role(axis=(role_of(x) or Role()).axis))
                mode.paused = False
            if not mode.paused:
                mode.running.pop()
            return output

        for name, module in self.modules.items():
            stack.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            stack.enter_context(module.register_forward_hook(leave))


def _record(
    trace: Trace,
    mode: Interpreter,
    sites: set[Site] | None,
    seen: dict[Any, Site],
    may_split: bool,
    intervention: Any,
    name: str,
    module: nn.Module,
    args: Any,
    output: Any,
) -> Any:
    if mode.paused:
        return None
    call = trace.calls[name]
    trace.calls[name] += 1
    with mode.pause():
        for part, tensor in parts_of(output).items():
            site = Site(name, call, part)
            wanted = is_data(tensor) if sites is None else site in sites
            if not wanted:
                continue
            if not may_split and any(tensor is argument for argument in args):
                continue
            # One copy stays as it is; the model goes on with another, perhaps in place.
            kept = assign(tensor.clone().requires_grad_(), role_of(tensor))
            handed_on = assign(kept.clone(), role_of(tensor))
            if intervention is not None:
                handed_on = intervention.edit(handed_on)
            trace.recorded[site] = kept
            output = with_part(output, part, handed_on)
            if sites is None:
                first = seen.get(tensor.grad_fn, site)
                seen[handed_on.grad_fn] = first
                trace.site_info[site] = SiteInfo(role_of(tensor) or Role(), first, mode.layers_run)
    return output


def with_part(output: Any, part: int | str, tensor: Tensor) -> Any:
    """Return a module's output with one of its tensors replaced."""
    if isinstance(output, Tensor):
        return tensor
    if hasattr(output, "_replace"):
        return output._replace(**{str(part): tensor})
    if isinstance(output, tuple | list):
        return type(output)(tensor if i == part else item for i, item in enumerate(output))
    output = copy.copy(output)
    if isinstance(output, Mapping):
        cast(MutableMapping[int | str, Tensor], output)[part] = tensor
    else:
        vars(output)[part] = tensor
    return output
