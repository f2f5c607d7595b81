"""The stored features of a run that do not depend on a sample's label."""

from collections.abc import Iterator

import numpy as np
from sklearn.preprocessing import normalize

from pcx.data.rows import Rows

_BLOCK = 20_000
_MOST_VALUES = 512
_ACTIVATIONS = "(activations)"


def depths_of(rows: Rows) -> list[str]:
    """From the earliest to the last. Format version 1 has only the layer's activations."""
    return rows.depth_names or [_ACTIVATIONS]


def features(rows: Rows, depth: str) -> np.ndarray:
    if depth != _ACTIVATIONS:
        return rows.depth(depth)
    values = rows.activations
    values = np.sign(values) * np.sqrt(np.abs(values))
    if values.shape[1] <= _MOST_VALUES:
        return values
    return values @ np.random.default_rng(0).standard_normal((values.shape[1], _MOST_VALUES), "f")


def in_blocks(rows: Rows) -> Iterator[slice]:
    """Parts that can be read at once, however large the store."""
    return (slice(start, start + _BLOCK) for start in range(0, len(rows), _BLOCK))


def main_directions(rows: Rows, depth: str, count: int) -> np.ndarray:
    """Each row in the depth's leading principal components, at unit length."""
    sample = features(rows[:: max(1, len(rows) // _BLOCK)], depth)
    centre = sample.mean(0)
    axes = np.linalg.eigh((sample - centre).T @ (sample - centre))[1][:, -count:]
    parts = (normalize((features(rows[x], depth) - centre) @ axes) for x in in_blocks(rows))
    return np.concatenate(list(parts), dtype=np.float32)
