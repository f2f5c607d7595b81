"""What a task's outputs and labels mean for the check of a correction.

The check sees a classifier. For several labels or numbers, that has two classes: 1 for samples
with the class that the artifact speaks for, and 0 for the others.
"""

from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pcx.artifacts.margins import as_two_classes, flat_margins
from pcx.artifacts.numbers import numbers_of
from pcx.artifacts.observer import Observer
from pcx.data.batches import Batch
from pcx.data.labels import NO_LABEL
from pcx.errors import ModelError
from pcx.model.concept_model import ConceptModel
from pcx.model.tasks import Classification, MultiLabel, Regression, task_of
from pcx.model.tasks.names import name_of

_TEMPERATURE = 2.0


class Outcomes:
    """Of a classifier, or of an embedding with its centres."""

    accuracy: ClassVar[str] = "Accuracy"

    def truth(self, observer: Observer, indices: np.ndarray) -> Tensor:
        """The labels of some samples; for those without one, the predictions."""
        source = observer.source
        if source.samples is not None:  # no need to decode the images
            given = [source.samples[index][1] for index in indices]
            labels = observer.extractor.labels(Batch({}, given, indices))
        else:
            batches = source.without_workers().batches_of(indices, torch.device("cpu"))
            labels = np.concatenate([observer.extractor.labels(batch) for batch in batches])
        if (is_missing := labels == NO_LABEL).any():
            labels[is_missing] = observer.outputs(indices[is_missing]).logits.argmax(1).numpy()
        return torch.from_numpy(labels)

    def labels(self, truth: Tensor) -> Tensor:
        """Each sample's class, as the check sees it."""
        return truth

    def logits(self, outputs: Tensor) -> Tensor:
        """The logits of those classes."""
        return outputs

    def is_right(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """1 for each sample that the model gets right, and otherwise 0."""
        return (outputs.argmax(1) == truth).double()

    def has_changed(self, before: Tensor, after: Tensor) -> Tensor:
        """Whether each sample's prediction differs between two models."""
        return before.argmax(1) != after.argmax(1)

    def distance(self, outputs: Tensor, target: Tensor) -> Tensor:
        """The loss that teaches a model to give the outputs `target`."""
        return functional.cross_entropy(outputs / _TEMPERATURE, (target / _TEMPERATURE).softmax(1))

    def pull(self, observer: Observer, label: int, share: str) -> str:
        """What the artifact does to a `share` of the other samples, to follow "it"."""
        return f"turns {share} of other samples into {self.name(observer, label)}"

    def name(self, observer: Observer, label: int) -> str:
        """The name of the check's class `label`."""
        return observer.extractor.classes.in_words(label)


@dataclass(frozen=True)
class _OneOfSeveral(Outcomes):
    task: MultiLabel | Regression
    label: int  # that the artifact speaks for

    @override
    def logits(self, outputs: Tensor) -> Tensor:
        return as_two_classes(flat_margins(self.task, outputs), self.label)

    @override
    def name(self, observer: Observer, label: int) -> str:
        return super().name(observer, self.label)

    def _given(self, observer: Observer, indices: np.ndarray) -> Tensor:
        outputs = len(observer.extractor.classes.outputs)
        labels = numbers_of(observer.source, indices, outputs)
        return torch.tensor(np.full((len(indices), outputs), np.nan) if labels is None else labels)


class Labels(_OneOfSeveral):
    """A sample is right if all its labels are. A mean over many would hide the loss of one."""

    accuracy = "The share of samples with all labels right"

    @override
    def truth(self, observer: Observer, indices: np.ndarray) -> Tensor:
        truth = self._given(observer, indices)
        is_known, present = truth >= 0, truth == 1
        if len(rows := (~is_known).any(1).nonzero()[:, 0]):
            predicted = observer.outputs(indices[rows.numpy()]).logits > 0
            present[rows] |= predicted & ~is_known[rows]
        return present

    @override
    def labels(self, truth: Tensor) -> Tensor:
        return truth[:, self.label].long()

    @override
    def is_right(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return ((flat_margins(self.task, outputs) > 0) == truth).all(1).double()

    @override
    def has_changed(self, before: Tensor, after: Tensor) -> Tensor:
        return self.is_right(after, flat_margins(self.task, before) > 0) == 0

    @override
    def distance(self, outputs: Tensor, target: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(
            outputs / _TEMPERATURE, (target / _TEMPERATURE).sigmoid()
        )

    @override
    def pull(self, observer: Observer, label: int, share: str) -> str:
        return f"gives {share} of other samples the label {self.name(observer, label)}"


class Numbers(_OneOfSeveral):
    """Its truth is in margins, whose unit is the tolerance."""

    accuracy = "The share of samples within the tolerance"

    @override
    def truth(self, observer: Observer, indices: np.ndarray) -> Tensor:
        truth = flat_margins(self.task, self._given(observer, indices)).float()
        if len(rows := truth.isnan().any(1).nonzero()[:, 0]):
            predicted = observer.outputs(indices[rows.numpy()]).logits
            truth[rows] = torch.where(truth[rows].isnan(), predicted, truth[rows])
        return truth

    @override
    def labels(self, truth: Tensor) -> Tensor:
        return (truth[:, self.label] > 0).long()

    @override
    def is_right(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return ((flat_margins(self.task, outputs) - truth).abs() <= 1).all(1).double()

    @override
    def has_changed(self, before: Tensor, after: Tensor) -> Tensor:
        return (self._steps(after, before).abs() > 0.5).any(1)

    @override
    def distance(self, outputs: Tensor, target: Tensor) -> Tensor:
        return self._steps(outputs, target).square().mean()

    def _steps(self, outputs: Tensor, start: Tensor) -> Tensor:
        return flat_margins(self.task, outputs) - flat_margins(self.task, start)

    @override
    def pull(self, observer: Observer, label: int, share: str) -> str:
        towards = self.name(observer, label)
        return f"moves {share} of other samples across the reference, towards {towards}"


def outcomes_of(observer: Observer, label: int) -> Outcomes:
    """For several labels or numbers, of which the artifact speaks for `label`."""
    task = observer.extractor.task
    assert isinstance(task, MultiLabel | Regression)
    return Labels(task, label) if isinstance(task, MultiLabel) else Numbers(task, label)


def require_correctable(model: ConceptModel, by_direction: bool = False) -> None:
    """Refuse a task whose correction cannot be checked. Ask again once "auto" is settled."""
    task = task_of(model.task)
    if isinstance(task, Classification):
        return
    if not isinstance(task, MultiLabel | Regression):
        raise ModelError(
            "Revising a model works only for classification, embedding, multilabel and regression, "
            f"but the task is {name_of(task)}. Mend the data, and train again."
        )
    if by_direction:
        raise ModelError(
            "A direction, and the methods that work along one, are only for classification and "
            f"embedding, but the task is {name_of(task)}. Use correct() with method='auto'."
        )
