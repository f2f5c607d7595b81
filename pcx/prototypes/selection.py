"""How many prototypes a class has."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils.extmath import randomized_svd

from pcx.data.classes import ClassMap
from pcx.errors import PCXError


def prototype_count(asked: Any) -> int | None:
    """One class's number of prototypes. None lets pcx choose."""
    if isinstance(asked, str) and asked == "auto":
        return None
    if not isinstance(asked, Integral) or int(asked) < 1:
        raise PCXError(
            "n_prototypes must be a positive whole number, 'auto', or a mapping from classes to "
            f"those, not {asked!r}."
        )
    return int(asked)


def by_label(asked: Any, classes: ClassMap) -> Any:
    """`n_prototypes`, with labels in place of any class names."""
    if isinstance(asked, Mapping):
        return {classes.label(key): count for key, count in asked.items()}
    return asked


def principal_scores(vectors: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The samples' coordinates along their `count` main directions.

    Call it on one thread: the thread pools of NumPy and SciPy would fight for the cores.
    """
    centred = vectors - vectors.mean(0, dtype=np.float64)
    left, strengths, _ = randomized_svd(centred, count, n_iter=4, random_state=seed)
    return left * strengths


def count_distinct(vectors: np.ndarray) -> int:
    return len({hash(row.tobytes()) for row in vectors})
