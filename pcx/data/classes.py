"""Which model output stands for which label."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pcx.data.batches import Batch
from pcx.data.labels import NO_LABEL, SIGNS, as_python, label_array
from pcx.data.lists import read_class_names
from pcx.errors import DataError
from pcx.support.devices import host_array
from pcx.support.limits import MAX_CLASSES

Classes = Sequence[int] | Mapping[Any, int] | np.ndarray | Tensor | None
NO_CLASS = "(no label)"  # the last class of a multi-label task, which has the label -1


@dataclass(frozen=True)
class ClassMap:
    """`outputs[label]` is the model output for a label, and `names[label]` its name.

    A task with classes of its own reads all `outputs`, and has other `names`. Where the data's
    labels are not the class numbers, but strings or other integers, they are `values`.
    """

    outputs: list[int]
    names: list[str]
    values: list[Any] | None = None

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def output_array(self) -> np.ndarray:
        return np.asarray(self.outputs)

    @property
    def as_option(self) -> Classes:
        """The `classes=` that gives this map."""
        if self.values is None:
            return self.outputs
        return dict(zip(self.values, self.outputs, strict=True))

    def numbers(self, batch: Batch) -> np.ndarray:
        """Give a batch's labels as class numbers, or `NO_LABEL`."""
        names_are_distinct = len(set(self.names)) == len(self.names)
        return label_array(batch, self.values or (self.names if names_are_distinct else None))

    def in_words(self, label: int) -> str:
        """A class's name for a sentence, in which a bare number would be hard to read."""
        name = self.names[label]
        return f"class {name}" if name.lstrip("-").isdecimal() else name

    def in_data_labels(self, numbers: np.ndarray) -> np.ndarray:
        """Give class numbers as the data's labels. `NO_LABEL` becomes "", or an unused integer."""
        if self.names[-1] == NO_CLASS:
            return np.where(numbers == len(self) - 1, NO_LABEL, numbers)
        if self.values is None:
            return numbers
        unused = (number for number in chain([NO_LABEL], count()) if number not in self.values)
        no_class = "" if isinstance(self.values[0], str) else next(unused)
        return np.array([*self.values, no_class])[numbers]

    def label(self, name_or_label: Any) -> int:
        """Give the number of the class with this label, name or number."""
        name_or_label = as_python(name_or_label)
        if isinstance(name_or_label, list) and len(name_or_label) == 1:
            (name_or_label,) = name_or_label
        if isinstance(name_or_label, bool | float) and float(name_or_label).is_integer():
            name_or_label = int(name_or_label)
        if self.names[-1] == NO_CLASS and name_or_label == NO_LABEL:
            return len(self) - 1
        if self.values and name_or_label in self.values:
            return self.values.index(name_or_label)
        if isinstance(name_or_label, str) and name_or_label in self.names:
            if len(same := [i for i, n in enumerate(self.names) if n == name_or_label]) > 1:
                raise DataError(f"The labels {same} are all called {name_or_label!r}. Give one.")
            return self.names.index(name_or_label)
        if self.values and str(name_or_label).isdecimal() and int(name_or_label) in self.values:
            return self.values.index(int(name_or_label))
        if str(name_or_label).isdecimal() and int(name_or_label) < len(self):
            return int(name_or_label)
        known = f"among {self.values!s:.200}" if self.values else f"from 0 to {len(self) - 1}"
        raise DataError(
            f"There is no class {name_or_label!r}. Give a label {known}, or a name such as "
            f"{self.names[0]!r}."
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
        return replace(self, names=list(map(known.get, self.outputs, self.names, strict=True)))

    def require_known(self, labels: np.ndarray, indices: np.ndarray) -> None:
        if (unknown := (labels < NO_LABEL) | (labels >= len(self))).any():
            row = unknown.argmax()
            raise DataError(
                f"Sample {indices[row]} has the label {labels[row]}, but labels run from 0 to "
                f"{len(self) - 1}. Pass classes={{label: output}} with the model output for each "
                "label."
            )


def map_classes(
    classes: Classes,
    folders: list[str] | None,
    n_outputs: int,
    *,
    labelled: bool = True,
    names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    labels: Iterable[np.ndarray] = (),
) -> ClassMap:
    """Combine the user's `classes` with the data's folders. WordNet ids map by themselves.

    A class is called by `names`, else by its folder, else by the model's name for its output.
    Of the data's `labels`, only as many are read as it takes to tell their kind.
    """
    if n_outputs > MAX_CLASSES:
        raise DataError(f"The model has {n_outputs:,} outputs; the limit is {MAX_CLASSES:,}.")
    classes, names = as_python(classes), as_python(names)
    if not output_names or len(output_names) != n_outputs:
        output_names = None
    if folders and _has_other_integers(classes) and set(map(str, classes)) == set(folders):
        classes = {str(label): output for label, output in classes.items()}
    by_value = _outputs_by_value(classes, labels, n_outputs, folders, names, output_names)
    if by_value is not None:
        return _map_values(by_value, n_outputs, names)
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
    _require_name_for_each(names, outputs)
    others = [output_names[o] if output_names else str(i) for i, o in enumerate(outputs)]
    chosen = [str(name) for name in (folder_names if names is None else names)]
    return ClassMap(outputs, (chosen + others[len(chosen) :])[: len(outputs)])


def _require_name_for_each(names: Sequence[str] | None, outputs: list[int]) -> None:
    if names is not None and len(names) != len(outputs):
        raise DataError(
            f"class_names has {len(names)} names, but there are {len(outputs)} classes. Check its "
            f"first and last, {[*names[:1], *names[-1:]]}, for a title or a note."
        )


def _map_values(by_value: dict[Any, int], n_outputs: int, names: Sequence[str] | None) -> ClassMap:
    values = list(by_value)
    outputs = _outputs(list(by_value.values()), None, n_outputs)
    _require_name_for_each(names, outputs)
    if names is None or set(names) == set(values):
        names = values
    order = _numbering(values)
    return ClassMap(
        [outputs[i] for i in order], [str(names[i]) for i in order], [values[i] for i in order]
    )


def _numbering(values: list[Any]) -> list[int]:
    """Order labels so that one that could be a class number is that number: 1, 2, 3 as 3, 1, 2.

    An integer then means the same class, whether it is read as a label or as a class number.
    """
    numbers = range(len(values))
    fixed = {value: place for place, value in enumerate(values) if value in numbers}
    others = (place for place, value in enumerate(values) if value not in fixed)
    return [fixed[number] if number in fixed else next(others) for number in numbers]


def _has_other_integers(classes: Any) -> bool:
    """Whether `classes` maps integer labels that do not count from 0."""
    if not isinstance(classes, Mapping) or not all(isinstance(key, int) for key in classes):
        return False
    return set(classes) != set(range(len(classes)))


def _outputs_by_value(
    classes: Any,
    labels: Iterable[np.ndarray],
    n_outputs: int,
    folders: Sequence[str] | None,
    names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> dict[Any, int] | None:
    """Find the model output for each label, unless the labels are class numbers."""
    if _has_other_integers(classes):
        return dict(sorted(classes.items()))
    parts = iter(labels)
    first = next(parts, None)
    if first is None:
        return None
    if first.dtype.kind != "U":
        outputs = _outputs(classes, list(folders or ()), n_outputs)
        if folders or len(outputs) != len(SIGNS) or not _are_signs(chain([first], parts)):
            return None
        return dict(zip(SIGNS, outputs, strict=True))
    if isinstance(classes, Mapping) and all(isinstance(key, str) for key in classes):
        return dict(classes)
    outputs = _outputs(classes, None, n_outputs)
    present = {str(label) for part in chain([first], parts) for label in part}
    orders = (
        names,
        output_names and [output_names[output] for output in outputs],
        folders,
        [str(number) for number in range(len(outputs))],
        sorted(present, key=int if all(map(str.isdecimal, present)) else str),
    )
    for order in orders:
        if order and present <= set(order) and len(set(order)) == len(order) == len(outputs):
            return dict(zip(order, outputs, strict=True))
    raise DataError(
        f"Found the {len(present)} labels {sorted(present)!s:.200}, but there are {len(outputs)} "
        "classes. Pass classes={label: output} with the model output for each label."
    )


def _are_signs(labels: Iterable[np.ndarray]) -> bool:
    """Beside any other label than +1, and on its own, -1 means that a sample has none."""
    present = set()
    for part in labels:
        present.update(np.unique(part).tolist())
        if not present <= set(SIGNS):
            return False
    return present == set(SIGNS)


def sign_problem(labels: np.ndarray, classes: ClassMap) -> str | None:
    """Why the labels are unclear, if only a whole pass has shown them to be -1 and +1."""
    if classes.values is not None or len(classes) != len(SIGNS) or not _are_signs([labels]):
        return None
    return (
        "The labels are -1 and +1, and -1 could mean a class or no label. For a class, pass "
        "classes={-1: 0, 1: 1}."
    )


def class_names_of(given: Sequence[str] | str | Path | None) -> Sequence[str] | None:
    return read_class_names(Path(given)) if isinstance(given, str | Path) else given


def is_wordnet(folders: list[str] | None) -> bool:
    return all(re.fullmatch(r"[nN]\d{8}", name) for name in folders or [""])


def wordnet_names(ids: Sequence[str]) -> list[str]:
    """The names of those ids that are classes of ImageNet. Others stay as they are."""
    known = _imagenet()
    return [known[name.lower()][1] if name.lower() in known else name for name in ids]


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
        "predicted class (unlabelled=True, --unlabelled). For a model with no head, pass "
        "task='embedding'."
    )


def require_matching_labels(labels: np.ndarray, predictions: np.ndarray) -> None:
    """Refuse labels that do not seem to mean the outputs that they are mapped to."""
    if problem := label_problem(labels, predictions):
        raise DataError(problem)


def require_same_numbering(known: Sequence[str] | None, given: Sequence[str] | None) -> None:
    """Folders are numbered in order, so a missing one shifts the labels of those after it."""
    known, given = list(known or ()), list(given or ())
    remedy = "Give both sets the same class folders; they may be empty."
    for label, name in enumerate(given):
        if name and known[label : label + 1] != [name] and name in known:
            raise DataError(
                f"The class {name!r} has the label {label} in this data, but had "
                f"{known.index(name)}. {remedy}"
            )
    if set(known).isdisjoint(given):  # the classes are called in another way, such as by ids
        return
    for label, (old, new) in enumerate(zip(known, given, strict=False)):
        if old and new and old != new:  # COCO leaves some numbers unused
            raise DataError(f"The label {label} is {new!r} in this data, but was {old!r}. {remedy}")


def require_class_folders(known: Sequence[str], given: Sequence[str] | None) -> None:
    """Folders under other names can stand for the classes only if there is one for each."""
    require_same_numbering(known, given)
    if given and set(given).isdisjoint(known) and len(given) != len(known):
        raise DataError(
            f"The data has {len(given)} folders for {len(known)} classes. Give it one folder "
            "for each class; they may be empty."
        )
