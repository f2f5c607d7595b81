"""The mixtures of all classes, of which only those in use are in memory."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np

from pcx.prototypes.mixture import PrototypeMixture

WHOLE_BYTES = 64_000_000  # up to this, all are read at once, and no longer need their file
_CACHE_BYTES = 1_000_000_000
_RECENT_LOCK = threading.Lock()  # `predict` may be called from several threads


@runtime_checkable
class LazyStates(Protocol):
    """Mixtures that are read when they are asked for."""

    size: int  # of all, in bytes
    is_temporary: bool

    def read(self, label: str, name: str = "") -> Any:
        """A class's mixture, or one array of it."""


class Mixtures(Mapping[int, PrototypeMixture]):
    """Each class's mixture, by label."""

    def __init__(self, states: Mapping[str, Any]) -> None:
        self._labels = dict.fromkeys(sorted(map(int, states)))
        self._recent: dict[int, PrototypeMixture] = {}
        self.read_from(states)

    def read_from(self, states: Mapping[str, Any]) -> None:
        """Take the same mixtures from another place from now on."""
        self.states, self._room = states, len(states)
        if isinstance(states, LazyStates) and states.size <= WHOLE_BYTES:
            self.states = dict(states)
        elif isinstance(states, LazyStates):
            self._room = max(1, _CACHE_BYTES * len(states) // states.size)

    def __getstate__(self) -> dict[str, Any]:
        """A copy may outlive a temporary folder."""
        if isinstance(self.states, LazyStates) and self.states.is_temporary:
            return vars(self) | {"states": dict(self.states)}
        return vars(self)

    def __getitem__(self, label: int) -> PrototypeMixture:
        if label not in self._labels:
            raise KeyError(label)
        with _RECENT_LOCK:
            mixture = self._recent.pop(label, None)
            if mixture is None:
                mixture = PrototypeMixture.from_state(self.states[str(label)])
            self._recent[label] = mixture
            if len(self._recent) > self._room:
                del self._recent[next(iter(self._recent))]
        return mixture

    def means(self, label: int) -> np.ndarray:
        """A class's means, without reading its covariance."""
        if isinstance(self.states, LazyStates):
            return self.states.read(str(label), "means")
        return self.states[str(label)]["means"]

    def __contains__(self, label: object) -> bool:
        return label in self._labels

    def __iter__(self) -> Iterator[int]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)
