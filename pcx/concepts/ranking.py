"""Reference samples and inverse search, from the columns that extraction has stored."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from pcx.data.table import LayerNames
from pcx.errors import DataError
from pcx.prototypes.matching import by_class
from pcx.store.reader import RelevanceStore

By = Literal["relevance", "activation"]

_VALUES_AT_ONCE = 8_000_000


class Ranking(NamedTuple):
    """The best samples for some concepts, each `(count, concepts)`, best first."""

    rows: np.ndarray
    values: np.ndarray


def rank(
    store: RelevanceStore,
    layer: LayerNames,
    concepts: Sequence[int] | slice,
    count: int,
    by: By = "relevance",
    rows: np.ndarray | None = None,
    as_shares: bool = False,
) -> Ranking:
    """Rank `rows` (by default all) by each concept's share of relevance, or its mean activation.

    `as_shares` L1-normalises activations too. Of equal samples, the earlier comes first.
    """
    if by not in ("relevance", "activation"):
        raise DataError(f"by must be 'relevance' or 'activation', not {by!r}.")
    if count < 1:
        raise DataError(f"count must be at least 1, not {count}.")
    read = store.vectors if by == "relevance" else store.activations
    rows = np.arange(len(store)) if rows is None else rows
    empty = read(layer, slice(0, 0))
    best = Ranking(empty[:, concepts].astype(int), empty[:, concepts])
    step = max(1, _VALUES_AT_ONCE // empty.shape[1])
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        values = read(layer, part)
        if as_shares and by == "activation":
            values /= np.abs(values).sum(1, keepdims=True) + 1e-10
        values = values[:, concepts]
        candidates = np.vstack([best.rows, np.broadcast_to(part[:, None], values.shape)])
        values = np.vstack([best.values, values])
        order = np.argsort(-values, axis=0, kind="stable")[:count]
        best = Ranking(
            np.take_along_axis(candidates, order, 0), np.take_along_axis(values, order, 0)
        )
    return best


def classes_using(
    store: RelevanceStore, layer: LayerNames, concept: int, by: By, top: int
) -> pd.DataFrame:
    """Each class with the mean value of its `top` samples for the concept, and their rows."""
    found = [
        (label, rank(store, layer, [concept], top, by, rows))
        for label, rows in by_class(store.targets)
    ]
    table = pd.DataFrame(
        {
            "label": label,
            "class_name": store.classes.names[label],
            "value": float(best.values.mean()),
            "samples": store.indices[best.rows[:, 0]],
        }
        for label, best in found
    )
    return table.sort_values("value", ascending=False, ignore_index=True, kind="stable")
