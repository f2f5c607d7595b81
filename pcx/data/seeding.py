"""Random draws that repeat, and that leave the caller's generators as they were."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_IN_USE = threading.RLock()  # all threads share the global generators


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Put the global generators of Python, NumPy and torch back afterwards."""
    with _IN_USE, torch.random.fork_rng(devices=[]):
        python_state = random.getstate()
        numpy_state = np.random.get_state()  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


def seed_generators(seed: int) -> None:
    """Seed the global generators, but not those of a GPU."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)


def next_draws() -> tuple[float, float, float]:
    """Draw a number from each global generator, which tells its state."""
    return random.random(), np.random.random(), torch.rand(1, device="cpu").item()  # noqa: NPY002


class Seeded(torch.utils.data.Dataset[Any]):
    """A data set that seeds the generators with a sample's index before it loads that."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        seed_generators(index)
        return self.dataset[index]
