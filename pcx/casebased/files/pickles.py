"""Reading pickles without running them: every class becomes an inert record of its attributes."""

import io
import pickle
import types
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from pcx.casebased.parts.layers import ARGUMENTS
from pcx.errors import StoreError


class Record:
    """Stands in for an object. `kind` is the name of its class."""

    kind = ""

    def __init__(self, *arguments: Any) -> None:
        pass


_BACKBONES = {
    "resnet_features": {"ResNet_features", "BasicBlock", "Bottleneck"},
    "vgg_features": {"VGG_features"},
    "densenet_features": {"DenseNet_features", "_DenseBlock", "_DenseLayer", "_Transition"},
}
_RECORDS = {
    **_BACKBONES,
    **{f"features.{module}": names for module, names in _BACKBONES.items()},
    "torchvision.models.resnet": {"BasicBlock", "Bottleneck"},
    "model": {"PPNet"},
    "prototree.prototree": {"ProtoTree"},
    "prototree.branch": {"Branch"},
    "prototree.leaf": {"Leaf"},
    "util.l2conv": {"L2Conv2D"},
    "argparse": {"Namespace"},
    "torch": {"device"},
    "torch.nn.parallel.data_parallel": {"DataParallel"},
    "torch.nn.backends.thnn": {"_get_thnn_function_backend"},  # in every module before torch 1.3
}
_TORCH_LAYERS = {*ARGUMENTS, "Sequential", "Linear"}


def _tensor(storage: Any, offset: int, size: Any, stride: Any, *_: Any) -> Tensor:
    flat = torch.empty(0, dtype=storage.dtype).set_(storage._untyped_storage)
    tensor = flat.as_strided(size, stride, offset)
    if tensor.numel() > flat.numel():
        raise ValueError("a tensor claims more values than the file holds")
    return tensor


_FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {
    ("builtins", "set"): set,
    ("__builtin__", "set"): set,
    ("torch", "Size"): tuple,
    ("torch._utils", "_rebuild_tensor"): _tensor,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch.storage", "_load_from_bytes"): lambda data: _load(data),
}


class _Refused(Exception):
    pass


class _Unpickler(pickle.Unpickler):
    persistent_load: Any

    def find_class(self, module: str, name: str) -> Any:
        # Each answer is a new object, since a pickle may set attributes on what it is given.
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict  # immutable, being built in
        if function := _FUNCTIONS.get((module, name)):
            return lambda *arguments: function(*arguments)
        is_layer = module.startswith("torch.nn.modules.") and name in _TORCH_LAYERS
        if is_layer or name in _RECORDS.get(module, ()):
            return type("Record", (Record,), {"kind": name})
        raise _Refused(f"{module}.{name}")

    def load(self) -> Any:
        # torch would compare the source code in an old file with ours, and may write a patch.
        by_torch = getattr(self, "persistent_load", None)
        if by_torch is not None:
            self.persistent_load = lambda key: key[1] if key[0] == "module" else by_torch(key)
        return super().load()


def _load_one(file: IO[bytes], **options: Any) -> Any:
    return _Unpickler(file, **options).load()


def _load(data: bytes) -> Any:
    """A file of `torch.save`, in its zip or its older format, or a plain pickle."""
    if data.startswith(b"PK\x03\x04"):
        names = zipfile.ZipFile(io.BytesIO(data)).namelist()
        if any("constants.pkl" in name for name in names):
            raise _Refused("TorchScript code")
    else:
        first = _load_one(io.BytesIO(data))
        if not (isinstance(first, int) and first == torch.serialization.MAGIC_NUMBER):
            return first
    restricted = types.SimpleNamespace(__name__="pcx", Unpickler=_Unpickler, load=_load_one)
    return torch.load(io.BytesIO(data), "cpu", pickle_module=restricted, weights_only=False)


def read_pickle(path: Path) -> Any:
    """Read a pickle as tensors, plain values and `Record`s. Anything else in it is refused."""
    try:
        return _load(path.read_bytes())
    except _Refused as refused:
        raise StoreError(
            f"{path} names {refused}, which is not on the list of what a ProtoPNet or ProtoTree "
            "file may hold. Loading it could run code, so pcx refuses it. Use a file as the "
            "original code wrote it."
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        raise StoreError(
            f"{path} is not a checkpoint, or is damaged or cut short ({error!s:.200}). Restore it."
        ) from error
