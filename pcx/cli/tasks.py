"""The options that say what is explained, and where its annotations are."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from pcx.data.annotated.data_yaml import is_yaml, yaml_in
from pcx.data.layouts import Split
from pcx.data.sources import Source
from pcx.errors import DataError, PCXError
from pcx.estimator import PCX
from pcx.model.tasks import Embedding, Task
from pcx.model.tasks.names import BUILT_IN

_NAMES = ["auto", *BUILT_IN, "zero-shot"]


def parse_task(
    name: str, output_kind: Callable[[], str], **options: float | str | None
) -> Task | None:
    """The task with the options that were given. Without a name, they imply it."""
    if name not in _NAMES:
        raise PCXError(f"--task takes one of {', '.join(_NAMES)}, not {name!r}.")
    given = {key: _parsed(key, value) for key, value in options.items() if value is not None}
    if name == "auto":
        if not given:
            return None
        names = _tasks_with(next(iter(given)))
        if len(names) > 1:
            names = [x for x in names if BUILT_IN[x].reads == output_kind()] or ["segmentation"]
        name = names[0]
    for key in given:
        if name not in (owners := _tasks_with(key)):
            raise PCXError(f"--{key} is for {' and '.join(owners)}, not for {name}. Leave it out.")
    return Embedding(zero_shot=True) if name == "zero-shot" else BUILT_IN[name](**given)


def _tasks_with(option: str) -> list[str]:
    return [name for name, task in BUILT_IN.items() if option in {x.name for x in fields(task)}]


def _parsed(option: str, value: float | str) -> Any:
    if not isinstance(value, str):
        return value
    if option == "clusters":
        if not (value == "auto" or value.isdecimal()):
            raise PCXError(f"--clusters takes a number or 'auto', not {value!r}.")
        return value if value == "auto" else int(value)
    try:
        numbers = list(map(float, value.split(",")))
    except ValueError:
        raise PCXError(
            f"--{option} takes a number, or one for each output as in 1.5,20, not {value!r}."
        ) from None
    return numbers if len(numbers) > 1 else numbers[0]


def calibrate(run: PCX, data: Path | None, annotations: Path | None) -> None:
    """Calibrate if there is data for it. Of a data.yaml, the validation images are held out."""
    if data is not None:
        is_listed = is_yaml(data) or yaml_in(data) is not None
        run.calibrate(Split(data, "test") if is_listed else data, annotations)


def annotated_again(run: PCX, data: Path, annotations: Path | None) -> Path | Source:
    """The data for an update. A run that was fitted with annotations must not lose them."""
    model, store = run.concept_model_, run.store_
    had_annotations = store.has("samples/box") and store.fingerprint["target"] == "label"
    if annotations is None and not (had_annotations and (store.labels >= 0).any()):
        return data
    source = model.with_labels(model.open_training(data, labelled=False), annotations)
    if source.annotation_kind is None:
        raise DataError(f"The run was fitted with annotations, but {data} has none: --annotations.")
    return source
