"""torchvision's classifiers, detectors and segmenters by name."""

import warnings
from typing import Any

from torch import nn

from pcx.data.preprocessing import Preprocessing, preprocessing_of
from pcx.model.checkpoints import Checkpoint
from pcx.model.heads import classifier_for, other_head_size
from pcx.model.weights import weights_for
from pcx.support.limits import MAX_SIDE

# The last layers of the heads that only serve these networks' training.
_AUXILIARY_HEADS = {"inception_v3": ["AuxLogits.fc"], "googlenet": ["aux1.fc2", "aux2.fc2"]}
# With their COCO weights, torchvision leaves the epsilon out of these networks' BatchNorm.
_WITHOUT_EPSILON = [f"{kind}_resnet50_fpn" for kind in ("fasterrcnn", "maskrcnn", "retinanet")]


def from_torchvision(name: str, checkpoint: Checkpoint | None, download: bool) -> nn.Module:
    """Build a model that the checkpoint, if there is one, can be loaded into."""
    from torchvision import models

    name = name.lower()
    default = models.get_model_weights(name).DEFAULT
    preset, weights = default.transforms(), default if download else None
    model: Any
    if name in models.list_models(models.detection):
        model = _detector(name, weights, checkpoint)
        model.preprocessing = preprocessing_of(model)
    elif name in models.list_models(models.segmentation):
        model = _segmenter(name, weights, checkpoint)
        size, method = (preset.resize_size[0], MAX_SIDE), preset.interpolation.value
        model.preprocessing = Preprocessing(
            size, None, preset.mean, preset.std, method, crop_mode="whole"
        )
    else:
        model = classifier_for(checkpoint, lambda x: _classifier(name, weights, checkpoint, x))
        (side,) = preset.crop_size
        model.preprocessing = Preprocessing(
            (side, side), preset.resize_size[0], preset.mean, preset.std, preset.interpolation.value
        )
        if checkpoint and name in _AUXILIARY_HEADS and model.fc.out_features != 1000:
            warnings.warn(
                f"A weights file does not say whether {name} had transform_input. It is on, as in "
                "a network that was fine-tuned from torchvision's weights. If yours was trained "
                "from scratch, build it in FILE.py:FUNCTION.",
                stacklevel=4,
            )
    if download:
        model.class_names = default.meta["categories"]
    return model


def _classifier(
    name: str, weights: Any, checkpoint: Checkpoint | None, classes: dict[str, int]
) -> nn.Module:
    from torchvision.models import get_model

    if name not in _AUXILIARY_HEADS or weights is not None:
        return get_model(name, weights=weights, **classes)
    # torchvision transforms the input only if it loads the weights itself.
    model = get_model(name, transform_input=True, init_weights=not classes, **classes)
    if checkpoint is not None:
        _fit_auxiliary_heads(model, name, checkpoint)
    return model


def _fit_auxiliary_heads(model: Any, name: str, checkpoint: Checkpoint) -> None:
    """Remove the heads that the weights lack. The others may have kept ImageNet's classes."""
    state = weights_for(model, checkpoint).state
    for layer in _AUXILIARY_HEADS[name]:
        head, last = layer.split(".")
        weight = state.get(f"{layer}.weight")
        if weight is None:
            setattr(model, head, None)
            model.aux_logits = False
        else:
            setattr(getattr(model, head), last, nn.Linear(weight.shape[1], len(weight)))


def _detector(name: str, weights: Any, checkpoint: Checkpoint | None) -> nn.Module:
    from torchvision.models import get_model, get_model_weights

    model = get_model(name, weights=weights, weights_backbone=None)
    if checkpoint is None:
        return model
    if sizes := other_head_size(model, checkpoint):
        # A head has some outputs for each class: one for each anchor, or for each side of a box.
        classes = len(get_model_weights(name).DEFAULT.meta["categories"]) * sizes[1] // sizes[0]
        model = get_model(name, weights_backbone=None, num_classes=max(classes, 1))
    if name in _WITHOUT_EPSILON:
        _match_epsilon(model, name, checkpoint)
    return model


def _match_epsilon(model: nn.Module, name: str, checkpoint: Checkpoint) -> None:
    """Only a frozen BatchNorm, which counts no batches, can have come from COCO's weights."""
    state = weights_for(model, checkpoint).state
    variances = [value for key, value in state.items() if key.endswith("running_var")]
    is_frozen = not any(key.endswith("num_batches_tracked") for key in state)
    if is_frozen and all(variance.min() > 0 for variance in variances):
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eps = 1e-30  # torch refuses zero
        warnings.warn(
            f"A weights file does not say whether the BatchNorm of {name} had an epsilon. It has "
            "none, as in a network that was fine-tuned from torchvision's COCO weights. If yours "
            "started from a backbone alone, build it in FILE.py:FUNCTION.",
            stacklevel=6,
        )


def _segmenter(name: str, weights: Any, checkpoint: Checkpoint | None) -> nn.Module:
    from torchvision.models import get_model

    options: dict[str, Any] = {"weights": weights, "weights_backbone": None}
    if checkpoint is None:
        return get_model(name, **options)
    if any("aux_classifier." in key for key in checkpoint.largest):
        options["aux_loss"] = True

    def build(classes: dict[str, int]) -> nn.Module:
        model: Any = get_model(name, **options, **classes)
        # The head that only serves training may have kept its old classes.
        weight = weights_for(model, checkpoint).state.get("aux_classifier.4.weight")
        if weight is not None:
            model.aux_classifier[4] = nn.Conv2d(weight.shape[1], len(weight), 1)
        return model

    return classifier_for(checkpoint, build)
