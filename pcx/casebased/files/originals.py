"""The pickled modules of the original ProtoPNet and ProtoTree, rebuilt from their records."""

from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor

from pcx.casebased.checkpoint import load_weights, prefixed
from pcx.casebased.files.pickles import Record
from pcx.casebased.files.trees import tree_state
from pcx.casebased.model import CaseBasedModel
from pcx.casebased.models.protopnet import ProtoPNet
from pcx.casebased.models.prototree import ProtoTree
from pcx.casebased.parts.backbone import Backbone
from pcx.casebased.parts.layers import ARGUMENTS
from pcx.data.preprocessing import Preprocessing
from pcx.errors import StoreError

_CONTAINERS = {"BasicBlock": "Residual", "Bottleneck": "Residual", "_DenseLayer": "Dense"}
_RESNET = ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4")
_MAX_LAYERS = 10_000


def convert(record: Any, path: Path) -> CaseBasedModel:
    """Rebuild the model from what `read_pickle` found in the file `path`."""
    if isinstance(record, Mapping):
        raise StoreError(f"{path} holds weights alone. {_what_is_missing(record)}")
    kind = record.kind if isinstance(record, Record) else None
    if kind == "DataParallel":
        return convert(record._modules["module"], path)
    if kind not in ("PPNet", "ProtoTree"):
        raise StoreError(f"{path} holds neither a ProtoPNet nor a ProtoTree. Check the path.")
    return _protopnet(record) if kind == "PPNet" else _prototree(record)


def _what_is_missing(state: Mapping[Any, Any]) -> str:
    if any(str(key).startswith("_root.") for key in state):
        return (
            "A ProtoTree's map from nodes to prototypes is not among them, and differs from run "
            "to run. Load model.pth or tree.pkl from the same folder, which have it."
        )
    if "classifier.prototypes" in state:
        return "CaBRNet describes the model in model_arch.yml. Load the folder that has both."
    return "Load the file with the whole module, such as ProtoPNet's 10_18push0.7822.pth."


def _protopnet(record: Any) -> CaseBasedModel:
    parts = record._modules
    size = getattr(record, "img_size", 224)
    backbone, add_on, state = _extractor(parts["features"], parts["add_on_layers"], size)
    identity = record.prototype_class_identity
    activation = vars(record).get("prototype_activation_function", "log")
    model = ProtoPNet(
        backbone, identity.shape[1], add_on=add_on, prototypes_per_class=1, activation=activation
    )
    model.similarity.epsilon = float(getattr(record, "epsilon", 1e-4))
    model.similarity.rounding = "protopnet"
    head = {"head.own": identity > 0, "head.weight": parts["last_layer"]._parameters["weight"]}
    load_weights(model, state | head | prototype_state(record._parameters["prototype_vectors"]))
    return model


def _prototree(record: Any) -> CaseBasedModel:
    parts = record._modules
    backbone, add_on, state = _extractor(parts["_net"], parts["_add_on"], 224)

    def read(node: Any) -> tuple[int, Any, Any] | Tensor:
        if node.kind == "Branch":
            return record._out_map[node], node._modules["l"], node._modules["r"]
        counts = node._parameters["_dist_params"]
        flag = "_kontschieder_normalization"
        by_sum = getattr(node, flag, getattr(record, flag, False))
        return counts.clamp_min(1e-30).log() if by_sum else counts

    head = tree_state(parts["_root"], read)
    logs = bool(getattr(record, "_log_probabilities", False))
    classes = head["head.leaves"].shape[1]
    model = ProtoTree(backbone, classes, add_on=add_on, depth=1, log_probabilities=logs)
    model.similarity.rounding = "prototree"
    vectors = parts["prototype_layer"]._parameters["prototype_vectors"]
    load_weights(model, state | head | prototype_state(vectors))
    return model


def prototype_state(vectors: Tensor) -> dict[str, Tensor]:
    """Turn other tools' prototypes `(prototypes, channels, 1, 1)` into a state dict's entry."""
    if vectors.shape[2:] != (1, 1):
        raise StoreError(
            f"Prototypes of {tuple(vectors.shape[2:])} cells cannot be imported; 1 x 1 can."
        )
    return {"similarity.prototypes": vectors[:, :, 0, 0]}


def _extractor(network: Any, add_on: Any, size: int) -> tuple[Backbone, list[Any], dict[str, Any]]:
    state: dict[str, Tensor] = {}
    spec = _describe(network, "extractor.backbone.network", state, count())
    layers = add_on._modules.values() if add_on.kind == "Sequential" else [add_on]
    specs = [_describe(x, f"extractor.add_on.{i}", state, count()) for i, x in enumerate(layers)]
    return Backbone(spec, preprocessing=Preprocessing((size, size), (size, size))), specs, state


def _describe(
    record: Any, name: str, state: dict[str, Tensor], seen: Iterator[int]
) -> dict[str, Any]:
    """A module's description. Its tensors are added to `state`."""
    if next(seen) > _MAX_LAYERS:
        raise ValueError(f"it has over {_MAX_LAYERS:,} layers")
    if record.kind in ARGUMENTS or record.kind == "Linear":
        tensors = {k: v for k, v in (record._parameters | record._buffers).items() if v is not None}
        state.update(prefixed(tensors, name))
        known = ARGUMENTS.get(record.kind, "").split()
        spec = {key: value for key, value in vars(record).items() if key in known}
        if record.kind == "Conv2d":
            spec["bias"] = "bias" in tensors
        return {"type": record.kind, **spec}
    children = {key: child for key, child in record._modules.items() if child is not None}
    if record.kind == "ResNet_features":
        children = {key: children[key] for key in _RESNET if key in children}
    layers = {k: _describe(child, f"{name}.{k}", state, seen) for k, child in children.items()}
    return {"type": _CONTAINERS.get(record.kind, "Sequential"), "layers": layers}
