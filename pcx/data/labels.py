"""The labels of a batch as class numbers."""

import numpy as np
import torch
from torch import Tensor

from pcx.data.batches import Batch
from pcx.errors import DataError

NO_LABEL = -1
CONTRADICTED = -2  # the labels say that a target is wrong, but name no class in its place


def label_tensor(batch: Batch, device: torch.device) -> Tensor | None:
    """The batch's labels as they are, for a task to read. Images in no class folder have none."""
    try:
        labels = torch.as_tensor(batch.labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"A task takes labels that form a tensor, but a batch has {batch.labels!r:.80}."
        ) from error
    if labels.ndim == 1 and not labels.is_floating_point() and (labels == NO_LABEL).all():
        return None
    return labels.to(device)


def label_array(batch: Batch) -> np.ndarray:
    """The batch's labels as class numbers, or `NO_LABEL`."""
    count = len(batch.indices)
    if batch.labels is None:
        return np.full(count, NO_LABEL)
    labels = np.asarray(batch.labels.cpu() if isinstance(batch.labels, Tensor) else batch.labels)
    if labels.dtype.kind in "biuf" and labels.shape[:1] == (count,):
        labels = labels.reshape(count, -1).astype(np.float64)
        if labels.shape[1] == 1 and (labels == labels.round()).all():
            return labels[:, 0].astype(np.int64)
        if np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            return labels.argmax(1)
    raise DataError(
        f"Each sample needs one class number as its label, but a batch has {labels.flat[0]!r} "
        f"(shape {labels.shape}). Convert the labels, or fit by predicted class (unlabelled=True)."
    )
