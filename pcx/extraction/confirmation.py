"""Noticing labels that stand for other outputs than a task with several targets takes them for."""

import warnings
from collections.abc import Callable

import numpy as np

from pcx.data.classes import ClassMap
from pcx.data.labels import NO_LABEL
from pcx.data.sources import Source
from pcx.model.tasks import MultiLabel, Task
from pcx.model.tasks.annotated import Annotated

_FEWEST_SAMPLES, _SAMPLES = 10, 1_000
_BEYOND_CHANCE = 0.2  # of the way from chance to always


def confirmation_problem(
    task: Task, classes: ClassMap, source: Source, column: Callable[[str], np.ndarray]
) -> str | None:
    """Why the labels do not seem to fit, if they confirm half of the classes only by chance.

    For fewer classes this only warns, since a model may just be poor at them. `column` reads
    the extracted rows.
    """
    if not isinstance(task, MultiLabel | Annotated):
        return None
    labels, predictions, indices = (
        column(f"samples/{x}") for x in ("label", "prediction", "index")
    )
    is_judged, chance = labels != NO_LABEL, np.zeros(len(classes))
    judged = np.bincount(predictions[is_judged], minlength=len(classes))
    confirmed = np.bincount(predictions[labels == predictions], minlength=len(classes))
    if isinstance(task, MultiLabel) and (present := source.some_labels(_SAMPLES)) is not None:
        chance[:-1], judged[-1] = (present.reshape(len(present), -1) == 1).mean(0), 0
    # The boxes of one crowded image are often wrong together, so images are counted.
    pairs = np.unique(np.stack([predictions, indices])[:, is_judged], axis=1)
    samples = np.bincount(pairs[0], minlength=len(classes))
    is_tested = (judged > 0) & (samples >= _FEWEST_SAMPLES) & (chance < 0.8)
    is_poor = is_tested & (confirmed < judged * (chance + _BEYOND_CHANCE * (1 - chance)))
    if not is_poor.any():
        return None
    names = ", ".join(classes.names[label] for label in np.flatnonzero(is_poor)[:5])
    problem = (
        f"The labels do not seem to match the model's outputs: they hardly ever confirm {names}, "
        "or only as often as chance would. Pass classes=[...] (--classes) with the model output "
        "for each label, check the weights, or fit without labels (unlabelled=True, --unlabelled)."
    )
    poor, tested = int(is_poor.sum()), int(is_tested.sum())
    if poor == tested or poor >= max(2, tested / 2):
        return problem
    warnings.warn(problem, stacklevel=6)
    return None
