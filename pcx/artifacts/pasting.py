"""Transplants that copy a part of marked samples: marks, borders and backgrounds.

They work on values of shape (samples, channels, *positions).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.ndimage import binary_propagation
from torch import Tensor
from torch.nn import functional

from pcx.artifacts.observer import at_size

_FAINT = 0.08  # such a distance counts where it adjoins a clear one
_MOST_COLUMNS = 0.1  # rows that differ in more are another kind of row
_MOST_AREA = 0.75  # beyond it, too little of the recipient is left


@dataclass(frozen=True)
class Paste:
    """Copies the masked part of a random donor: to the same place, or anywhere if it `moves`."""

    donors: Tensor
    masks: Tensor  # (donors, 1, *positions)
    moves: bool
    what: str
    stand_ins: Tensor | None = None  # donors without the artifact, if the masks hold more than it

    def __call__(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        chosen = torch.from_numpy(rng.integers(len(self.donors), size=len(x)))
        size = tuple(x.shape[2:])
        donors, masks = at_size(self.donors[chosen], size), at_size(self.masks[chosen], size) > 0.5
        for donor, mask in zip(donors, masks, strict=True) if self.moves else ():
            shifts, axes = _shifts_within(mask[0], rng), list(range(1, mask.ndim))
            donor[:], mask[:] = donor.roll(shifts, axes), mask.roll(shifts, axes)
        return torch.where(masks.to(x.device), donors.to(x), x)

    @property
    def content(self) -> float:
        """The share of what sets its donors apart from one another that it copies."""
        variation = (self.donors - self.donors.mean(0)).square()
        return float((variation * self.masks).sum() / variation.sum().clamp_min(1e-30))

    def control(self) -> Self | None:
        """The same cuts from samples without the artifact."""
        if self.stand_ins is None:
            return None
        turns = torch.arange(len(self.donors)) % len(self.stand_ins)
        return replace(self, donors=self.stand_ins[turns])

    def split(self) -> tuple[Self, Self]:
        """With two thirds of the donors, and with the rest."""
        is_second = torch.arange(len(self.donors)) % 3 == 1
        first, second = (
            replace(self, donors=self.donors[rows], masks=self.masks[rows])
            for rows in (~is_second, is_second)
        )
        return first, second


def _shifts_within(mask: Tensor, rng: np.random.Generator) -> list[int]:
    places = mask.nonzero()
    if not len(places):
        return [0] * mask.ndim
    ends = zip(places.amin(0).tolist(), places.amax(0).tolist(), mask.shape, strict=True)
    return [int(rng.integers(-first, size - last)) for first, last, size in ends]


def fixed_paste(marked: Tensor, clean: Tensor, is_table: bool) -> Paste | None:
    """Paste the positions whose values are distributed differently with the artifact."""
    floor = 0.01 * clean.var() + 1e-12
    (inside, mean_inside), (outside, mean_outside) = (
        torch.var_mean(x, 0, correction=0) for x in (marked, clean)
    )
    inside, outside = inside + floor, outside + floor
    # The Bhattacharyya distance of two Gaussians.
    distance = (mean_inside - mean_outside).square() / (4 * (inside + outside))
    distance += ((inside + outside) / (2 * (inside * outside).sqrt())).log() / 2
    distance = distance.mean(0)[None, None]
    by_chance = (1 / len(marked) + 1 / len(clean)) / 4
    if not is_table:
        distance = _smoothed(distance)
    is_different = (distance > max(5 * by_chance, _FAINT))[0, 0].numpy()
    is_clear = (distance > 0.15 * distance.max())[0, 0].numpy() & is_different
    whole = is_clear if is_table else binary_propagation(is_clear, mask=is_different)
    mask = torch.from_numpy(whole)[None, None]
    area = float(mask.float().mean())
    if not 0 < area <= (max(_MOST_COLUMNS, 1 / mask.numel()) if is_table else _MOST_AREA):
        return None
    columns = ", ".join(map(str, np.flatnonzero(whole)[:5].tolist()))
    what = f"unusual values in column {columns}" if is_table else _name_of(mask[0, 0])
    return Paste(marked, mask.float().expand(len(marked), *mask.shape[1:]), False, what)


def _smoothed(x: Tensor) -> Tensor:
    width = max(x.shape[2:]) // 64 * 2 + 1
    pool = getattr(functional, f"avg_pool{x.ndim - 2}d")
    return x if min(x.shape[2:]) < width else pool(x, width, 1, width // 2, False, False)


def _name_of(mask: Tensor) -> str:
    edges = [mask.select(axis, end) for axis in range(mask.ndim) for end in (0, -1)]
    if mask.ndim == 1 or max(float(edge.float().mean()) for edge in edges) < 0.6:
        return "a mark in a fixed place"
    return "a background" if mask.float().mean() > 0.35 else "a border"


def moving_paste(marked: Tensor, clean: Tensor, maps: np.ndarray, usual: float) -> Paste | None:
    """Paste where a pattern responds in each donor.

    `maps` is (donors, *cells), and clean samples seldom respond more than `usual`.
    """
    cells = np.array([_around_the_peak(each, usual) for each in maps], np.float32)
    masks = (at_size(torch.from_numpy(cells)[:, None], tuple(marked.shape[2:])) > 0.3).float()
    area = float(masks.mean())
    if area > _MOST_AREA:
        return None
    overlap = float((masks.mean(0) * masks).sum() / masks.sum().clamp_min(1))
    if area > 0.25:
        return Paste(marked, masks, False, "a background", clean)
    moves = overlap < 0.5
    what = "a mark that moves" if moves else "a mark in a fixed place"
    return Paste(marked, masks, moves, what, clean)


def _around_the_peak(responses: np.ndarray, usual: float) -> np.ndarray:
    """The unusual cells that hang together with a strong one."""
    is_unusual = responses >= min(usual, responses.max())
    is_strong = responses >= (responses.max() + min(usual, responses.max())) / 2
    return binary_propagation(is_strong, np.ones((3,) * responses.ndim), is_unusual)
