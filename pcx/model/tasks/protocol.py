"""The targets in a model's output, and what lists them."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor

from pcx.data.labels import CONTRADICTED, NO_LABEL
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
    log_odds : Tensor of shape (rows,), optional
        How sure the model is of the row. By default `score`.
    cues : Tensor of shape (rows, cues), optional
        Further numbers that may tell a wrong row, for `p_error`.
    value : Tensor of shape (rows,), optional
        The number that the model predicts.
    box : Tensor of shape (rows, 4), optional
        Where the target is: x1, y1, x2, y2 as shares of the input's width and height.
    mask : Tensor of bool, of shape (rows, height, width), optional
        Its pixels, on any grid over the input.
    """

    sample: Tensor
    label: Tensor
    score: Tensor
    correct: Tensor | None = None
    truth: "Targets | None" = None
    log_odds: Tensor | None = None
    cues: Tensor | None = None
    value: Tensor | None = None
    box: Tensor | None = None
    mask: Tensor | None = None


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


@dataclass(frozen=True, eq=False)
class BuiltIn:
    """A task of pcx's own. A run file holds all its fields.

    Those in its `repr` are settings. The others are filled in from the training data.
    """

    name: ClassVar[str]
    reads: ClassVar[str] = "flat"  # the kind of the model's output, as `Engine.kind` names it

    def targets(self, outputs: Any, labels: Tensor | None) -> Targets:
        """List the decisions in one batch."""
        raise NotImplementedError


def verdict_of_labels(
    sample: Tensor, label: Tensor, score: Tensor, is_right: Tensor, is_known: Tensor
) -> Targets:
    """The `truth` of rows that the labels confirm, contradict or say nothing about."""
    judged = torch.where(is_right, label, CONTRADICTED)
    return Targets(sample, torch.where(is_known, judged, NO_LABEL), score)


def require_share(name: str, value: Any) -> None:
    """Refuse a setting that does not lie between 0 and 1."""
    if not (isinstance(value, int | float) and 0 <= value <= 1):
        raise PCXError(f"{name} must lie between 0 and 1, not {value!r}.")
