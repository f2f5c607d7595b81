"""Telling a model that returns embeddings from one that returns logits."""

from typing import Any

import torch
from torch import Tensor, nn

from pcx.model.loading import class_names_in
from pcx.model.sentences import SentenceEncoder
from pcx.model.timm_models import is_clip_tower
from pcx.model.towers import ImageTower

_EMBEDDING_KEYS = {"pooler_output", "image_embeds", "text_embeds", "sentence_embedding"}
_EMBEDDING_KEYS |= {"embedding", "embeddings", "image_features", "x_norm_clstoken"}
_LOGIT_KEYS = {"logit", "logits", "logits_per_image", "scores", "probabilities", "probs"}
_HEAD_NAMES = ("fc", "classifier", "head", "heads")
_USUAL_WIDTHS = {128, 192, 256, 384, 512, 640, 768, 1024, 1152, 1280, 1536, 2048, 4096}
_ACTIVATIONS = (nn.ReLU, nn.Hardswish)
_NARROWEST = 8  # fewer values may have unit length by chance


def is_headless(model: nn.Module, output_key: object, outputs: Tensor) -> bool | None:
    """Say whether `outputs`, of shape (samples, width), are embeddings. None means perhaps."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)
    outputs = outputs.detach().flatten(1).cpu().double()
    width = outputs.shape[1]
    if output_key in _EMBEDDING_KEYS:
        return True
    if output_key in _LOGIT_KEYS or _are_probabilities(outputs):
        return False
    if _is_encoder(model, width) or _has_lost_its_head(model, width):
        return True
    if len(class_names_in(model) or ()) == width:
        return False
    lengths = outputs.norm(dim=1)
    if width >= _NARROWEST and torch.allclose(lengths, torch.ones_like(lengths), atol=1e-4):
        return True
    if width in _USUAL_WIDTHS and not _declares_classes(model, width):
        return None
    return False


def _are_probabilities(outputs: Tensor) -> bool:
    """A confident softmax has unit length too."""
    return any(
        bool((values >= 0).all() and ((values.sum(1) - 1).abs() < 1e-3).all())
        for values in (outputs, outputs.exp())
    )


def _library_of(model: nn.Module) -> str:
    return type(model).__module__.partition(".")[0]


def _is_encoder(model: nn.Module, width: int) -> bool:
    if isinstance(model, ImageTower | SentenceEncoder) or _library_of(model) == "open_clip":
        return True
    config = getattr(model, "pretrained_cfg", None)
    return isinstance(config, dict) and is_clip_tower(config) and width == config["num_classes"]


def _has_lost_its_head(model: Any, width: int) -> bool:
    """Only a library's own classes count: in the user's, any layer may classify."""
    if _library_of(model) == "timm" and hasattr(model, "get_classifier"):
        if getattr(model, "num_classes", None) == 0 and width == model.num_features:
            return True  # the width shows that no head was added later
        try:
            found = model.get_classifier()
        except AttributeError:  # the module around the classifier was replaced
            found = getattr(model, "head", None)
        heads = list(found) if isinstance(found, tuple) else [found]  # DeiT has two
    elif _library_of(model) == "torchvision":
        heads = [getattr(model, name) for name in _HEAD_NAMES if hasattr(model, name)]
    else:
        return False
    return bool(heads) and all(_is_empty(head, width) for head in heads)


def _is_empty(head: object, width: int) -> bool:
    """VGG keeps hidden layers in its head. Unlike logits, they end in an activation."""
    if not isinstance(head, nn.Sequential):
        return isinstance(head, nn.Identity)
    if len(head) and not _is_empty(head[-1], width):
        return False
    layers = [layer for layer in head if not isinstance(layer, nn.Identity | nn.Dropout)]
    has_weights = any(isinstance(layer, nn.Linear | nn.Conv2d) for layer in head.modules())
    return not has_weights or (width in _USUAL_WIDTHS and isinstance(layers[-1], _ACTIVATIONS))


def _declares_classes(model: nn.Module, width: int) -> bool:
    names = ("num_classes", "n_classes", "num_labels")
    counts = [getattr(model, name, None) for name in names]
    return any(isinstance(count, int) and count == width for count in counts)
