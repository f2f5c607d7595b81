"""A number for each sample that changes with its content, index and label."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from pcx.data.batches import Batch


def batch_checksums(batch: Batch) -> np.ndarray:
    """Compute the checksum of each row from its tensors."""
    count = len(batch.indices)
    values = [batch.inputs] if isinstance(batch.inputs, Tensor) else batch.inputs.values()
    tensors = [
        value.detach().cpu()
        for value in values
        if isinstance(value, Tensor) and value.shape[:1] == (count,)
    ]
    contents = (
        b"".join(xxhash.xxh3_64_digest(_bytes_of(tensor[row])) for tensor in tensors)
        for row in range(count)
    )
    return content_checksums(contents, batch.indices, batch.labels)


def _bytes_of(x: Tensor) -> memoryview:
    return x.contiguous().view(-1).view(torch.uint8).numpy().data


def digest(values: Tensor | np.ndarray) -> int:
    """Compute a number for an annotation, which is too large to be written out as labels are."""
    return xxhash.xxh3_64_intdigest(np.asarray(values).tobytes())


def content_checksums(contents: Iterable[Any], indices: np.ndarray, labels: Any) -> np.ndarray:
    """Compute the checksum of each sample from its bytes."""
    labels = labels.tolist() if isinstance(labels, Tensor | np.ndarray) else labels
    if not isinstance(labels, list | tuple) or len(labels) != len(indices):
        labels = [None] * len(indices)
    checksums = []
    for content, index, label in zip(contents, indices, labels, strict=True):
        seed = xxhash.xxh32_intdigest(f"{index} {label}".encode())
        checksums.append(xxhash.xxh3_64_intdigest(content, seed))
    return np.array(checksums, np.uint64)
