"""The mixtures of all classes, of which only those in use are in memory."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pcx.prototypes.mixture import PrototypeMixture
from pcx.store.classes import ClassFolder
from pcx.store.runs import Shelf

WHOLE_BYTES = 64_000_000  # up to this, all are read at once, and no longer need their file
_CACHE_BYTES = 1_000_000_000


class Mixtures(Mapping[int, PrototypeMixture]):
    """By label."""

    def __init__(self, states: Mapping[str, Any]) -> None:
        self._labels = dict.fromkeys(sorted(map(int, states)))
        self._recent: dict[int, PrototypeMixture] = {}
        self.states: Mapping[str, Any] = {}
        self.move_to(states)

    def move_to(self, states: Mapping[str, Any]) -> None:
        """Read from here from now on. A folder that held them so far is deleted."""
        earlier, self.states, self._room = self.states, states, len(states)
        if isinstance(states, Shelf) and states.size <= WHOLE_BYTES:
            self.move_to(dict(states))
        elif isinstance(states, Shelf):
            self._room = max(1, _CACHE_BYTES * len(states) // states.size)
        if isinstance(earlier, ClassFolder):
            earlier.discard()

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
