"""CaBRNet's checkpoint folders. The modules that their YAML names are never imported."""

import warnings
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms

from pcx.casebased.checkpoint import load_weights, prefixed, section
from pcx.casebased.files.originals import prototype_state
from pcx.casebased.files.pickles import read_pickle
from pcx.casebased.files.trees import tree_state
from pcx.casebased.model import CaseBasedModel
from pcx.casebased.models.catalogue import build_model
from pcx.casebased.parts.backbone import Backbone
from pcx.casebased.parts.similarity import Activation, Cosine, Rounding
from pcx.data.preprocessing import Preprocessing, as_preprocessing
from pcx.errors import StoreError
from pcx.support.settings import read_yaml

ARCHITECTURE = "model_arch.yml"

# Each similarity's activation, stability factor and arithmetic.
_SIMILARITIES: dict[str, tuple[Activation, float, Rounding | None]] = {
    "ProtoPNetSimilarity": ("log", 1e-4, "cdist"),
    "ProtoTreeSimilarity": ("exp", 1e-14, "cdist"),
    "LegacyProtoPNetSimilarity": ("log", 1e-4, "protopnet"),
    "LegacyProtoTreeSimilarity": ("exp", 1e-14, "prototree"),
    "CosineSimilarity": ("linear", 1e-8, None),
}
_TRANSFORMS = ("Resize", "CenterCrop", "ToTensor", "Normalize", "Grayscale")


def load(folder: Path) -> CaseBasedModel:
    """Rebuild the model that one of CaBRNet's checkpoint folders holds."""
    config = read_yaml(folder / ARCHITECTURE)
    state = read_pickle(folder / "model_state.pth")
    name = config["top_arch"]["name"]
    params = config["classifier"]["params"]
    if name not in _HEADS:
        raise StoreError(f"{folder} holds a {name}. pcx imports CaBRNet's {', '.join(_HEADS)}.")
    backbone, add_on, weights = _extractor(config["extractor"], state, folder)
    settings, head = _HEADS[name](section(state, "classifier"), params, state)
    model = build_model(name, backbone, n_classes=params["num_classes"], add_on=add_on, **settings)
    if name == "PIPNet":
        head["similarity.prototypes"] = model.similarity.prototypes
    else:
        head |= prototype_state(state["classifier.prototypes"])
        _set_similarity(model, config.get("similarity") or {"name": f"Legacy{name}Similarity"})
    load_weights(model, weights | head)
    return model


def _extractor(config: Any, state: Any, folder: Path) -> tuple[Backbone, list[Any], dict[str, Any]]:
    network = config["backbone"]
    pipelines = [value for key, value in config.items() if key != "backbone"]
    if network.get("layer"):
        pipelines = [{"source_layer": network["layer"], "add_on": config.get("add_on")}]
    divider = network.get("postprocess", {}).get("stride_divider", {"ratio": 2})
    unusual = set(network.get("params") or {}) - {"num_classes", "stochastic_depth_prob", "dropout"}
    if len(pipelines) != 1 or divider["ratio"] != 2 or unusual or "onnx" in network["arch"]:
        raise StoreError(
            f"{folder} has an ONNX backbone, backbone params, several pipelines or a stride ratio "
            "other than 2. pcx imports one pipeline on a plain torchvision backbone."
        )
    backbone = Backbone(
        network["arch"].lower(),
        pipelines[0]["source_layer"],
        pretrained=False,
        keep_resolution_above=divider.get("min_channels"),
    )
    backbone.preprocessing = _preprocessing(folder / "dataset.yml")
    weights = _renamed(state, "extractor.convnet", "extractor.backbone.network")
    layers = {k: v for k, v in (pipelines[0].get("add_on") or {}).items() if k != "init_mode"}
    for number, name in enumerate(layers):
        weights |= _renamed(state, f"extractor.add_on.{name}", f"extractor.add_on.{number}")
    add_on = [{**(layer.get("params") or {}), "type": layer["type"]} for layer in layers.values()]
    return backbone, add_on, weights


def _renamed(state: Any, old: str, new: str) -> dict[str, Tensor]:
    return prefixed(section(state, old), new)


