"""The training patches that a model's prototypes stand for."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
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

    def inputs(self, prototypes: Tensor | int) -> Tensor:
        """Return these prototypes' source images as the model's inputs."""
        return self.display.to_inputs(self.images[self.image[prototypes]])

    @property
    def display(self) -> Display:
        """The map between the stored pixels and the model's inputs."""
        return Display(np.asarray(self.black), np.asarray(self.white))

    def keep(self, ids: Tensor) -> Self:
        """Return the patches of the prototypes `ids`, without the images that none uses."""
        ids = ids.cpu()
        used, image = self.image[ids].unique(return_inverse=True)
        rows = {name: getattr(self, name)[ids] for name in ("index", "label", "cell")}
        return replace(self, **rows, image=image, images=self.images[used])

    def state(self) -> dict[str, Tensor]:
        """Return the tensors by name, for a checkpoint."""
        return {field.name: getattr(self, field.name) for field in fields(self)}
