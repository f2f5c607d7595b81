"""The weights of a private copy: computed once, and held once however many copies use them."""

import threading
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from pcx.relevance.checksums import checksum

_STORAGES: WeakValueDictionary[Any, torch.UntypedStorage] = WeakValueDictionary()
_LOCK = threading.Lock()


def remove_reparametrisations(private: nn.Module) -> None:
    """Replace pruned, normalised and parametrised weights by parameters with their values."""
    for module in list(private.modules()):
        if parametrize.is_parametrized(module):
            _remove_parametrizations(module)
        for hook in reversed(list(module._forward_pre_hooks.values())):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(module, hook._tensor_name)
            elif isinstance(hook, WeightNorm):
                nn.utils.remove_weight_norm(module, hook.name)
            elif isinstance(hook, SpectralNorm):
                nn.utils.remove_spectral_norm(module, hook.name)
    private.requires_grad_(False)


def _remove_parametrizations(module: nn.Module) -> None:
    # torch's own function edits the module's class, which the copy shares with the original.
    names = module.get_submodule("parametrizations")._modules
    values = {name: getattr(module, name).detach() for name in names}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, value in values.items():
        module.register_parameter(name, nn.Parameter(value, requires_grad=False))


def share_weights(private: nn.Module) -> None:
    """Let a private copy use the memory of another one's weights, wherever they are equal."""
    for name, weight in private.named_parameters():
        weight.data = shared(weight.data, name)


def shared(weight: Tensor, name: str) -> Tensor:
    """Return `weight`, in the memory of an equal one of this name if that exists."""
    if weight.ndim < 2 or weight.layout != torch.strided or weight.is_meta:
        return weight
    offset, shape, stride = weight.storage_offset(), weight.shape, weight.stride()
    key = name, weight.device, weight.dtype, offset, shape, stride, checksum([weight])
    with _LOCK:
        storage = _STORAGES.setdefault(key, weight.untyped_storage())
    twin = weight.new_empty(0).set_(storage, offset, shape, stride)
    return twin if torch.equal(twin, weight) else weight
