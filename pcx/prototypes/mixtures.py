"""The mixtures of all classes, of which only those in use are in memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pcx.prototypes.mixture import PrototypeMixture
from pcx.store.classes import ClassFolder
from pcx.store.runs import RunShelf, Shelf

WHOLE_BYTES = 64_000_000  # up to this, all are read at once, and no longer need their file
_CACHE_BYTES = 1_000_000_000


class Mixtures(Mapping[int, PrototypeMixture]):
    """By label."""

    def __init__(self, states: Mapping[str, Any]) -> None:
        self._labels = dict.fromkeys(sorted(map(int, states)))
        self._recent: dict[int, PrototypeMixture] = {}
        self._read_from(states)

    def _read_from(self, states: Mapping[str, Any]) -> None:
        self.states, self._room = states, len(states)
        if isinstance(states, Shelf) and states.size <= WHOLE_BYTES:
            self.states = dict(states)
        elif isinstance(states, Shelf):
            self._room = max(1, _CACHE_BYTES * len(states) // states.size)

    @contextmanager
    def moving_to(self, path: Path) -> Iterator[None]:
        """Around saving: the run file takes the place of a fit's folder, unless saving fails."""
        folder = self.states if isinstance(self.states, ClassFolder) else None
        try:
            yield
        except BaseException:
            if folder is not None:
                folder.keep()
            raise
        if folder is not None:
            self._read_from(RunShelf(path))

    def __getstate__(self) -> dict[str, Any]:
        """A copy may outlive the folder."""
        own = isinstance(self.states, ClassFolder)
        return vars(self) | ({"states": dict(self.states)} if own else {})

    def __getitem__(self, label: int) -> PrototypeMixture:
        if label not in self._labels:
            raise KeyError(label)
        mixture = self._recent.pop(label, None) or PrototypeMixture.from_state(
            self.states[str(label)]
        )
        self._recent[label] = mixture
        if len(self._recent) > self._room:
            del self._recent[next(iter(self._recent))]
        return mixture

    def means(self, label: int) -> np.ndarray:
        """Without reading the covariance."""
        if isinstance(self.states, Shelf):
            return self.states.read(str(label), "means")
        return self.states[str(label)]["means"]

    def __contains__(self, label: object) -> bool:
        return label in self._labels

    def __iter__(self) -> Iterator[int]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)
