"""What the rows of each task are called."""

from typing import NamedTuple

from pcx.data.labels import CONTRADICTED
from pcx.store.reader import RelevanceStore


class Words(NamedTuple):
    """The front end gets these too."""

    one: str = "sample"
    many: str = "samples"
    right: str = "predicted right"
    wrong: str = "contradicted"  # where the labels name no other class
    instead: str = "predicted"  # before the model's class, where they do
    errors: str = "Wrong predictions"
    caveat: str = ""


_ANNOTATED = Words(
    right="confirmed by the annotations",
    instead="taken for",
    errors="Contradicted by the annotations",
)
_PREDICTIONS = Words("prediction", "predictions", "confirmed by the labels")
_WORDS = {
    "detection": _ANNOTATED._replace(
        one="box",
        many="boxes",
        caveat="Only what the model finds is judged. A missed object is never validated.",
    ),
    "segmentation": _ANNOTATED._replace(
        one="region",
        many="regions",
        caveat="Only what the model finds is judged. A missed region is never validated.",
    ),
    "multilabel": _PREDICTIONS._replace(
        errors="Contradicted by the labels",
        caveat="Each predicted label of a sample is judged by itself.",
    ),
    "regression": _PREDICTIONS._replace(
        right="within the tolerance",
        wrong="too far off",
        errors="Beyond the tolerance",
        caveat="The classes are ranges of the predicted value.",
    ),
    "custom": _PREDICTIONS,
}


def words_for(store: RelevanceStore) -> Words:
    return _WORDS.get(store.task_name, Words())


def caption_of(store: RelevanceStore, row: int) -> str:
    """A stored row's class or value, and what its labels say against it."""
    words, names = words_for(store), store.classes.names
    label, predicted, value = store.targets[row], store.predictions[row], store.rows()[row].value
    parts = [names[label] if value is None else f"{value[0]:.4g} ({names[label]})"]
    if predicted != label:
        parts.append(f"{words.instead} {names[predicted]}")
    if store.labels[row] == CONTRADICTED:
        parts.append(words.wrong)
    return ", ".join(parts)
