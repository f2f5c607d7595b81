"""The task that "auto" stands for, by the model's output and the labels."""

import numpy as np
from torch import Tensor, nn

from pcx.data.sources import Source
from pcx.errors import ModelError
from pcx.model.headless import is_headless
from pcx.model.tasks import (
    BuiltIn,
    Classification,
    Detection,
    Embedding,
    MultiLabel,
    Regression,
    Segmentation,
    Task,
)
from pcx.model.tasks.names import name_of
from pcx.relevance.engine import Engine

_LABELS_SEEN = 256
_OUTPUTS = {"flat": "one row of numbers", "boxes": "boxes", "maps": "a map"}


def choose_task(
    module: nn.Module, engine: Engine, source: Source, labelled: bool, has_classes: bool
) -> BuiltIn:
    """`has_classes` says whether the user has mapped the model's outputs to classes."""
    if engine.kind == "boxes":
        return Detection()
    if engine.kind == "maps":
        if source.annotation_kind == "masks" or _is_called_segmenter(module):
            return Segmentation()
        raise ModelError(
            "The model returns a map for each sample, which may be a segmentation, or an image or "
            "features. If its channels are the logits of classes, pass task='segmentation' "
            "(--task segmentation), or masks as labels."
        )
    returned = example_output(engine)
    headless = not has_classes and is_headless(module, engine.network.output, returned)
    if headless:
        return Embedding()
    labels = source.some_labels(_LABELS_SEEN) if labelled else None
    if labels is not None:
        return _task_of_labels(labels, returned.shape[1])
    if headless is None:
        raise ModelError(
            f"The model's {returned.shape[1]} outputs may be classes or an embedding, and the data "
            "has no labels to tell. Pass task='classification' or task='embedding' (--task)."
        )
    return Classification()


def example_output(engine: Engine) -> Tensor:
    """What a model with one row of numbers for each sample returns for two of them."""
    return engine.forward(engine.pair, []).returned.detach().reshape(2, -1)


def require_output_for(task: Task, engine: Engine) -> None:
    """Refuse a task that reads another kind of output than the model has."""
    needed = task.reads if isinstance(task, BuiltIn) else "flat"
    if needed != engine.kind:
        remedy = "Wrap it in a module that returns pcx.Candidates." if needed == "boxes" else ""
        raise ModelError(
            f"The task {name_of(task)} needs a model that returns {_OUTPUTS[needed]} for each "
            f"sample, but this one returns {_OUTPUTS[engine.kind]}. {remedy or 'Leave task out.'}"
        )


def _task_of_labels(labels: np.ndarray, outputs: int) -> BuiltIn:
    if labels.dtype.kind not in "biuf":
        return Classification()
    labels = labels.reshape(len(labels), -1).astype(float)
    values = np.unique(labels[~np.isnan(labels)])
    are_flags = np.isin(values, (-1, 0, 1)).all()
    if labels.shape[1] == 1:  # one logit has only two classes, so more values are numbers
        is_two_classes = are_flags or (len(values) <= 2 and (values == values.round()).all())
        return Regression() if outputs == 1 and not is_two_classes else Classification()
    if (labels >= 0).all() and np.allclose(labels.sum(1), 1):  # soft labels are refused later
        return Classification()
    return MultiLabel() if are_flags else Regression()


def _is_called_segmenter(module: nn.Module) -> bool:
    kinds = (kind for part in module.modules() for kind in type(part).__mro__)
    return any("segmentation" in f"{kind.__module__}.{kind.__name__}".lower() for kind in kinds)
