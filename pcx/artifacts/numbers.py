"""The labels of a regression or a multi-label task, as the data has them."""

import numpy as np

from pcx.data.labels import CONTRADICTED, NO_LABEL
from pcx.data.sources import Indexed
from pcx.model.tasks import Regression
from pcx.store.reader import RelevanceStore

_AGREEMENT = 0.99  # rounding may move a few residuals across the tolerance


def numbers_of(source: Indexed, indices: np.ndarray, outputs: int) -> np.ndarray | None:
    """The labels as (samples, outputs); None if the data has none of that shape."""
    labels = source.restricted(indices).some_labels(len(indices))
    if labels is None or labels.dtype.kind not in "biuf" or labels.size != len(indices) * outputs:
        return None
    return labels.reshape(len(indices), outputs).astype(float)


def residuals_of(source: Indexed, store: RelevanceStore, task: Regression) -> np.ndarray | None:
    """Each row's label less its prediction; None unless the data has the labels of the fit."""
    assert task.tolerances is not None
    is_known = store.labels != NO_LABEL
    indices, sample = np.unique(store.indices, return_inverse=True)
    if not is_known.any() or (labels := numbers_of(source, indices, len(task.tolerances))) is None:
        return None
    output = store.targets // task.ranges
    residuals = labels[sample, output] - store.read("samples/value")
    agrees = (np.abs(residuals) > task.tolerances[output]) == (store.labels == CONTRADICTED)
    return np.where(is_known, residuals, np.nan) if agrees[is_known].mean() >= _AGREEMENT else None
