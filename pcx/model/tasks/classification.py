"""One label for each sample."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pcx.model.tasks.protocol import BuiltIn, Targets


@dataclass(frozen=True, eq=False)
class Classification(BuiltIn):
    """One target for each sample: the class with the highest logit."""

    name = "classification"

    def targets(self, outputs: Tensor, labels: Tensor | None) -> Targets:
        """List each sample's prediction, and with labels its true class."""
        samples = torch.arange(len(outputs), device=outputs.device)
        predicted = outputs.argmax(1)
        truth = None
        if labels is not None:
            truth = Targets(samples, labels, outputs[samples, labels.clamp_min(0)])
        return Targets(samples, predicted, outputs[samples, predicted], truth=truth)