def _set_similarity(model: CaseBasedModel, config: Any) -> None:
    if config["name"] not in _SIMILARITIES:
        raise StoreError(f"pcx imports {', '.join(_SIMILARITIES)}, but not {config['name']}.")
    activation, epsilon, rounding = _SIMILARITIES[config["name"]]
    params = config.get("params") or {}
    if rounding is None:
        model.similarity = Cosine(model.similarity.prototypes.detach())
    model.similarity.activation = activation
    model.similarity.epsilon = float(params.get("stability_factor", epsilon))
    model.similarity.rounding = rounding
    if model.settings.get("log_probabilities", False) != params.get("log_probabilities", False):
        raise StoreError(
            "Only one of classifier and similarity has log_probabilities set, so CaBRNet mixes "
            "probabilities with their logarithms. Set it in the params of both, or of neither."
        )


def _protopnet(head: Any, params: Any, state: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    weights = {"head.own": head["proto_class_map"] > 0, "head.weight": head["last_layer.weight"]}
    return {"prototypes_per_class": 1}, weights


def _prototree(head: Any, params: Any, state: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    def read(named: tuple[Any, str]) -> Any:
        node, key = named
        if node["module"] == "LeafNode":
            return head[f"{key}._relative_distribution"]
        keys = (f"{key}.{node['node_id']}_child_{side}" for side in ("nsim", "sim"))
        return node["proto_idxs"][0], *zip(node["children"], keys, strict=True)

    settings = {"depth": 1, "log_probabilities": bool(params.get("log_probabilities"))}
    return settings, tree_state((state["_extra_state"], "tree"), read)


def _protopool(head: Any, params: Any, state: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    choice = head["proto_slot_map"]
    if params.get("compatibility_mode"):
        choice = choice.softmax(1)
    is_hard = bool(((choice == 0) | (choice == 1)).all() and (choice.sum(1) == 1).all())
    if not is_hard:
        warnings.warn(
            "This ProtoPool's slots still mix several prototypes. It gives CaBRNet's outputs, but "
            "can be explained only after model.harden().",
            stacklevel=5,
        )
    weights = {
        "own": head["slot_class_map"] > 0,
        "weight": head["last_layer.weight"],
        "choice": choice,
    }
    settings = {"prototypes": choice.shape[1], "slots": choice.shape[2], "mixed": not is_hard}
    return settings, prefixed(weights, "head")


def _pipnet(head: Any, params: Any, state: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    weights = _renamed(head, "last_layer", "head")
    weights["head.own"] = torch.empty(0, params["num_classes"], dtype=torch.bool)
    return {"threshold": 0.0, "bias": "head.bias" in weights}, weights


_HEADS = {
    "ProtoPNet": _protopnet,
    "ProtoTree": _prototree,
    "ProtoPool": _protopool,
    "PIPNet": _pipnet,
}


def _preprocessing(path: Path) -> Preprocessing | None:
    """That of the test set, if it is the usual resize, crop and normalise."""
    test = (read_yaml(path) if path.is_file() else {}).get("test_set") or {}
    steps = _steps(test.get("params", {}).get("transform") or [])
    if not steps or not all(step["type"] in _TRANSFORMS and "module" not in step for step in steps):
        return None
    built = [getattr(transforms, step["type"])(**step.get("params", {})) for step in steps]
    for step in built:
        sides = torch.tensor(getattr(step, "size", 1)).flatten().tolist()
        Preprocessing(size=max(sides))  # refuses a size that would exhaust the memory
    # The steps that work on pictures must come before those that work on tensors.
    built.sort(key=lambda step: isinstance(step, transforms.ToTensor | transforms.Normalize))
    probe = Image.radial_gradient("L").convert("RGB").crop((0, 0, 250, 190))
    return as_preprocessing(transforms.Compose(built), probe)


def _steps(config: Any) -> list[Any]:
    """Flatten a nested description of transforms."""
    if isinstance(config, dict) and "type" in config:
        return _steps(config["transforms"]) if config["type"] == "Compose" else [config]
    items = config.values() if isinstance(config, dict) else config
    return [step for item in items for step in _steps(item)]
