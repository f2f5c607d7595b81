"""Any number of labels for each sample."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pcx.errors import DataError, PCXError
from pcx.model.tasks.protocol import BuiltIn, Targets, verdict_of_labels


@dataclass(frozen=True, eq=False)
class MultiLabel(BuiltIn):
    """One target for each label that is predicted: its logit.

    A sample with no such label has one row with the label -1. It explains what speaks against the
    label that came closest.

    Parameters
    ----------
    threshold : float, default 0.5
        The probability above which a label is predicted.
    """

    name = "multilabel"

    threshold: float = 0.5

    def __post_init__(self) -> None:
        if not (isinstance(self.threshold, float) and 0 < self.threshold < 1):
            raise PCXError(f"threshold must lie between 0 and 1, not {self.threshold!r}.")

    def targets(self, outputs: Tensor, labels: Tensor | None) -> Targets:
        """List the predicted labels, the surest first. One class more stands for none."""
        is_predicted = outputs > math.log(self.threshold / (1 - self.threshold))
        is_predicted = torch.column_stack([is_predicted, ~is_predicted.any(1)])
        scores = torch.column_stack([outputs, -outputs.max(1).values])
        sample, label = is_predicted.nonzero().T
        order = scores[sample, label].argsort(descending=True, stable=True)
        sample, label = sample[order], label[order]
        score = scores[sample, label]
        if labels is None:
            return Targets(sample, label, score)
        present, absent = _read(labels, outputs.shape[1])
        is_right = torch.column_stack([present, absent.all(1)])[sample, label]
        is_wrong = torch.column_stack([absent, present.any(1)])[sample, label]
        truth = verdict_of_labels(sample, label, score, is_right, is_right | is_wrong)
        return Targets(sample, label, score, truth=truth)


def _read(labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Which labels are known to be present, and which to be absent."""
    if labels.shape[1:] != (classes,):
        raise DataError(
            f"The model has {classes} labels, so each sample needs {classes} values of 0 or 1, but "
            f"a batch has labels of shape {tuple(labels.shape)}. If they are some of the model's "
            "outputs, pass classes=[...] with the output for each."
        )
    present, absent = labels == 1, labels == 0
    if not (is_valid := present | absent | (labels == -1) | labels.isnan()).all():
        raise DataError(
            "A label must be 1 (present), 0 (absent), or -1 or NaN (unknown), not "
            f"{labels[~is_valid][0].item()}."
        )
    return present, absent
