"""Reading pickles without running them: nothing that a file names is imported or called."""

import io
import pickle
import types
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor

StandIn = Callable[[str, str], type]  # from a module and a name to an inert class


class Refused(Exception):
    """A pickle names something that is not wanted in it."""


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
}


class _Unpickler(pickle.Unpickler):
    persistent_load: Any
    stand_in: StandIn

    def find_class(self, module: str, name: str) -> Any:
        # Each answer is a new object, since a pickle may set attributes on what it is given.
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict  # immutable, being built in
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: unpickle(data, self.stand_in)
        if function := _FUNCTIONS.get((module, name)):
            return lambda *arguments: function(*arguments)
        return self.stand_in(module, name)

    def load(self) -> Any:
        # torch would compare the source code in an old file with ours, and may write a patch.
        by_torch = getattr(self, "persistent_load", None)
        if by_torch is not None:
            self.persistent_load = lambda key: key[1] if key[0] == "module" else by_torch(key)
        return super().load()


def unpickle(data: bytes, stand_in: StandIn) -> Any:
    """Read a file of `torch.save`, in its zip or its older format, or a plain pickle.

    Tensors and plain values are rebuilt. For anything else, `stand_in` gives a class or refuses.
    """
    unpickler = type("Unpickler", (_Unpickler,), {"stand_in": staticmethod(stand_in)})

    def load(file: IO[bytes], **options: Any) -> Any:
        return unpickler(file, **options).load()

    if data.startswith(b"PK\x03\x04"):
        names = zipfile.ZipFile(io.BytesIO(data)).namelist()
        if any("constants.pkl" in name for name in names):
            raise Refused("TorchScript code")
    else:
        first = load(io.BytesIO(data))
        if not (isinstance(first, int) and first == torch.serialization.MAGIC_NUMBER):
            return first
    restricted = types.SimpleNamespace(__name__="pcx", Unpickler=unpickler, load=load)
    return torch.load(io.BytesIO(data), "cpu", pickle_module=restricted, weights_only=False)
