"""The samples that have a class, and those that they are compared with."""

import numpy as np

from pcx.data.classes import NO_CLASS
from pcx.data.labels import CONTRADICTED
from pcx.model.tasks import Regression, Task
from pcx.prototypes.matching import by_class
from pcx.store.reader import RelevanceStore


class Groups:
    """A sample counts once, whatever its number of rows. All are named by data set indices.

    In a regression the ranges on one side of the reference are one group, with the outermost's
    label.
    """

    def __init__(self, store: RelevanceStore, task: Task) -> None:
        self._store, self._group_of = store, np.arange(len(store.classes))
        if isinstance(task, Regression):
            lowest = self._group_of // task.ranges * task.ranges
            self._group_of = np.where(task.sides > 0, lowest + task.ranges - 1, lowest)
        self._groups = self._group_of[store.targets]
        # A range says what the model predicts, which no label can contradict.
        self._counts = (store.labels != CONTRADICTED) | isinstance(task, Regression)

    def members(self) -> dict[int, np.ndarray]:
        store, found = self._store, {}
        for label, rows in by_class(self._groups):
            indices = store.indices[rows[self._counts[rows]]]
            if len(indices) and store.classes.names[label] != NO_CLASS:
                found[label] = indices[np.sort(np.unique(indices, return_index=True)[1])]
        return found

    def lack(self, label: int, indices: np.ndarray) -> np.ndarray:
        """Whether each sample has no row of the class, not even a wrong one."""
        return ~np.isin(indices, self._store.indices[self._groups == self._group_of[label]])
