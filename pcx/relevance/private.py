"""The private copy of a model that pcx works on, so the caller's object never changes."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from pcx.errors import ModelError
from pcx.relevance.checksums import checksum
from pcx.relevance.closures import rebind_functions
from pcx.relevance.switches import NO_TF32
from pcx.support.devices import is_out_of_memory

NO_ROOM = (
    "pcx works on a copy of the model, and the device has no room for it. Free some of its memory, "
    "keep your model on the CPU and name the device with device=..., or pass device='cpu'."
)


def unwrap(model: nn.Module) -> nn.Module:
    """Take off `DataParallel` and `torch.compile` wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def private_copy(model: nn.Module, device: str | torch.device | None) -> nn.Module:
    """Make a frozen copy in evaluation mode, in at least single precision."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    model = unwrap(model)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ModelError("TorchScript hides its layers. Pass the nn.Module that was scripted.")
    if any(_is_quantised(module) for module in model.modules()):
        raise ModelError(
            "The model is quantised, and relevance cannot pass its integer layers. Pass the model "
            "as it was before quantisation."
        )
    target = _usable(device if device is not None else device_of(model))
    is_double = any(weight.dtype == torch.float64 for weight in model.parameters())
    to_float32 = not (is_double and _has_float64(target))
    private = unwrapped_copy(model, partial(_placed, device=target, to_float32=to_float32))
    if to_float32:
        private.float()  # weights of a class of their own have copied themselves
    for module in private.modules():  # these would watch or change the relevance
        module._backward_hooks.clear()
        module._backward_pre_hooks.clear()
    private.eval().requires_grad_(False).to(target)
    if target.type != "cpu":  # see `image_layout`
        private.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return private


def unwrapped_copy(model: nn.Module, place: Callable[[Tensor], Tensor] | None = None) -> nn.Module:
    """Make a deep copy that shares no state with the model. `place` copies each weight."""
    model = unwrap(model)
    try:
        # deepcopy refuses tensors with a history, such as an activation kept as an attribute.
        memo: dict[int, Any] = {
            id(tensor): tensor.detach().clone()
            for module in model.modules()
            for tensor in _tensors_held(vars(module))
            if not tensor.is_leaf
        }
        if place is not None:
            memo |= _placed_weights(model, place)
        private = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise ModelError(NO_ROOM) from error
        raise ModelError(
            f"pcx works on a copy of the model, but copy.deepcopy failed: {error} "
            "Delete the attribute that cannot be copied."
        ) from error
    rebind_functions(memo)
    for module in list(private.modules()):
        for name, child in module.named_children():
            if unwrap(child) is not child:
                setattr(module, name, unwrap(child))
    return private


def _is_quantised(module: nn.Module) -> bool:
    """The integer weights of a quantised layer are packed in an opaque object."""
    packed = (value for value in vars(module).values() if isinstance(value, torch.ScriptObject))
    return any("quantized" in value._type().qualified_name() for value in packed)


def _usable(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0).to(device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ModelError(f"Device {device!r} cannot be used ({error}). Try 'cpu'.") from error


def _has_float64(device: torch.device) -> bool:
    try:
        torch.zeros(1, dtype=torch.float64).to(device)
    except TypeError, RuntimeError:
        return False
    return True


def _placed(tensor: Tensor, device: torch.device, to_float32: bool) -> Tensor:
    converted = tensor.detach()
    if to_float32 and tensor.is_floating_point():
        converted = converted.float()  # before it moves, since the device may lack float64
    if device.type != "cpu" and tensor.layout == torch.strided:
        converted = converted.contiguous()  # or the kernels would keep a contiguous copy of it
    return converted.to(device, copy=True)


def _placed_weights(model: nn.Module, place: Callable[[Tensor], Tensor]) -> dict[int, Tensor]:
    """Copy each parameter and buffer straight to its device, so the model's own needs no room."""
    copies: dict[int, Tensor] = {}
    for tensor in _tensors(model):
        if type(tensor) not in (Tensor, nn.Parameter):
            continue
        values = place(tensor)
        if isinstance(tensor, nn.Parameter):
            values = nn.Parameter(values, requires_grad=False)
        vars(values).update(vars(tensor))
        copies[id(tensor)] = values
    return copies


def _tensors_held(value: Any, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module | type | ModuleType):
        entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for item in value if isinstance(value, list | tuple | deque) else entries.values():
            yield from _tensors_held(item, depth - 1)


def device_of(model: nn.Module) -> torch.device:
    return next(_tensors(model), torch.empty(0)).device


def weights_digest(model: nn.Module) -> str:
    """Compute a checksum of weights and floating-point buffers, whatever their device or layout."""
    digest = xxhash.xxh3_128()
    for tensor in unwrap(model).state_dict().values():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            digest.update(tensor.to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()


def weights_version(model: nn.Module) -> int:
    """Compute a number that changes with any weight or buffer, however that was edited."""
    return checksum(_tensors(model))


def _tensors(model: nn.Module) -> Iterator[torch.Tensor]:
    return chain(model.parameters(), model.buffers())


@contextmanager
def own_torch_state(device: torch.device) -> Iterator[None]:
    """Turn gradients on, and autocast and TF32 off. The caller's settings come back afterwards."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(NO_TF32)
        yield
