"""The private copy of a model that pcx works on, so the caller's object never changes."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
import xxhash
from torch import nn

from pcx.errors import ModelError
from pcx.support.devices import is_out_of_memory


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
    for name, module in model.named_modules():
        patch = vars(module).get("forward")
        if inspect.isfunction(patch) and _refers_to_modules(patch):
            raise ModelError(
                f"The forward of {name or 'the model'!r} was replaced by a function that refers to "
                "the original modules, so a copy would run those. Bind it with types.MethodType."
            )
    private = unwrapped_copy(model)
    if not any(weight.dtype == torch.float64 for weight in private.parameters()):
        private.float()
    private.eval().requires_grad_(False)
    try:
        private.to(device if device is not None else device_of(model))
    except (RuntimeError, TypeError, AssertionError) as error:  # MPS has no float64
        raise ModelError(f"Device {device!r} cannot be used ({error}). Try 'cpu'.") from error
    if device_of(private).type != "cpu":  # see `image_layout`
        private.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return private


def unwrapped_copy(model: nn.Module) -> nn.Module:
    # deepcopy refuses tensors with a history, such as an activation kept as an attribute.
    memo: dict[int, Any] = {
        id(value): value.detach()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        private = copy.deepcopy(unwrap(model), memo)
    except (TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise ModelError(
                "pcx works on a copy of the model, for which the device has too little memory. "
                "Free some, or move the model to the CPU and pass device=."
            ) from error
        raise ModelError(
            f"pcx works on a copy of the model, but copy.deepcopy failed: {error} "
            "Delete the attribute that cannot be copied."
        ) from error
    for module in list(private.modules()):
        for name, child in module.named_children():
            if unwrap(child) is not child:
                setattr(module, name, unwrap(child))
    return private


def _refers_to_modules(function: Any) -> bool:
    known = inspect.getclosurevars(function)
    values = [*known.nonlocals.values(), *known.globals.values(), *(function.__defaults__ or ())]
    return any(isinstance(getattr(value, "__self__", value), nn.Module) for value in values)


def device_of(model: nn.Module) -> torch.device:
    return next(_tensors(model), torch.empty(0)).device


def weights_digest(model: nn.Module) -> str:
    """Compute a checksum of weights and floating-point buffers, whatever their device or layout."""
    digest = xxhash.xxh3_128()
    for tensor in unwrap(model).state_dict().values():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            digest.update(tensor.to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()


def weights_version(model: nn.Module) -> list[Any]:
    """List values that change when weights are trained or loaded. A checksum costs far more."""
    version: list[tuple[int, int] | bytes] = [
        (tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version)
        for tensor in _tensors(model)
    ]
    # Fused optimisers and edits through `.data` go uncounted, so read four values of each matrix.
    probes = [
        weight.detach().as_strided((4,), ((weight.numel() - 1) // 3,))
        for weight in model.parameters()
        if weight.ndim > 1 and weight.numel() and 0 not in weight.stride()
    ]
    if probes:
        values = torch.cat([probe.to(probes[0].device) for probe in probes])
        version.append(values.cpu().double().numpy().tobytes())
    return version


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
            convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
            for backend in (torch.backends.cuda.matmul, convolutions):
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield
