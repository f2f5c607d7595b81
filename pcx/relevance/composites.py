"""What `composite=` can name, and which rule it gives each operation."""

import inspect
from collections import ChainMap
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn
from zennit import rules as stock
from zennit import types
from zennit.canonizers import Canonizer, CompositeCanonizer, MergeBatchNorm
from zennit.composites import COMPOSITES as ZENNIT_COMPOSITES
from zennit.core import BasicHook, Composite, Hook
from zennit.layer import Sum

from pcx.errors import ModelError
from pcx.relevance.gamma import SignedGamma, SignedGammaComposite
from pcx.relevance.operations import MODULE_RULES
from pcx.relevance.prp import PositiveShares

COMPOSITES = ChainMap({"signed_gamma": SignedGammaComposite}, ZENNIT_COMPOSITES)
ACTIVATION_SCORES = ("max_activation", "mean_activation")
_WITHOUT_HOOKS = ("epsilon", "input_x_gradient", *ACTIVATION_SCORES)

# Functions that a composite can give a rule, and the module that stands in for a functional call.
SITES: dict[str, nn.Module] = {
    **{f"conv{d}d": getattr(nn, f"Conv{d}d")(1, 1, 1, device="meta") for d in "123"},
    **{
        f"conv_transpose{d}d": getattr(nn, f"ConvTranspose{d}d")(1, 1, 1, device="meta")
        for d in "123"
    },
    "linear": nn.Linear(1, 1, device="meta"),
    "batch_norm": nn.BatchNorm2d(1, device="meta"),
    "relu": nn.ReLU(),
}
WEIGHTED = frozenset(SITES) - {"batch_norm", "relu"}
_PROPORTIONAL = (
    SignedGamma,
    PositiveShares,
    stock.Epsilon,
    stock.ZPlus,
    stock.Gamma,
    stock.AlphaBeta,
    stock.Norm,
    stock.Pass,
)


class RuleBook:
    """A composite's rules for one model.

    The composite is asked in the order in which layers run, not in which they are declared, so
    its first layer is the one that reads the input.
    """

    def __init__(self, composite: str | Composite, model: nn.Module) -> None:
        self.name = describe(composite)
        self.composite = _build(composite)
        self._context: dict[Any, Any] = {}
        self._rules: dict[Hashable, Hook | None] = {}
        self.is_lrp = self.name == "epsilon"
        # Whether a rule above the first layer can give relevance to an activation of zero.
        self.keep_zeros = False
        if self.composite is not None:
            _apply_canonizers(self.composite.canonizers, model)
            context: dict[Any, Any] = {}
            stand_ins = [("", module) for module in SITES.values()]
            found = []
            for name, module in [*model.named_modules(), *stand_ins]:
                rule = self.composite.module_map(context, name, module)
                if rule is not None:
                    found.append((module, rule))
            self.is_lrp = any(
                isinstance(rule, BasicHook | stock.Pass) or isinstance(module, types.Linear)
                for module, rule in found
            )
            layers = (module for module, _ in found if isinstance(module, types.Linear))
            first = next(layers, None)
            self.keep_zeros = self.is_lrp and any(
                type(rule) not in _PROPORTIONAL for module, rule in found if module is not first
            )

    @property
    def watches_modules(self) -> bool:
        return self.composite is not None or (self.is_lrp and bool(MODULE_RULES))

    def for_module(self, name: str, module: nn.Module) -> Hook | None:
        """Return the rule that replaces the backward pass of a whole module, if there is one."""
        rule = self._ask(module, name, module)
        if rule is None and self.is_lrp and isinstance(module, tuple(MODULE_RULES)):
            return stock.Pass()
        # These get their rule when the interpreter sees the function that they call.
        if isinstance(module, (types.Linear, types.BatchNorm, nn.ReLU, nn.MultiheadAttention)):
            return None
        # The modified gradient follows these two rules by itself.
        if type(rule) is stock.Pass and isinstance(module, types.Activation):
            return None
        if type(rule) is stock.Norm and isinstance(module, (types.AvgPool, Sum)):
            return None
        return rule

    def for_site(
        self, site: str, key: Hashable, name: str, running: nn.Module
    ) -> tuple[Hook | None, nn.Module]:
        """Return the rule and module for one of the `SITES`, called inside the module `running`."""
        kind = types.BatchNorm if site == "batch_norm" else type(SITES[site])
        if isinstance(running, kind):
            module = running
            key = running
        else:
            module = SITES[site]
            key = (site, key)
        rule = self._ask(key, name, module)
        if site == "relu" and type(rule) is stock.Pass:
            rule = None
        return rule, module

    def _ask(self, key: Hashable, name: str, module: nn.Module) -> Hook | None:
        if self.composite is not None and key not in self._rules:
            self._rules[key] = self.composite.module_map(self._context, name, module)
        return self._rules.get(key)


