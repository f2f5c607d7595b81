"""The one cache for all that is made from a model's weights."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import nn

from pcx.relevance.private import weights_version

T = TypeVar("T")


class WeightCache:
    """Private copies and the like, which are dropped when the model changes.

    A private copy carries hooks during a pass, so passes from several threads take turns at `lock`.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._version: object = None
        self._values: dict[Hashable, Any] = {}

    def follow(self, model: nn.Module) -> None:
        """Forget everything if the model has changed since the last call."""
        with self.lock:
            version = weights_version(model)
            if version != self._version:
                self._version, self._values = version, {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self.lock:
            if key not in self._values:
                self._values[key] = make()
            return self._values[key]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WeightCache, ()  # a copy makes its own
