"""The one cache for all that is made from a model."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import nn

from pcx.errors import ModelError
from pcx.relevance.engine import Engine
from pcx.relevance.private import NO_ROOM, is_out_of_memory, unwrap
from pcx.relevance.probe import written_by_forward
from pcx.relevance.state import WEIGHTS, Place, State, differences, state_of

T = TypeVar("T")


class WeightCache:
    """Private copies and the like, which are dropped when the model changes.

    A private copy carries hooks during a pass, so passes from several threads take turns at `lock`.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._state: State = {}
        self._state_by_buffer: State = {}  # slower to read, but it tells what has changed
        self._written: set[Place] = set()  # what the model only notes down as it runs
        self._values: dict[Hashable, Any] = {}
        self._compared: set[int] | None = None  # the ids of models, while `following_once`

    @contextmanager
    def following_once(self) -> Iterator[None]:
        """Within this, only the first `follow` reads the weights. Other threads wait."""
        with self.lock:
            outer = self._compared
            self._compared = set() if outer is None else outer
            try:
                yield
            finally:
                self._compared = outer

    def follow(self, model: nn.Module) -> None:
        """Forget everything if the model has changed since the last call."""
        try:
            with self.lock:
                if self._compared is None or id(model) not in self._compared:
                    self._compare(unwrap(model))
                if self._compared is not None:
                    self._compared.add(id(model))
        except RuntimeError as error:
            if is_out_of_memory(error):  # the checksums need far less room than a copy
                raise ModelError(NO_ROOM) from error
            raise

    def _compare(self, model: nn.Module) -> None:
        if state_of(model, self._written) == self._state:
            return
        now = state_of(model, self._written, by_buffer=True)
        changed = differences(now, self._state_by_buffer)
        written = set() if WEIGHTS in changed else self._written_by_forward()
        if not all(_lies_in(place, written) for place in changed):
            self._values, written = {}, set()
        if written != self._written:
            now = state_of(model, written, by_buffer=True)
        self._state = state_of(model, written)
        self._state_by_buffer, self._written = now, written

    def _written_by_forward(self) -> set[Place]:
        engines = self.engines()
        return written_by_forward(engines[0]) if engines else set()

    def engines(self) -> list[Engine]:
        with self.lock:
            return [value for value in self._values.values() if isinstance(value, Engine)]

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self.lock:
            if key not in self._values:
                self._values[key] = make()
            return self._values[key]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WeightCache, ()  # a copy makes its own


def _lies_in(place: Place, others: set[Place]) -> bool:
    return any(place[:length] in others for length in range(1, len(place) + 1))