def _names() -> list[str]:
    return [*_WITHOUT_HOOKS, *COMPOSITES]


def _required_arguments(name: str) -> list[str]:
    parameters = inspect.signature(COMPOSITES[name]).parameters.values()
    named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    return [p.name for p in named if p.default is p.empty]


def _build(composite: str | Composite) -> Composite | None:
    if not isinstance(composite, str):
        return composite
    if composite in _WITHOUT_HOOKS:
        return None
    if needed := _required_arguments(composite):
        raise ModelError(
            f"The composite {composite!r} needs arguments, so pass it as an object: "
            f"zennit.composites.{COMPOSITES[composite].__name__}({'=..., '.join(needed)}=...)."
        )
    return COMPOSITES[composite]()


def describe(composite: str | Composite) -> str:
    """Return a composite's name, or for a customised one its class and a checksum."""
    if isinstance(composite, Composite):
        settings = _settings(composite, set())
        for name, kind in COMPOSITES.items():
            plain = kind is type(composite) and not _required_arguments(name)
            if plain and _settings(kind(), set()) == settings:
                return name
        return describe_object(composite)
    if composite not in _names():
        raise ModelError(
            f"Unknown composite {composite!r}. Pass a zennit Composite or one of: "
            f"{', '.join(_names())}."
        )
    return composite


def describe_object(value: object) -> str:
    """Return an object's class and a checksum of its settings, as one word."""
    digest = xxhash.xxh3_64_hexdigest(repr(_settings(value, set())).encode())
    return f"{type(value).__name__}#{digest}"


def _settings(value: Any, seen: set[int]) -> Any:
    """Collect everything that configures `value`. zennit keeps gamma and the like in closures."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        array = torch.as_tensor(value).detach().cpu().double().numpy()
        return xxhash.xxh3_64_hexdigest(array.tobytes())
    if isinstance(value, type | nn.Module) or inspect.ismodule(value) or id(value) in seen:
        return getattr(value, "__name__", type(value).__name__)
    seen = seen | {id(value)}
    if isinstance(value, list | tuple):
        return [_settings(item, seen) for item in value]
    if isinstance(value, dict):
        return {str(key): _settings(item, seen) for key, item in value.items()}
    if inspect.isfunction(value):
        numbers = [c for c in value.__code__.co_consts if isinstance(c, int | float)]
        return _settings([numbers, inspect.getclosurevars(value).nonlocals], seen)
    state = dict(getattr(value, "__dict__", {}))
    for in_use in ("handles", "hook_refs", "stored_tensors", "tensor_handles"):
        state.pop(in_use, None)
    if isinstance(value, Composite):
        state["canonizers"] = [type(c) for c in _custom_canonizers(value.canonizers)]
    return [type(value).__name__, _settings(state, seen)]


def _custom_canonizers(canonizers: list[Canonizer]) -> list[Canonizer]:
    """Select the canonizers that the user wrote. The engine does the work of zennit's itself."""
    custom = []
    for canonizer in canonizers:
        for_torchvision = type(canonizer).__module__ == "zennit.torchvision"
        if isinstance(canonizer, CompositeCanonizer):
            custom += _custom_canonizers(canonizer.canonizers)
        elif not isinstance(canonizer, MergeBatchNorm) and not for_torchvision:
            custom.append(canonizer)
    return custom


def _apply_canonizers(canonizers: list[Canonizer], model: nn.Module) -> None:
    for canonizer in _custom_canonizers(canonizers):
        canonizer.apply(model)
