"""How far a model is from finding each class, where classes do not compete for a sample.

Margins are (samples, classes), and positive where the task would list the class.
"""

import math

import torch
from torch import Tensor

from pcx.model.tasks import Detection, MultiLabel, Regression, Segmentation, Task
from pcx.relevance.network import Trace

_LEAST_CONFIDENCE = 1e-4


def has_margins(task: Task) -> bool:
    return isinstance(task, MultiLabel | Regression | Detection | Segmentation)


def margins_in(trace: Trace, task: Task, logits: Tensor) -> Tensor:
    """`logits` are those of the data's classes."""
    if isinstance(task, Segmentation):
        return _of_regions(trace.scores.detach().float(), task.smallest)
    if not isinstance(task, Detection):
        return flat_margins(task, logits)
    assert trace.candidates is not None
    if (confidence := trace.candidates.confidence) is not None:
        logits = confidence.amax(1).logit(_LEAST_CONFIDENCE)
    return logits - _log_odds(task.threshold)


def flat_margins(task: Task, outputs: Tensor) -> Tensor:
    """Each range of a regression stands for its whole side of the reference."""
    if isinstance(task, MultiLabel):
        return outputs - _log_odds(task.threshold)
    assert isinstance(task, Regression)
    above = (outputs - outputs.new_tensor(task.references)) / outputs.new_tensor(task.tolerances)
    return above.repeat_interleave(task.ranges, 1) * outputs.new_tensor(task.sides)


def as_two_classes(margins: Tensor, label: int) -> Tensor:
    """The logits of a classifier whose class 1 is the label, and whose class 0 is its absence."""
    return torch.column_stack([torch.zeros_like(margins[:, label]), margins[:, label]])


def _of_regions(maps: Tensor, smallest: float) -> Tensor:
    """A class's lead at the last of the pixels that a region needs."""
    pixels = maps.flatten(2)
    best, second = pixels.topk(2, 1).values.split(1, 1)
    leads = pixels - torch.where(pixels == best, second, best)
    return leads.topk(max(1, math.ceil(smallest * pixels.shape[2])), 2).values[..., -1]


def _log_odds(share: float) -> float:
    return float(torch.tensor(float(share)).logit(_LEAST_CONFIDENCE))
