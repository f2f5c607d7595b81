"""Trying out whether a data set gives other samples each time, and which steps do that."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcx.data.augmentation import is_always_random, suspected_steps, without_steps
from pcx.data.batches import Batch, main_input
from pcx.data.checksums import batch_checksums
from pcx.data.seeding import borrowed_generators, next_draws, seed_generators

_FEW, _MANY = 3, 24  # samples to try, without and with a sign of randomness


@dataclass(frozen=True)
class Probe:
    """Loads a few samples of a data set under chosen seeds."""

    dataset: Any
    indices: np.ndarray
    read: Callable[[Any, np.ndarray], list[Batch]]

    def draws(self) -> bool:
        """Say whether loading takes numbers from a global generator."""
        with borrowed_generators():
            seed_generators(0)
            untouched = next_draws()
            seed_generators(0)
            self.read(self.dataset, np.unique(self._spread(_FEW)))
            return next_draws() != untouched

    def is_random(self) -> bool:
        """Say whether loading a sample twice can give two results."""
        draws, steps = self.draws(), suspected_steps(self.dataset)
        if draws and any(map(is_always_random, steps)):  # they may act too rarely to be seen
            return True
        return self.varies(_MANY if draws or steps else _FEW)

    def varies(self, count: int = _MANY, same_seed: bool = False) -> bool:
        """Say whether one of `count` samples differs when it is loaded again."""
        for seed, index in enumerate(self._spread(count)):
            first = self._sample(index, seed)
            again = self._sample(index, seed if same_seed else seed + count)
            if batch_checksums(first)[0] != batch_checksums(again)[0]:
                return True
        return False

    def without_random_steps(self) -> Any:
        """Copy the data set without them. A step that only looks random stays."""
        steps = suspected_steps(self.dataset)

        def is_random(step: Any) -> bool:
            others = [other for other in steps if other is not step]
            return replace(self, dataset=without_steps(self.dataset, others)).varies()

        return without_steps(
            self.dataset, [s for s in steps if is_always_random(s) or is_random(s)]
        )

    def is_plain_form(self, dataset: Any) -> bool:
        """Say whether `dataset` has fixed samples, of the shape, type and scale of these."""
        plain = replace(self, dataset=dataset)
        if plain.varies():
            return False
        augmented, fixed = self._inputs(), plain._inputs()
        if [(x.shape, x.dtype) for x in augmented] != [(x.shape, x.dtype) for x in fixed]:
            return False
        (spread, mean), (fixed_spread, fixed_mean) = _scale(augmented), _scale(fixed)
        low, high = sorted([spread, fixed_spread])
        return high <= 2 * low and abs(mean - fixed_mean) <= high

    def _inputs(self) -> list[Tensor]:
        samples = (self._sample(index, seed) for seed, index in enumerate(self._spread(_MANY)))
        return [main_input(sample.inputs) for sample in samples]

    def _spread(self, count: int) -> np.ndarray:
        return self.indices[np.linspace(0, len(self.indices) - 1, count).astype(int)]

    def _sample(self, index: int, seed: int) -> Batch:
        with borrowed_generators():
            seed_generators(seed)
            return self.read(self.dataset, np.array([index]))[0]


def _scale(samples: list[Tensor]) -> tuple[float, float]:
    spread, mean = torch.std_mean(torch.cat([x.flatten().float().nan_to_num() for x in samples]))
    return spread.item(), mean.item()
