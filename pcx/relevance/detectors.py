"""Calling a model so that a known detector returns `Candidates`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pcx.data.batches import Inputs, main_input
from pcx.errors import ModelError
from pcx.relevance import torchvision_detectors
from pcx.relevance.outputs import Candidates
from pcx.relevance.overrides import as_constants
from pcx.relevance.signature import call_model, parts_of


def call_adapted(model: nn.Module, inputs: Inputs, key: int | str | None) -> Any:
    """Run a model. `key` is the chosen part of its output, if any."""
    if torchvision_detectors.is_known(model):
        return torchvision_detectors.candidates(model, main_input(inputs))
    output = call_model(model, inputs)
    if key in (None, "logits") and isinstance(output, Mapping):
        parts = parts_of(output)
        if "pred_boxes" in parts and "logits" in parts and parts["logits"].ndim == 3:
            return _of_queries(model, inputs, parts["logits"], parts["pred_boxes"])
    return output


def keeps_order(model: nn.Module) -> bool:
    """Say whether a detector is known to put its batch together as it took it apart."""
    return torchvision_detectors.is_known(model) or type(model).__module__.startswith(
        "transformers."
    )


def _of_queries(model: nn.Module, inputs: Inputs, logits: Tensor, boxes: Tensor) -> Candidates:
    """Read a transformers detector as its `post_process_object_detection` does."""
    has_no_object = _has_no_object_column(model, inputs, logits.shape[2])
    with as_constants():
        centres, sizes = boxes.float().split(2, -1)
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
        corners = corners * _extents(inputs).to(corners)[:, None]
        if has_no_object:
            chances = logits.float().softmax(-1)[..., :-1]
            best, classes = chances.max(-1, keepdim=True)
            confidence = torch.zeros_like(chances).scatter_(-1, classes, best)
        else:
            confidence = logits.float().sigmoid()
    # Under a softmax, all logits of a query share an offset that says nothing.
    scores = logits[..., :-1] - logits[..., -1:] if has_no_object else logits
    return Candidates(corners, scores, confidence)


def _has_no_object_column(model: nn.Module, inputs: Inputs, columns: int) -> bool:
    if not isinstance(inputs, Tensor) and "input_ids" in inputs:  # a column for each prompt
        return False
    configs = (getattr(module, "config", None) for module in model.modules())
    classes = next(filter(None, (getattr(each, "num_labels", 0) for each in configs)), None)
    if classes not in (columns, columns - 1):
        raise ModelError(
            f"The detector has {columns} logits for each box, and no config.num_labels tells "
            "whether the last stands for no object. Wrap it in a module that returns "
            "pcx.Candidates."
        )
    return classes == columns - 1


def _extents(inputs: Inputs) -> Tensor:
    """Width, height, width and height of each image without its padding."""
    mask = None if isinstance(inputs, Tensor) else inputs.get("pixel_mask")
    height, width = main_input(inputs).shape[-2:]
    if mask is None:
        return torch.tensor([[width, height] * 2])
    is_content = mask != 0
    widths = is_content.any(1).float().mean(1) * width
    heights = is_content.any(2).float().mean(1) * height
    return torch.stack([widths, heights] * 2, 1)
