"""Which model output stands for which label of a detector's or segmenter's annotations."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from pcx.data.classes import Classes
from pcx.data.labels import as_python
from pcx.data.lists import folded
from pcx.errors import DataError


def label_outputs(
    classes: Classes, names: Sequence[str] | None, output_names: Sequence[str] | None, outputs: int
) -> np.ndarray:
    """The output for each label, or -1: as given, else by name, else by number."""
    if classes is not None:
        return _given(as_python(classes), names, outputs)
    if names and output_names:
        known = {_key(name): output for output, name in enumerate(output_names)}
        found = np.array([known.get(_key(name), -1) if name else -1 for name in names])
        missing = [name for name, output in zip(names, found, strict=True) if name and output < 0]
        if (found >= 0).any():
            if missing:
                warnings.warn(
                    f"The model has no class called {', '.join(missing[:5])} ({len(missing)} in "
                    "all), so those annotations confirm nothing. If it calls them otherwise, pass "
                    "classes={name: output} (--classes).",
                    stacklevel=2,
                )
            return found
    if names and len(names) > outputs:
        raise DataError(
            f"The annotations have labels up to {len(names) - 1}, but the model has {outputs} "
            "classes. Pass classes={label or name: output} (--classes) for those that it knows."
        )
    if names:
        return np.where([bool(name) for name in names], np.arange(len(names)), -1)
    return np.arange(outputs)


def names_of_outputs(
    mapping: np.ndarray, names: Sequence[str] | None, output_names: Sequence[str] | None, count: int
) -> list[str]:
    """The model's own names, or else those of the annotations, or else numbers."""
    if output_names:
        return list(map(str, output_names))
    named = {int(output): name for output, name in zip(mapping, names or (), strict=False)}
    return [named.get(output) or str(output) for output in range(count)]


def _key(name: str) -> str:
    return folded(name.replace("_", " ").replace("-", " "))


def _given(classes: object, names: Sequence[str] | None, outputs: int) -> np.ndarray:
    if isinstance(classes, Mapping):
        numbers = {name: number for number, name in enumerate(names or ())}
        if unknown := [key for key in classes if key not in numbers and not str(key).isdecimal()]:
            raise DataError(f"classes= names {unknown[0]!r}, which the annotations do not have.")
        by_label = {numbers[key] if key in numbers else int(key): x for key, x in classes.items()}
        count = max(len(names or ()), max(by_label, default=0) + 1, 256)  # masks have 8 bits
        classes = [by_label.get(label, -1) for label in range(count)]
    mapping = np.array(classes)
    if (
        mapping.ndim != 1
        or mapping.dtype.kind != "i"
        or not -1 <= mapping.min() <= mapping.max() < outputs
    ):
        raise DataError(
            f"classes= must give each label a model output from 0 to {outputs - 1}, or -1 for none."
        )
    return mapping
