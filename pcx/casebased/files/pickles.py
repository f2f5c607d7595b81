"""Reading pickles without running them: every class becomes an inert record of its attributes."""

from pathlib import Path
from typing import Any

from pcx.casebased.parts.layers import ARGUMENTS
from pcx.errors import StoreError
from pcx.support.pickles import Refused, unpickle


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


def _record(module: str, name: str) -> type:
    is_layer = module.startswith("torch.nn.modules.") and name in _TORCH_LAYERS
    if is_layer or name in _RECORDS.get(module, ()):
        return type("Record", (Record,), {"kind": name})
    raise Refused(f"{module}.{name}")


def read_pickle(path: Path) -> Any:
    """Read a pickle as tensors, plain values and `Record`s. Anything else in it is refused."""
    try:
        return unpickle(path.read_bytes(), _record)
    except Refused as refused:
        raise StoreError(
            f"{path} names {refused}, which is not on the list of what a ProtoPNet or ProtoTree "
            "file may hold. Loading it could run code, so pcx refuses it. Use a file as the "
            "original code wrote it."
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        raise StoreError(
            f"{path} is not a checkpoint, or is damaged or cut short ({error!s:.200}). Restore it."
        ) from error
