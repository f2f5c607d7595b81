"""What the rows of each task are, and which checks they do not allow."""

import numpy as np

from pcx.data.labels import NO_LABEL
from pcx.store.reader import RelevanceStore

_NOT_FOR = {
    (
        "multilabel",
        "foreign groups",
    ): "In a multi-label task, a sample's other labels set it apart.",
    ("regression", "foreign groups"): "In a regression, a range is no class with a usual look.",
    ("regression", "shared strategies"): "In a regression, ranges share them by nature.",
}


def is_classifier(store: RelevanceStore) -> bool:
    """Whether each sample has one row, and one class. That holds for an embedding too."""
    return not store.fingerprint.get("task")


def why_not(store: RelevanceStore, check: str) -> str | None:
    """The reason that a check has no meaning for the store's task, if there is one."""
    if check == "shared strategies" and _has_clusters(store):
        return "In an embedding without labels, clusters share them by nature."
    return _NOT_FOR.get((store.task_name, check))


def is_background(store: RelevanceStore, label: int) -> bool:
    """Whether the class is all that a segmenter finds around its objects, and so has no kinds."""
    name = store.classes.names[label].strip("_").lower()
    return store.task_name == "segmentation" and name == "background"


def _has_clusters(store: RelevanceStore) -> bool:
    task = store.description.get("task") or {}
    is_fitted = store.task_name == "embedding" and not task.get("zero_shot")
    return is_fitted and bool((store.labels == NO_LABEL).all())


def one_of_each_sample(store: RelevanceStore, rows: np.ndarray) -> np.ndarray:
    """A random one, since the rows of a sample are no independent evidence."""
    shuffled = np.random.default_rng(0).permutation(rows)
    return np.sort(shuffled[np.unique(store.indices[shuffled], return_index=True)[1]])
