"""torchvision's detectors, run up to their class logits. Their own code picks the detections."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from pcx.relevance.outputs import Candidates
from pcx.relevance.overrides import as_constants
from pcx.relevance.shrinking import IS_SMALL_PASS

_PACKAGE = "torchvision.models.detection."
_FAMILIES = ("retinanet", "fcos", "ssd", "generalized_rcnn")
_SMALL_SIDE = 320
_FEW_PROPOSALS = 24

Detections = dict[str, Tensor]


def _family(model: nn.Module) -> str:
    """Go by `forward`, since a subclass that has its own may do anything."""
    home = getattr(model.forward, "__module__", None) or ""
    return home.removeprefix(_PACKAGE) if home.startswith(_PACKAGE) else ""


def is_known(model: nn.Module) -> bool:
    return hasattr(model, "transform") and _family(model) in _FAMILIES


def candidates(model: Any, x: Tensor) -> Candidates:
    """Every anchor or proposal. Only the model's own detections have a confidence."""
    images, _ = _transform(model)(list(x))
    features = model.backbone(images.tensors)
    features = {"0": features} if isinstance(features, Tensor) else features
    stage = _two_stages if _family(model) == "generalized_rcnn" else _one_stage
    (boxes, logits, chances), detections = stage(model, images, features)
    with as_constants():
        assert chances is not None
        (height, width), size = x.shape[-2:], images.image_sizes[0]
        limits = boxes.new_tensor([size[1], size[0]] * 2)
        boxes = boxes.clamp_min(0).minimum(limits) * boxes.new_tensor([width, height] * 2) / limits
        detections = model.transform.postprocess(
            detections, images.image_sizes, [(height, width)] * len(x)
        )
        confidence = torch.zeros_like(chances)
        for sample, found in enumerate(detections):
            _enter(found, chances[sample], boxes[sample], confidence[sample])
    return Candidates(boxes, logits, confidence)


def _transform(model: Any) -> Any:
    if not IS_SMALL_PASS.get() or model.transform.min_size[-1] <= _SMALL_SIDE:
        return model.transform
    small = copy.copy(model.transform)
    small.min_size, small.max_size = (small.min_size[-1] // 4,), small.max_size // 4
    return small


def _one_stage(
    model: Any, images: Any, features: dict[str, Tensor]
) -> tuple[Candidates, list[Detections]]:
    family, maps = _family(model), list(features.values())
    outputs = model.head(maps)
    logits = outputs["cls_logits"]
    with as_constants():
        outputs = {name: part.detach().float() for name, part in outputs.items()}
        anchors = [each.float() for each in model.anchor_generator(images, maps)]
        decode = model.box_coder.decode if family == "fcos" else model.box_coder.decode_single
        boxes = torch.stack(list(map(decode, outputs["bbox_regression"], anchors, strict=True)))
        if family == "ssd":
            chances = outputs["cls_logits"].softmax(-1)
        else:
            chances = outputs["cls_logits"].sigmoid()
            if family == "fcos":
                chances = (chances * outputs["bbox_ctrness"].sigmoid()).sqrt()
            cells = [each.shape[2:].numel() for each in maps]
            by_level = [count * logits.shape[1] // sum(cells) for count in cells]
            outputs = {name: list(part.split(by_level, 1)) for name, part in outputs.items()}
            anchors = [list(each.split(by_level)) for each in anchors]
        detections = model.postprocess_detections(outputs, anchors, images.image_sizes)
    scores = _against_background(logits) if family == "ssd" else logits
    return Candidates(boxes, scores, chances), detections


def _two_stages(
    model: Any, images: Any, features: dict[str, Tensor]
) -> tuple[Candidates, list[Detections]]:
    """Masks and keypoints do not change the boxes, so their heads do not run."""
    heads, sizes = model.roi_heads, images.image_sizes
    with as_constants():
        proposals, _ = model.rpn(images, {name: x.detach() for name, x in features.items()})
        count = _FEW_PROPOSALS if IS_SMALL_PASS.get() else max(1, *map(len, proposals))
        proposals = [each[:count].float() for each in proposals]
        padded = [_padded(each, count) for each in proposals]
    features = {name: x.float() for name, x in features.items()}  # as roi_align needs them
    logits, offsets = heads.box_predictor(
        heads.box_head(heads.box_roi_pool(features, padded, sizes))
    )
    logits = logits.reshape(len(sizes), count, -1)
    with as_constants():
        raw, offsets = logits.detach().float(), offsets.detach().float()
        boxes = heads.box_coder.decode(offsets, padded).reshape(*raw.shape, 4)
        is_real = torch.arange(count) < torch.tensor([len(each) for each in proposals])[:, None]
        is_real = is_real.to(raw.device)
        chances = raw.softmax(-1) * is_real[..., None]
        found = heads.postprocess_detections(
            raw[is_real], offsets[is_real.flatten()], proposals, sizes
        )
    detections = [
        {"boxes": corners, "scores": scores, "labels": labels}
        for corners, scores, labels in zip(*found, strict=True)
    ]
    return Candidates(boxes, _against_background(logits), chances), detections


def _padded(proposals: Tensor, count: int) -> Tensor:
    """Repeating a proposal leaves each class's highest logit as it is."""
    filler = proposals[:1] if len(proposals) else proposals.new_zeros(1, 4)
    return torch.cat([proposals, filler.expand(count - len(proposals), 4)])


def _against_background(logits: Tensor) -> Tensor:
    """The background stays as class 0, with a logit of 0, so that classes keep their numbers."""
    return logits - logits[..., :1]


def _enter(found: Detections, chances: Tensor, boxes: Tensor, confidence: Tensor) -> None:
    """Write one image's detections into `boxes` and `confidence`, each at its candidate."""
    for label in found["labels"].unique().tolist():
        is_of_class = found["labels"] == label
        own_boxes = boxes[:, label] if boxes.ndim == 3 else boxes
        free = chances[:, label].clone()
        for box, score in zip(
            found["boxes"][is_of_class], found["scores"][is_of_class], strict=True
        ):
            gaps = (free - score).abs()
            (alike,) = (gaps <= gaps.min() + 1e-6 * score).nonzero(as_tuple=True)
            if not len(alike):  # NaN, which the logits show too
                return
            place = alike[(own_boxes[alike] - box).abs().sum(1).argmin()]
            own_boxes[place], confidence[place, label], free[place] = box, score, torch.inf
