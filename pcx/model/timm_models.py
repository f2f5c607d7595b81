"""timm's models by name, with the image towers of CLIP as they were trained."""

import warnings
from typing import Any

from torch import nn

from pcx.data.preprocessing import from_timm_config
from pcx.model.checkpoints import Checkpoint
from pcx.model.heads import classifier_for
from pcx.model.hub import open_clip_config
from pcx.model.towers import has_plain_text


def from_timm(name: str, checkpoint: Checkpoint | None, download: bool) -> nn.Module:
    """Build a model that the checkpoint, if there is one, can be loaded into."""
    return classifier_for(checkpoint, lambda classes: _build(name, classes, download))


def _build(name: str, classes: dict[str, int], download: bool) -> nn.Module:
    import timm.data

    known = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    config = known.to_dict() if known else {}
    if is_clip_tower(config) and set(classes.values()) <= {config["num_classes"]}:
        return _clip_tower(config, download, from_file=bool(classes))
    model = timm.create_model(name, pretrained=download, **classes)
    subset = timm.data.infer_imagenet_subset(model) if download else None
    if subset:
        descriptions = timm.data.ImageNetInfo(subset).label_descriptions()
        model.class_names = [text.split(",")[0] for text in descriptions]
    return model


def is_clip_tower(config: dict[str, Any]) -> bool:
    """Say whether timm's settings are those of a CLIP, whose "classes" are its embedding."""
    tag = config.get("tag") or ""
    is_tuned = not tag or "ft" in tag.split("_") or any(x in tag for x in ("in1k", "in12k"))
    is_clip = "clip" in f"{config.get('architecture')}_{tag}"
    return is_clip and not is_tuned and config.get("num_classes", 0) not in (0, 1000)


def _clip_tower(config: dict[str, Any], download: bool, from_file: bool) -> nn.Module:
    import timm

    name = f"{config['architecture']}.{config['tag']}"
    # Under the plain name, timm runs weights that were trained with QuickGELU with GELU.
    if "quickgelu" not in name and "quickgelu" in str(config.get("notes")):
        name = name.replace("_clip_", "_clip_quickgelu_")
        if from_file:
            warnings.warn(
                f"A weights file does not name its activation. pcx builds {name}, as CLIP was "
                "trained. If yours was tuned with GELU, build it in FILE.py:FUNCTION.",
                stacklevel=2,
            )
    repository = config.get("hf_hub_id")
    whole = open_clip_config(repository) if download and repository else None
    has_text = whole and whole["embed_dim"] == config["num_classes"] and has_plain_text(whole)
    # The file that also holds the text tower: one download, and both surely belong together.
    reads_whole = has_text and name.startswith("vit_")
    source = {"hf_hub_filename": "open_clip_pytorch_model.bin"} if reads_whole else None
    model = timm.create_model(name, pretrained=download, pretrained_cfg_overlay=source)
    # CLIP sees the whole shorter side, where timm's settings crop a tenth.
    model.preprocessing = from_timm_config(config | {"crop_pct": 1.0})
    if has_text:
        model.text_tower = ("open_clip", repository)
    return model
