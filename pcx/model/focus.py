"""Which of a sample's targets is meant."""

from typing import NamedTuple

import numpy as np
import torch

from pcx.data.classes import ClassMap
from pcx.errors import DataError
from pcx.model.tasks.detection import overlaps

_SAME_BOX = 0.7  # rounding moves a box far less, though a few pixels can move a region's


class Focus(NamedTuple):
    """A target by its class, its place among the sample's targets, its box, or by several."""

    label: int | None = None
    number: int | None = None  # among the targets of that class, if a class is given
    box: np.ndarray | None = None  # as shares of the input

    def among(self, labels: np.ndarray, boxes: np.ndarray | None) -> int | None:
        """The place of this target among those of one sample. By default it is the first."""
        places = np.flatnonzero([self.label in (None, label) for label in labels.tolist()])
        if len(places) > 1 and self.box is not None and boxes is not None:
            box = torch.tensor(self.box).float()[None]
            overlap = overlaps(box, torch.tensor(boxes[places]).float())[0][0]
            return int(places[overlap.argmax()]) if overlap.max() >= _SAME_BOX else None
        number = self.number or 0
        return int(places[number]) if 0 <= number < len(places) else None

    def require_among(self, labels: np.ndarray, boxes: np.ndarray | None, classes: ClassMap) -> int:
        """Like `among`, but say what there is if this target is not there."""
        if (place := self.among(labels, boxes)) is not None:
            return place
        if not len(labels):
            raise DataError("The model finds no target in this input: there is nothing to explain.")
        asked = "" if self.number is None else f" {self.number}"
        asked += "" if self.label is None else f" of the class {classes.names[self.label]!r}"
        found = ", ".join(f"{n}: {classes.names[label]}" for n, label in enumerate(labels[:20]))
        raise DataError(f"The model finds no target{asked} in this input. It finds {found}.")
