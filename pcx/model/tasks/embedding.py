"""A model with no head, read as a classifier by its nearest centre."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import torch
import xxhash

from pcx.errors import PCXError
from pcx.model.tasks.classification import Classification
from pcx.relevance.centres import Centres


@dataclass(frozen=True, eq=False)
class Embedding(Classification):
    """One target for each sample: how near its embedding lies to the nearest centre.

    With labels, the centres are the means of the classes. Without, they are found by k-means.

    Parameters
    ----------
    clusters : int or "auto", default "auto"
        The number of centres for data without labels.
    zero_shot : bool, optional
        Whether the centres are the class names, as the text tower of a CLIP reads them. By default
        they are if the model has such a tower, and `class_names` is given.
    """

    name = "embedding"

    clusters: int | Literal["auto"] = "auto"
    zero_shot: bool | None = None
    weight: np.ndarray | None = field(default=None, repr=False, kw_only=True)
    bias: np.ndarray | None = field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.clusters != "auto" and not (isinstance(self.clusters, int) and self.clusters > 1):
            raise PCXError(f"clusters must be 'auto' or 2 or more, not {self.clusters!r}.")

    @cached_property
    def centres(self) -> Centres | None:
        """The head that turns embeddings into logits, once it has been fitted."""
        if self.weight is None or self.bias is None:
            return None
        return Centres(torch.tensor(self.weight).float(), torch.tensor(self.bias).float())

    @cached_property
    def checksum(self) -> int | None:
        """A number that is the same for the same centres."""
        if self.weight is None or self.bias is None:
            return None
        return xxhash.xxh3_64_intdigest(self.weight.tobytes() + self.bias.tobytes())
