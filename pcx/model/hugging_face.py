"""Models of transformers by name, each with the head that it was trained with."""

import importlib.util
from typing import Any

from torch import nn

from pcx.data.tokens import Tokenizer
from pcx.errors import ModelError
from pcx.model.checkpoints import Checkpoint
from pcx.model.heads import classifier_for, other_head_size
from pcx.model.hub import safe_hub_options
from pcx.model.processors import from_image_processor
from pcx.model.sentences import SentenceEncoder, mean_pooling_of
from pcx.model.towers import TWO_TOWERS, ImageTower

# How the names of transformers' classes end, and those of the `AutoModel...` that load them.
DENSE_HEADS = ("ForObjectDetection", "ForSemanticSegmentation")
_BACKBONES = ("Model", "Backbone", "ForPreTraining", "ForMaskedImageModeling")
_POOLER = {"pooler.dense.weight", "pooler.dense.bias"}
_UNUSED_IN_INFERENCE = ("num_batches_tracked", "mask_token")


def from_hugging_face(name: str, checkpoint: Checkpoint | None) -> nn.Module:
    """Build a model that the checkpoint, if there is one, can be loaded into."""
    if importlib.util.find_spec("transformers") is None:
        raise ModelError(f"{name} needs the package transformers. Install it with pip.")
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if hasattr(config, "vocab_size") and not hasattr(config, "image_size"):
        return _for_text(name, config, checkpoint)
    head = _head_of(name, config, checkpoint)
    model: Any
    if head in DENSE_HEADS:
        model = _detector_or_segmenter(name, head, checkpoint)
    elif head:
        model = _classifier(name, head, checkpoint)
    else:
        model = _backbone(name, checkpoint)
    if head and checkpoint is None:
        names = labels_in(config) if head in DENSE_HEADS else _short_labels(config)
        model.class_names = names
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    model.preprocessing = from_image_processor(processor, may_crop=head not in DENSE_HEADS)
    return model


def labels_in(config: Any) -> list[str] | None:
    """List the names in a configuration's `id2label`, unless they are placeholders."""
    labels = getattr(config, "id2label", None)
    if not labels or labels.get(0) == "LABEL_0":
        return None
    return [labels.get(number, str(number)) for number in range(len(labels))]


def _short_labels(config: Any) -> list[str]:
    return [text.split(",")[0] for _, text in sorted(config.id2label.items())]


def _head_of(name: str, config: Any, checkpoint: Checkpoint | None) -> str:
    """Name the model's head, or give "" for none. Fine-tuned weights may have added one."""
    architecture = (config.architectures or ["ForImageClassification"])[0]
    for head in DENSE_HEADS:
        if architecture.endswith(head):
            return head
    parts = {part for key in (checkpoint.largest if checkpoint else ()) for part in key.split(".")}
    if "decode_head" in parts:
        return "ForSemanticSegmentation"
    if "Classification" in architecture or parts & {"classifier", "cls_classifier"}:
        return "ForImageClassification"
    if architecture.endswith(_BACKBONES):
        return ""
    raise ModelError(
        f"{name} is a {architecture}. By name, pcx loads classifiers, object detectors, semantic "
        "segmenters, backbones, CLIP and SigLIP. Build others in FILE.py:FUNCTION."
    )


def _for_text(name: str, config: Any, checkpoint: Checkpoint | None) -> nn.Module:
    import transformers

    model: Any
    longest = None
    if checkpoint or any("Classification" in x for x in config.architectures or ()):
        model = _classifier(name, "ForSequenceClassification", checkpoint)
    elif pooling := mean_pooling_of(name):
        is_normalised, longest = pooling
        text_model, missing = _load(name, "")
        _require_trained(name, missing - _POOLER)
        if hasattr(text_model, "pooler"):
            text_model.pooler = None  # nothing reads it
        model = SentenceEncoder(text_model, is_normalised)
    else:
        raise ModelError(
            f"{name} has no trained classifier, and is no sentence encoder with mean pooling. "
            "Pass its fine-tuned weights, or build it in FILE.py:FUNCTION."
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    tokenizer.model_max_length = longest or tokenizer.model_max_length
    model.preprocessing = Tokenizer(tokenizer)
    return model


def _classifier(name: str, head: str, checkpoint: Checkpoint | None) -> nn.Module:
    if checkpoint is None:
        return _trained(name, head)
    return classifier_for(checkpoint, lambda x: _load(name, head, x.get("num_classes"))[0])


def _detector_or_segmenter(name: str, head: str, checkpoint: Checkpoint | None) -> nn.Module:
    if checkpoint is None:
        return _trained(name, head)
    model, _ = _load(name, head)
    if sizes := other_head_size(model, checkpoint):
        # Some heads have one more output, for no object.
        model, _ = _load(name, head, model.config.num_labels + sizes[1] - sizes[0])
    return model


def _backbone(name: str, checkpoint: Checkpoint | None) -> nn.Module:
    model, missing = _load(name, "")
    if checkpoint is None:
        _require_trained(name, missing - _POOLER)
        has_pooler = not _POOLER & missing
    else:
        has_pooler = any(key.endswith("pooler.dense.weight") for key in checkpoint.largest)
    if not has_pooler and hasattr(getattr(model, "pooler", None), "dense"):
        # ViT would pass its class token through a random layer.
        model.pooler.dense = model.pooler.activation = nn.Identity()
    if model.config.model_type in TWO_TOWERS:
        tower = ImageTower(model)
        if checkpoint is None:  # tuned weights need not match the hub's text tower
            tower.text_tower = ("transformers", name)
        return tower
    if hasattr(model.config, "text_config"):
        raise ModelError(
            f"{name} is a {model.config.model_type} model. Of those with two towers, pcx loads "
            "CLIP and SigLIP. Build a module that embeds images in FILE.py:FUNCTION."
        )
    return model


def _trained(name: str, head: str) -> nn.Module:
    model, missing = _load(name, head)
    _require_trained(name, missing)
    return model


def _require_trained(name: str, missing: set[str]) -> None:
    random = sorted(key for key in missing if not key.endswith(_UNUSED_IN_INFERENCE))
    if random:
        raise ModelError(
            f"{name} has no weights for {len(random)} of its tensors, such as {random[0]}, which "
            "would be random. Pass its fine-tuned weights."
        )


def _load(name: str, head: str, n_classes: int | None = None) -> tuple[Any, set[str]]:
    """Give the model, and the keys for which the repository has no weights."""
    import transformers

    resized = {"num_labels": n_classes, "ignore_mismatched_sizes": True} if n_classes else {}
    with safe_hub_options() as options:
        model, report = getattr(transformers, f"AutoModel{head}").from_pretrained(
            name, output_loading_info=True, **options, **resized
        )
    return model, set(report["missing_keys"])
