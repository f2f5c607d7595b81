"""A second torch device, "pretend", whose tensors live in host memory and run the CPU's kernels.

They are plain tensors of torch's PrivateUse1 backend, so autograd, hooks and modes act as on a GPU.
It refuses what a GPU refuses: mixed devices, `.numpy()`, CPU generators, and (as MPS) float64. It
cannot show branches on "cuda", streams, kernel bugs or speed. `install` changes the process for
good, so call it in a process of its own.
"""

import math
import weakref
from functools import partial

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME = "pretend"
aten = torch.ops.aten
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_COPIES = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
_WITHOUT_CPU_KERNEL = {
    "convolution",
    "convolution_backward",
    "copy_",
    "_to_copy",
    "native_layer_norm",
}
_libraries = []  # their kernels last as long as they do
_postponed_errors = []


class State:
    """What a test may set and read."""

    has_float64 = False  # True as on CUDA
    limit = math.inf  # bytes
    used = 0
    refusals = 0  # for lack of memory
    watch = None  # called with every operation and its arguments
    generator = torch.Generator()


def install():
    class Module(backend_registration._DummyBackendModule):
        def get_amp_supported_dtype(self):
            return [torch.bfloat16]

        def manual_seed_all(self, seed):
            State.generator.manual_seed(seed)

        def get_rng_state(self, device=None):
            return State.generator.get_state()

        def set_rng_state(self, state, device=None):
            State.generator.set_state(state)

    backend_registration._setup_privateuseone_for_python_backend(NAME, Module())
    torch.autograd._engine_run_backward = partial(_backward, torch.autograd._engine_run_backward)
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: _clone_storage(clone, storage)
    kernels, everywhere = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for name in _operation_names():
        base, _, overload = name.partition(".")
        operation = getattr(getattr(aten, base), overload or "default")
        kernels.impl(name, partial(_run_on_host, operation), "PrivateUse1")
    everywhere.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _libraries.extend([kernels, everywhere])


def _operation_names():
    """Those that a backend must implement."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        if space != "aten" or not (name in _WITHOUT_CPU_KERNEL or has_kernel(full_name, "CPU")):
            continue
        if name == "native_group_norm" or not has_kernel(full_name, "CompositeImplicitAutograd"):
            yield name


def _is_on_device(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def _is_in_backward():
    return torch._C._current_graph_task_id() != -1


def _refuse(error):
    """An exception inside a backward pass would abort the process, so it waits for its end."""
    if not _is_in_backward():
        raise error
    _postponed_errors.append(error)


def _backward(run, *args, **kwargs):
    result = run(*args, **kwargs)
    if _postponed_errors and not _is_in_backward():
        del _postponed_errors[1:]
        raise _postponed_errors.pop()
    return result


def _clone_storage(clone, storage):
    """For deepcopy: the device has no allocator of its own."""
    if storage.device.type != NAME:
        return clone(storage)
    host = torch.empty(0, dtype=torch.uint8).set_(storage.host.clone())
    return _Transfer([]).to_device(host).untyped_storage()


def _allocate(memory):
    size = memory.nbytes()
    if State.used + size > State.limit:
        State.refusals += 1
        _refuse(RuntimeError("pretend backend out of memory"))  # as plain as that of MPS
    device = torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, size)
    storage.host = memory
    State.used += size
    weakref.finalize(memory, _free, size)
    return storage


def _free(size):
    State.used -= size


def _view(tensor):
    return tensor.shape, tensor.stride(), tensor.data_ptr()


class _Transfer:
    """Shows one operation's arguments to the host, and its results to the device."""

    def __init__(self, given):
        self.given = given
        self.storages = {}  # the device's, by the host memory behind them
        self.pairs = {}  # a device tensor and its host tensor, by the latter's id

    def to_host(self, value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if torch.is_storage(value):
            return self._memory_of(getattr(value, "_untyped_storage", value))
        if not _is_on_device(value):
            return value
        memory = self._memory_of(value.untyped_storage())
        host = torch.empty(0, dtype=value.dtype, device="cpu")
        host.set_(memory, value.storage_offset(), value.shape, value.stride())
        self.pairs[id(host)] = value, host
        return host

    def to_device(self, host):
        if not isinstance(host, Tensor) or any(host is tensor for tensor in self.given):
            return host
        if id(host) in self.pairs:
            return self.pairs[id(host)][0]
        if host.dtype == torch.float64 and not State.has_float64:
            _refuse(TypeError("Cannot convert a MPS Tensor to float64 dtype"))
        return self._point(torch._C._acc.create_empty_tensor((0,), host.dtype), host)

    def follow_resizing(self):
        for tensor, host in self.pairs.values():
            if _view(tensor) != _view(host):
                self._point(tensor, host)

    def _memory_of(self, storage):
        self.storages[storage.host._cdata, storage.host.data_ptr()] = storage
        return storage.host

    def _point(self, tensor, host):
        """Let a device tensor show the memory of `host`."""
        memory = host.untyped_storage()
        key = memory._cdata, memory.data_ptr()
        if key not in self.storages:
            self.storages[key] = _allocate(memory)
        place = self.storages[key], host.storage_offset(), host.shape, host.stride()
        aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, tensor, *place)
        return tensor


def _require_one_device(operation, args, given):
    strangers = [tensor for tensor in given if not _is_on_device(tensor) and tensor.ndim]
    if operation.overloadpacket in _INDEXING:  # indices may stay on the CPU
        strangers = [x for x in strangers if not any(x is index for index in args[1])]
    if strangers and operation.overloadpacket not in _COPIES:
        _refuse(RuntimeError(f"Expected all tensors to be on the same device, in {operation}"))


def _run_on_host(operation, /, *args, **kwargs):
    schema = operation._schema
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    _require_one_device(operation, args, given)
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    if any(argument.name == "generator" for argument in schema.arguments):
        kwargs["generator"] = State.generator
    if State.watch:
        State.watch(operation, args)
    # Python numbers that torch had wrapped as tensors arrive unwrapped, and need another overload.
    has_numbers = any(
        isinstance(value, int | float) and str(argument.type) == "Tensor"
        for argument, value in zip(schema.arguments, args, strict=False)
    )
    run = operation.overloadpacket if has_numbers else operation
    transfer = _Transfer(given)
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        result = run(*tree_map(transfer.to_host, args), **tree_map(transfer.to_host, kwargs))
        if schema.is_mutable:
            transfer.follow_resizing()
        destination = kwargs.get("device")
        if destination is not None and destination.type != NAME:
            return result
        return tree_map(transfer.to_device, result)
