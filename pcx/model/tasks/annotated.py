"""What detection and segmentation share: annotations that number the classes in their own way."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pcx.errors import DataError
from pcx.model.tasks.protocol import BuiltIn


@dataclass(frozen=True, eq=False)
class Annotated(BuiltIn):
    """Its classes are the model's outputs, whatever numbers the annotations give them."""

    label_outputs: np.ndarray | None = field(
        default=None, repr=False, kw_only=True
    )  # the output for each label, or -1 for none

    def as_outputs(self, labels: Tensor) -> Tensor:
        """Renumber labels. Those for which the model has no output become -1."""
        assert self.label_outputs is not None
        if labels.numel() and (highest := int(labels.max())) >= len(self.label_outputs):
            raise DataError(
                f"An annotation has the label {highest}, but labels run from 0 to "
                f"{len(self.label_outputs) - 1}. Pass classes={{label: output}} with the model "
                "output for each label."
            )
        outputs = torch.tensor([*self.label_outputs, -1], device=labels.device)
        return outputs[labels.long().clamp_min(-1)]

    def is_annotated(self, outputs: Tensor) -> Tensor:
        """Whether the annotations cover each of these classes at all."""
        return torch.isin(outputs, torch.tensor(self.label_outputs, device=outputs.device))


def log_area(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1).clamp_min(1e-6).log()
