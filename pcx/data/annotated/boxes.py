"""Boxes as a batch's labels: x1, y1, x2, y2 in shares of the input, the label and is_crowd."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcx.data.annotated.geometry import Frame, have_same_proportions
from pcx.data.checksums import digest
from pcx.data.labels import NO_LABEL, as_array
from pcx.errors import DataError

_ROWS_AT_ONCE = 32  # samples whose labels have the same shape form one batch
_FORM = (
    'Give a dict with "boxes" (x1, y1, x2, y2 in pixels) and a whole number in "labels" for each.'
)


def padded(rows: np.ndarray, count: int = 0) -> Tensor:
    """Add rows without a label, up to `count` or the next round number."""
    length = -(-max(len(rows), count, 1) // _ROWS_AT_ONCE) * _ROWS_AT_ONCE
    label = np.zeros((length, 6), np.float32)
    label[:, 4] = NO_LABEL
    label[: len(rows)] = rows
    return torch.from_numpy(label)


def _label(rows: np.ndarray, frame: Frame) -> Tensor:
    """Take rows in the image's pixels. An object that the input does not show is left out."""
    boxes = frame.boxes_in_input(rows[:, :4])
    is_shown = (boxes[:, 2:] > boxes[:, :2]).all(1)
    return padded(np.column_stack([boxes, rows[:, 4:]])[is_shown])


@dataclass(frozen=True)
class BoxTable:
    """The boxes of all images, as a file or folder gives them."""

    origin: Path
    rows: np.ndarray
    spans: np.ndarray  # for each data set index, its first row and the end of its rows
    # The width and height that each image's rows refer to, or zeros for its own. None: shares.
    sizes: np.ndarray | None
    names: list[str] | None

    def digest(self, index: int) -> int:
        size = [] if self.sizes is None else self.sizes[index]
        return digest(np.append(self.rows[slice(*self.spans[index])], size))

    def label(self, index: int, own: Any, frame: Frame, shape: tuple[int, int]) -> Tensor:
        rows = self.rows[slice(*self.spans[index])].copy()
        if self.sizes is not None:
            size = tuple(self.sizes[index].tolist()) if self.sizes[index].all() else frame.size
            rows[:, :4] /= size * 2
            if frame.is_lying(size):
                rows[:, :4] = frame.upright_boxes(rows[:, :4])
            elif not have_same_proportions(size, frame.size):
                raise DataError(
                    f"{self.origin} gives the image the size {size[0]:g} x {size[1]:g}, but it has "
                    f"{frame.size[0]} x {frame.size[1]}. Use the image that was annotated."
                )
        rows[:, :4] *= frame.size * 2
        return _label(rows, frame)


@dataclass(frozen=True)
class BoxDicts:
    """Boxes as torchvision has them: a dict for each data set index, or else the sample's own."""

    targets: Sequence[Any] | Mapping[int, Any] | None = None
    names: list[str] | None = None

    def digest(self, index: int) -> int:
        assert self.targets is not None
        return digest(_rows(self.targets[index]))

    def label(self, index: int, own: Any, frame: Frame, shape: tuple[int, int]) -> Tensor:
        target = own if self.targets is None else self.targets[index]
        rows = _rows(target)
        canvas = getattr(target.get("boxes"), "canvas_size", frame.size[::-1])
        reach = (rows[:, :4] / (frame.size * 2)).max(initial=0)
        if tuple(canvas) != frame.size[::-1] or reach > 1.25:
            raise DataError(
                f"Its boxes belong to an image of another size than its {frame.size[0]} x "
                f"{frame.size[1]} pixels. Resize the boxes with the image, or pass PIL images."
            )
        if len(rows) and rows[:, :4].max() <= 1 and (rows[:, :4] % 1).any():
            raise DataError(f"Its boxes are shares of the image. {_FORM}")
        return _label(rows, frame)


def holds_boxes(target: Any) -> bool:
    """Whether this is torchvision's target. That of COCO has only an id if there is no object."""
    return isinstance(target, Mapping) and ("boxes" in target or set(target) == {"image_id"})


def as_corners(boxes: Any) -> Any:
    """Give x1, y1, x2, y2 for torchvision's `BoundingBoxes`, which may have another format."""
    if not hasattr(boxes, "canvas_size"):
        return boxes
    from torchvision.ops import box_convert  # slow to import

    return box_convert(boxes.as_subclass(Tensor).float(), boxes.format.value.lower(), "xyxy")


def _rows(target: Any) -> np.ndarray:
    if not holds_boxes(target):
        raise DataError(f"Its annotation is {target!r:.80}. {_FORM}")
    boxes = as_corners(target.get("boxes", []))
    try:
        corners = as_array(boxes).astype(float).reshape(len(boxes), 4)
        labels = as_array(target.get("labels", [])).astype(float).reshape(len(corners))
        crowds = as_array(target.get("iscrowd", 0 * labels)).astype(bool).reshape(len(corners))
    except (TypeError, ValueError) as error:
        raise DataError(f"Its boxes, labels and iscrowd do not fit: {error}. {_FORM}") from error
    rows = np.column_stack([corners, labels, crowds])
    usable = np.isfinite(rows).all(1) & (corners[:, 2:] >= corners[:, :2]).all(1)
    usable &= (labels >= 0) & (labels == labels.round())
    if not usable.all():
        *box, label, _ = rows[usable.argmin()].round(3).tolist()
        raise DataError(f"It has the box {box} with the label {label:g}. {_FORM}")
    return rows
