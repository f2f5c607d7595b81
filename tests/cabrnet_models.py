"""CaBRNet's own models, built from its configuration format. Tests and benchmarks share them."""

import copy

import torch
from cabrnet.archs.generic.model import CaBRNet
from cabrnet.core.utils.save import save_checkpoint
from loguru import logger

logger.remove()


def _conv(channels, bias=True):
    return {"type": "Conv2d", "params": {"out_channels": channels, "kernel_size": 1, "bias": bias}}


def architecture(name, classes, layer="layer4", weights="None", similarity=None, **head):
    """The published layout of ProtoPNet, ProtoTree, ProtoPool or PIPNet, on a ResNet-18."""
    squash = {"sigmoid": {"type": "Sigmoid"}}
    add_on, params = {
        "ProtoPNet": (
            {"init_mode": "PROTOPNET", "a": _conv(128), "relu": {"type": "ReLU"}, "b": _conv(128)},
            {"num_proto_per_class": 10, "proto_init_mode": "UNIFORM"},
        ),
        "ProtoTree": ({"init_mode": "XAVIER", "a": _conv(256, False)}, {"depth": 9}),
        "ProtoPool": (
            {"init_mode": "PROTOPNET", "a": _conv(256)},
            {"num_prototypes": 202, "num_slots_per_class": 10},
        ),
        "PIPNet": (None, {}),
    }[name]
    extractor = {"backbone": {"arch": "resnet18", "layer": layer, "weights": str(weights)}}
    module = f"cabrnet.archs.{name.lower()}"
    default = "ProtoTreeSimilarity" if name == "ProtoTree" else "ProtoPNetSimilarity"
    return {
        "top_arch": {"module": f"{module}.model", "name": name},
        "extractor": extractor | ({"add_on": add_on | squash} if add_on else {}),
        "similarity": similarity or {"name": default},
        "classifier": {
            "module": f"{module}.decision",
            "name": f"{name}Classifier",
            "params": {"num_classes": classes, **params, **head},
        },
    }


def build(config, seed=0):
    torch.manual_seed(seed)
    return CaBRNet.build_from_config(copy.deepcopy(config), seed=seed).eval()


def save(model, config, folder, size=224):
    transform = {
        "resize": {"type": "Resize", "params": {"size": size}},
        "crop": {"type": "CenterCrop", "params": {"size": size}},
        "tensor": {"type": "ToTensor"},
        "normalise": {
            "type": "Normalize",
            "params": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
        },
    }
    dataset = {"test_set": {"params": {"transform": transform}}}
    save_checkpoint(str(folder), model, config, None, None, dataset, None, 0, 0, "cpu")
    return folder
