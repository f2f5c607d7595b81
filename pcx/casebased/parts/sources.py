"""The training patches that a model's prototypes stand for."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pcx.data.display import Display

NO_SOURCE = -1


@dataclass(frozen=True, eq=False)
class SourcePatches:
    """For each prototype: a data set `index`, its `label`, a `cell`, and a row of `images`.

    The images are kept in 8 bits between `black` and `white`, so that a model can show its cases
    wherever it is loaded.
    """

    index: Tensor
    label: Tensor
    cell: Tensor
    image: Tensor
    images: Tensor
    black: Tensor
    white: Tensor

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def inputs(self, prototypes: Any) -> Tensor:
        pixels = self.images[self.image[prototypes]] / 255
        return pixels * (self.white - self.black)[:, None, None] + self.black[:, None, None]

    @property
    def display(self) -> Display:
        return Display(np.asarray(self.black), np.asarray(self.white))

    def keep(self, ids: Tensor) -> Self:
        ids = ids.cpu()
        used, image = self.image[ids].unique(return_inverse=True)
        rows = {name: getattr(self, name)[ids] for name in ("index", "label", "cell")}
        return replace(self, **rows, image=image, images=self.images[used])

    def state(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def in_eight_bits(x: Tensor, display: Display) -> Tensor:
    black, white = (torch.as_tensor(v)[:, None, None] for v in (display.black, display.white))
    return ((x - black) / (white - black) * 255).round().clamp(0, 255).byte()
