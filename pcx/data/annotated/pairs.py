"""Samples that are pairs of an image and its annotation, and the loaders made for them."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from pcx.data.annotated.boxes import as_corners, holds_boxes
from pcx.data.annotated.masks import is_mask
from pcx.data.labels import as_array
from pcx.data.seeding import borrowed_generators
from pcx.data.sources import Indexed

_CHECKED_SAMPLES = 3


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) >= 2


def has_boxes(sample: Any) -> bool:
    return _is_pair(sample) and holds_boxes(sample[1])


def ready_to_collate(sample: Any) -> Any:
    """Collating would forget the format of boxes, and fail on some of what lies beside them."""
    if not has_boxes(sample):
        return sample
    target: dict[str, Any] = {"boxes": [], "labels": []} | dict(sample[1])
    target["boxes"] = as_corners(target["boxes"])
    keys = ("boxes", "labels", "iscrowd")
    return sample[0], {key: as_array(target[key]) for key in keys if key in target}


def is_zipped(batch: Any) -> bool:
    """Whether this is a sequence of images beside one of annotations, as `zip(*samples)` gives."""
    if not (_is_pair(batch) and all(isinstance(x, tuple | list) and x for x in batch)):
        return False
    images, targets = batch[:2]
    are_images = all(isinstance(x, Image.Image) or getattr(x, "ndim", 0) == 3 for x in images)
    if not are_images or len(images) != len(targets):
        return False
    # Two samples of an image and a mask each look the same, unless a mask has only two axes.
    return holds_boxes(targets[0]) or getattr(targets[0], "ndim", 0) == 2


def needs_default_collate(source: Indexed) -> bool:
    """Whether a loader of annotated images merely lists what could be stacked."""
    if source.collate_fn is default_collate:
        return False
    sample = source.first_sample()
    if has_boxes(sample):
        return keeps_images(source)
    return _is_pair(sample) and is_mask(sample[1]) and keeps_images(source, may_stack=False)


def keeps_images(source: Indexed, may_stack: bool = True) -> bool:
    """Whether the collate function does nothing to an image but put it beside others."""
    with borrowed_generators():
        for index in source.spread(_CHECKED_SAMPLES):
            sample = source.dataset[int(index)]
            batch = source.collate_fn([sample])
            image, images = (
                x[0] if isinstance(x, tuple | list) and _is_pair(sample) else x
                for x in (sample, batch)
            )
            is_listed = isinstance(images, tuple | list) and images[0] is image
            is_stacked = isinstance(images, Tensor) and isinstance(image, Tensor)
            if not (is_listed or (may_stack and is_stacked and torch.equal(images, image[None]))):
                return False
    return True
