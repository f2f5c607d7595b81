"""Tasks by name, and in a file."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from pcx.errors import PCXError, StoreError
from pcx.model.tasks.classification import Classification
from pcx.model.tasks.detection import Detection
from pcx.model.tasks.embedding import Embedding
from pcx.model.tasks.multilabel import MultiLabel
from pcx.model.tasks.protocol import BuiltIn, Task
from pcx.model.tasks.regression import Regression
from pcx.model.tasks.segmentation import Segmentation

BUILT_IN: dict[str, type[BuiltIn]] = {
    task.name: task
    for task in (Classification, MultiLabel, Regression, Embedding, Detection, Segmentation)
}


def is_auto(given: "str | Task | None") -> bool:
    return given is None or given == "auto"


def task_of(given: "str | Task | None") -> Task:
    """The task that `task=` stands for. Until data has settled it, "auto" is classification."""
    if is_auto(given):
        return Classification()
    if given == "zero-shot":
        return Embedding(zero_shot=True)
    if isinstance(given, str) and given in BUILT_IN:
        return BUILT_IN[given]()
    if isinstance(given, type) or not isinstance(given, Task):
        raise PCXError(
            f"task must be one of {['auto', *BUILT_IN, 'zero-shot']} or an object with a method "
            f"targets(outputs, labels), not {given!r}. Of a class, pass an instance."
        )
    return given


def is_built_in(task: Task) -> bool:
    """A user's subclass is code, which no file can hold."""
    return type(task) in BUILT_IN.values()


def name_of(task: Task) -> str:
    return task.name if isinstance(task, BuiltIn) and is_built_in(task) else type(task).__name__


def settings_of(task: Task) -> dict[str, Any] | None:
    """A built-in task's name and settings, as JSON holds them."""
    if not (isinstance(task, BuiltIn) and is_built_in(task)):
        return None
    return {"name": task.name} | {x.name: getattr(task, x.name) for x in fields(task) if x.repr}


def learned_by(task: Task) -> dict[str, np.ndarray]:
    """What the training data has filled in."""
    names = [x.name for x in fields(task) if not x.repr] if isinstance(task, BuiltIn) else []
    return {name: getattr(task, name) for name in names if getattr(task, name) is not None}


def restored_task(settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> BuiltIn:
    """The task with these `settings_of` and `learned_by`."""
    options = {key: value for key, value in settings.items() if key != "name"}
    try:
        return BUILT_IN[settings["name"]](**options, **arrays)
    except (KeyError, TypeError) as error:
        raise StoreError(f"This pcx does not know the task {dict(settings)}. Upgrade.") from error
