"""What is explained: the targets in a model's output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from pcx.errors import PCXError


@dataclass(frozen=True)
class Targets:
    """The decisions of a model on one batch. Each becomes one row, with its own concept vector.

    Attributes
    ----------
    sample : Tensor of int, of shape (rows,)
        Each row's position in the batch. A sample may have several rows, or none.
    label : Tensor of int, of shape (rows,)
        The class whose prototypes the row is compared with.
    score : Tensor of shape (rows,)
        What is explained. Compute it from the sample's outputs by indexing, sums and constant
        factors, since relevance passes back through it.
    correct : Tensor of bool, of shape (rows,), optional
        Whether the data's labels confirm the row. Only such rows shape the prototypes. By
        default all do.
    truth : Targets, optional
        In place of `correct`: the same rows, each with the class that the data gives it (-1 for
        none) and that class's score. The audit needs this to find wrong labels.
    """

    sample: Tensor
    label: Tensor
    score: Tensor
    correct: Tensor | None = None
    truth: "Targets | None" = None


@runtime_checkable
class Task(Protocol):
    """Says what is explained. Any object with the method `targets` will do.

    A task whose classes are not the model's outputs also has an attribute `class_names`, with a
    name for each of its classes.
    """

    def targets(self, outputs: Tensor, labels: Tensor | None) -> Targets:
        """List the decisions in one batch.

        Parameters
        ----------
        outputs : Tensor of shape (samples, classes)
            The model's logits, in the order of `classes=`. A single output `z` comes as the two
            columns `-z` and `z`.
        labels : Tensor of shape (samples, ...), or None
            The labels as the data gives them, during a fit. None in `predict`, and for data
            without labels. They must not change which rows there are.

        Returns
        -------
        Targets
        """


class Classification:
    """One target for each sample: the class with the highest logit."""

    def targets(self, outputs: Tensor, labels: Tensor | None) -> Targets:
        """List each sample's prediction, and with labels its true class."""
        samples = torch.arange(len(outputs), device=outputs.device)
        predicted = outputs.argmax(1)
        truth = None
        if labels is not None:
            truth = Targets(samples, labels, outputs[samples, labels.clamp_min(0)])
        return Targets(samples, predicted, outputs[samples, predicted], truth=truth)


def task_of(given: "str | Task | None") -> Task:
    """The task that `task=` stands for."""
    if given is None or given in ("auto", "classification"):
        return Classification()
    if isinstance(given, type) or not isinstance(given, Task):
        raise PCXError(
            "task must be 'auto', 'classification' or an object with a method "
            f"targets(outputs, labels), not {given!r}. Of a class, pass an instance."
        )
    return given


def task_class_names(task: Task) -> Sequence[str] | None:
    """The names of a task's own classes; None if its classes are the model's outputs."""
    return getattr(task, "class_names", None)
