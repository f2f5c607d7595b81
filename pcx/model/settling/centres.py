"""The centres of an embedding: from labels, from clusters or from words."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from pcx.data.batches import Batch
from pcx.data.classes import ClassMap, is_wordnet, map_classes, wordnet_names
from pcx.data.labels import NO_LABEL, given_labels
from pcx.data.sources import Indexed, InMemory
from pcx.errors import DataError, ModelError
from pcx.model.tasks import Embedding
from pcx.model.zero_shot import can_read_text, text_centres
from pcx.prototypes.centres import fit_centres

_SAMPLES, _OF_A_CLASS = 2_000, 50


def with_centres(
    task: Embedding,
    module: nn.Module,
    source: Indexed,
    names: Sequence[str] | None,
    labelled: bool,
    embed: Callable[[Indexed], np.ndarray],
) -> tuple[Embedding, ClassMap]:
    """Fit the task's centres, and give the classes that they stand for."""
    labels = _all_labels(source) if labelled else None
    if names is None and labels is not None and is_wordnet(source.class_names):
        names = wordnet_names(source.class_names or [])
        task = replace(task, zero_shot=bool(task.zero_shot))
    if task.zero_shot or (task.zero_shot is None and names and can_read_text(module)):
        classes = _classes(source, labels, names, _require_words(module, source, labels, names))
        weight, bias = (values.numpy() for values in text_centres(module, classes.names))
        return replace(task, zero_shot=True, weight=weight, bias=bias), classes
    rng = np.random.default_rng(0)
    if labels is None:
        if names:
            raise DataError(
                "Nothing says which cluster would have which of the class names: the data has no "
                "labels, and the model reads no text. Give labels or a CLIP, or leave them out."
            )
        weight, bias = fit_centres(embed(source.sampled(_SAMPLES, rng)), count=task.clusters)
        numbered = [f"cluster {number}" for number in range(len(weight))]
        classes = map_classes(None, None, len(weight), names=numbered)
    elif task.clusters != "auto":
        raise DataError(
            "With labels, the centres are the classes. For clusters, ignore the labels: "
            "PCX(..., unlabelled=True) or --unlabelled."
        )
    else:
        classes = _classes(source, labels, names, len(names or source.class_names or ()))
        numbers = classes.numbers(Batch({}, labels, source.indices))
        classes.require_known(numbers, source.indices)
        places = _some_of_each(numbers, max(_OF_A_CLASS, _SAMPLES // (4 * len(classes))), rng)
        embeddings = embed(source.restricted(source.indices[places]))
        weight, bias = fit_centres(embeddings, numbers[places], len(classes))
    return replace(task, zero_shot=False, weight=weight, bias=bias), classes


def _require_words(
    module: nn.Module, source: Indexed, labels: np.ndarray | None, names: Sequence[str] | None
) -> int:
    """Count the classes that have words to be read."""
    if not can_read_text(module):
        raise ModelError("Zero-shot needs a CLIP or SigLIP from load_model, or by its name.")
    words = names or (source.class_names if labels is not None else None)
    if words is None and labels is not None and labels.dtype.kind == "U":
        words = np.unique(labels).tolist()
    if not words:
        raise DataError("Zero-shot needs a name for each class. Pass class_names (--class-names).")
    return len(words)


def _classes(
    source: Indexed, labels: np.ndarray | None, names: Sequence[str] | None, count: int
) -> ClassMap:
    """`count` classes, or if that is 0, one for each label that there is."""
    if labels is None:
        return map_classes(None, None, count, labelled=False, names=names)
    outputs = None
    if not count:
        values = [value for value in np.unique(labels).tolist() if value != NO_LABEL]
        outputs, count = {value: place for place, value in enumerate(values)}, len(values)
    return map_classes(outputs, source.class_names, count, names=names, labels=[labels])


def _all_labels(source: Indexed) -> np.ndarray | None:
    """In the order of the samples. A rare class must not be missed, so all are read."""
    if source.some_labels(_SAMPLES if source.samples else 1) is None:
        return None
    if source.samples is not None or isinstance(source, InMemory):
        return np.concatenate(list(source.labels()))
    return np.concatenate([given_labels(source.load([index])) for index in source.indices.tolist()])


def _some_of_each(numbers: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The places of at most `count` random samples of each class, in ascending order."""
    order = np.lexsort([rng.random(len(numbers)), numbers])
    rank = np.arange(len(order)) - numbers[order].searchsorted(numbers[order])
    return np.sort(order[(rank < count) & (numbers[order] != NO_LABEL)])
