"""Which model output stands for which label."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pcx.data.labels import NO_LABEL
from pcx.data.lists import read_class_names
from pcx.errors import DataError
from pcx.support.devices import host_array
from pcx.support.limits import MAX_CLASSES

Classes = Sequence[int] | Mapping[Any, int] | np.ndarray | None


@dataclass(frozen=True)
class ClassMap:
    """`outputs[label]` is the model output for a label, and `names[label]` its name.

    A task with classes of its own reads all `outputs`, and has other `names`.
    """

    outputs: list[int]
    names: list[str]

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def output_array(self) -> np.ndarray:
        return np.asarray(self.outputs)

    def label(self, name_or_label: str | int) -> int:
        if isinstance(name_or_label, str) and name_or_label in self.names:
            if len(same := [i for i, n in enumerate(self.names) if n == name_or_label]) > 1:
                raise DataError(f"The labels {same} are all called {name_or_label!r}. Give one.")
            return self.names.index(name_or_label)
        if str(name_or_label).isdecimal() and int(name_or_label) < len(self):
            return int(name_or_label)
        raise DataError(
            f"There is no class {name_or_label!r}. Give a label from 0 to {len(self) - 1}, or a "
            f"name such as {self.names[0]!r}."
        )

    def labels_in(self, wider: "ClassMap") -> list[int]:
        """The label that each of these classes has in a map with more."""
        if wider.outputs == self.outputs:
            return list(range(len(self)))
        labels = {output: label for label, output in enumerate(wider.outputs)}
        return [labels[output] for output in self.outputs]

    def named_as(self, earlier: "ClassMap") -> "ClassMap":
        """These classes, under the names that they had in an earlier map."""
        if len(earlier) != len(earlier.outputs):
            return self
        pairs = enumerate(zip(earlier.outputs, earlier.names, strict=True))
        known = {output: name for label, (output, name) in pairs if name != str(label)}
        return ClassMap(self.outputs, list(map(known.get, self.outputs, self.names)))

    def require_known(self, labels: np.ndarray, indices: np.ndarray) -> None:
        if (unknown := (labels < NO_LABEL) | (labels >= len(self))).any():
            row = unknown.argmax()
            raise DataError(
                f"Sample {indices[row]} has the label {labels[row]}, but labels run from 0 to "
                f"{len(self) - 1}. Pass classes=[...] with the model output for each label."
            )


def map_classes(
    classes: Classes,
    folders: list[str] | None,
    n_outputs: int,
    *,
    labelled: bool = True,
    names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> ClassMap:
    """Combine the user's `classes` with the data's folders. WordNet ids map by themselves.

    A class is called by `names`, else by its folder, else by the model's name for its output.
    """
    if n_outputs > MAX_CLASSES:
        raise DataError(f"The model has {n_outputs:,} outputs; the limit is {MAX_CLASSES:,}.")
    folder_names = folders or []
    if n_outputs == 1000 and is_wordnet(folder_names):
        known = _imagenet()
        missing = [name for name in folder_names if name.lower() not in known]
        if missing and classes is None:
            raise DataError(
                f"The folder {missing[0]} is not one of ImageNet's 1,000 classes. Remove it, "
                "or pass classes= with the model output for each folder."
            )
        if not missing:
            classes = (
                [known[name.lower()][0] for name in folder_names] if classes is None else classes
            )
            folder_names = [known[name.lower()][1] for name in folder_names]
    elif not labelled and not isinstance(classes, Mapping):
        folder_names = []  # these folders say nothing about the model's outputs
    outputs = _outputs(classes, folders, n_outputs)
    if names is not None and len(names) != len(outputs):
        raise DataError(
            f"class_names has {len(names)} names, but there are {len(outputs)} classes. Check its "
            f"first and last, {[*names[:1], *names[-1:]]}, for a title or a note."
        )
    if not output_names or len(output_names) != n_outputs:
        output_names = None
    others = [output_names[o] if output_names else str(i) for i, o in enumerate(outputs)]
    chosen = [str(name) for name in (folder_names if names is None else names)]
    return ClassMap(outputs, (chosen + others[len(chosen) :])[: len(outputs)])


def class_names_of(given: Sequence[str] | str | Path | None) -> Sequence[str] | None:
    return read_class_names(Path(given)) if isinstance(given, str | Path) else given


def is_wordnet(folders: list[str] | None) -> bool:
    return all(re.fullmatch(r"[nN]\d{8}", name) for name in folders or [""])


def _outputs(classes: Classes, folders: list[str] | None, n_outputs: int) -> list[int]:
    if classes is None:
        return list(range(n_outputs))
    if isinstance(classes, Mapping):
        outputs = _from_mapping(classes, folders)
    else:
        outputs = host_array(classes).tolist()
    valid = isinstance(outputs, list) and all(
        type(o) is int and 0 <= o < n_outputs for o in outputs
    )
    if not valid or not outputs or len(set(outputs)) < len(outputs):
        raise DataError(
            f"classes= must list different model outputs from 0 to {n_outputs - 1}, one for "
            f"each label, not {str(classes)[:200]}."
        )
    return outputs


def _from_mapping(classes: Mapping[Any, int], folders: list[str] | None) -> list[int]:
    by_name = all(isinstance(key, str) for key in classes)
    keys: Sequence[Any] = (folders or list(classes)) if by_name else range(len(classes))
    if missing := [key for key in keys if key not in classes]:
        raise DataError(f"classes= gives no model output for {missing[0]!r}. Add it.")
    return host_array([classes[key] for key in keys]).tolist()


def _imagenet() -> dict[str, tuple[int, str]]:
    from timm.data import ImageNetInfo  # slow to import, and rarely needed

    info = ImageNetInfo()
    return {
        wnid: (output, info.label_name_to_description(wnid).split(",")[0])
        for output, wnid in enumerate(info.label_names())
    }


def label_problem(labels: np.ndarray, predictions: np.ndarray) -> str | None:
    """Why the labels do not seem to mean the outputs that they are mapped to, if so."""
    labelled = labels > NO_LABEL
    labels, predictions = labels[labelled], predictions[labelled]
    present, group, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if not len(present):
        return None
    recall = np.bincount(group, labels == predictions) / counts
    chance = 1 / len(present)
    near_chance = min(chance + 0.1 * (1 - chance), 3 * chance) if len(present) > 1 else 0.1
    # A class that the model consistently calls by a name which no other class claims.
    pairs, votes = np.unique(np.stack([group, predictions]), axis=1, return_counts=True)
    majority = (votes >= 5) & (votes > 0.8 * counts[pairs[0]])
    source, usual = present[pairs[0, majority]], pairs[1, majority]
    swapped = (source != usual) & ~np.isin(usual, present[recall > 0.2])
    # A model may miss a rare class and still be right about what the labels mean.
    mostly_right = (labels == predictions).mean() > 0.75 and np.isin(predictions, present).all()
    if (recall.mean() >= near_chance or mostly_right) and swapped.sum() < max(1, len(present) / 10):
        return None
    example = ""
    if swapped.any():
        example = f" Label {source[swapped][0]} is mostly predicted as {usual[swapped][0]}."
    return (
        f"The labels do not seem to match the model's outputs: accuracy is {recall.mean():.0%}, "
        f"averaged over {len(present)} classes.{example} Pass classes=[...] (--classes) with the "
        "model output for each label, check the weights and the preprocessing, or fit by "
        "predicted class (unlabelled=True, --unlabelled)."
    )


def require_matching_labels(labels: np.ndarray, predictions: np.ndarray) -> None:
    """Refuse labels that do not seem to mean the outputs that they are mapped to."""
    if problem := label_problem(labels, predictions):
        raise DataError(problem)


def require_same_numbering(known: Sequence[str] | None, given: Sequence[str] | None) -> None:
    """Folders are numbered in order, so a missing one shifts the labels of those after it."""
    labels = {name: label for label, name in reversed(list(enumerate(known or ())))}
    for label, name in enumerate(given or ()):
        if name in labels and (known or ())[label : label + 1] not in ([name], (name,)):
            raise DataError(
                f"The class {name!r} has the label {label} in this data, but had {labels[name]}. "
                "Give both sets the same class folders; they may be empty."
            )
