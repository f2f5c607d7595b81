"""How far a sample lies from its nearest training samples, at one depth of the network."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

_NEIGHBOURS = 5
_MOST_REFERENCES, _ROWS_AT_ONCE = 2048, 4096
# In mean variances. It scales down the few widest directions, in which a network that has
# memorised its labels sets its training samples apart, and leaves the others as they are.
_RIDGE = 2.0


class HeldOut(NamedTuple):
    """For each training sample, what the samples of the other folds say of it."""

    log_distance: np.ndarray
    neighbour: np.ndarray  # the nearest


@dataclass
class Neighbours:
    """The log of the mean squared distance to the nearest references, after whitening."""

    centre: Tensor
    whitening: Tensor
    references: Tensor

    def __post_init__(self) -> None:
        self._squares = self.references.square().sum(1)

    @classmethod
    def of(cls, points: np.ndarray) -> Self:
        values = torch.from_numpy(points)
        centre = values.mean(0)
        deviations = values - centre
        covariance = (deviations.T @ deviations).double() / len(values)
        variances = covariance.diagonal()
        ridge = _RIDGE * variances.sum() / max(1, int(variances.count_nonzero()))
        variances += ridge if ridge > 0 else 1.0
        identity = torch.eye(len(covariance), dtype=torch.float64)
        root = torch.linalg.cholesky(covariance)
        whitening = (
            torch.linalg.solve_triangular(root, identity, upper=False).T.float().contiguous()
        )
        return cls(centre, whitening, deviations @ whitening)

    def nearest(self, points: np.ndarray) -> HeldOut:
        """Each point's log-distance, and its nearest reference."""
        distances, neighbours = [], []
        with torch.autocast("cpu", enabled=False):
            for some in torch.from_numpy(points).split(_ROWS_AT_ONCE):
                white = (some - self.centre) @ self.whitening
                partial = torch.addmm(self._squares, white, self.references.T, alpha=-2)
                least, places = partial.topk(min(_NEIGHBOURS, len(self.references)), largest=False)
                distances.append(least.mean(1) + white.square().sum(1))
                neighbours.append(places[:, 0])
        # Below this, float32 cannot tell a distance from zero.
        smallest = 1e-4 * max(float(self._squares.mean()), 1e-6)
        log_distance = torch.cat(distances).nan_to_num(torch.inf).clamp(smallest, 1e30).log()
        return HeldOut(log_distance.double().numpy(), torch.cat(neighbours).numpy())

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name).numpy() for name in self.__dataclass_fields__}

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        return cls(**{name: torch.from_numpy(values) for name, values in state.items()})


def cross_fitted_neighbours(
    read: Callable[[np.ndarray], np.ndarray], fold: np.ndarray, seed: int
) -> tuple[Neighbours, HeldOut]:
    """Fit on a bounded sample of the rows, and measure each row without its own fold."""
    chosen = np.sort(np.random.default_rng(seed).permutation(len(fold))[:_MOST_REFERENCES])
    points = read(chosen)
    held_out = HeldOut(np.full(len(fold), np.nan), np.arange(len(fold)))
    others = {number: fold[chosen] != number for number in np.unique(fold)}
    models = {number: Neighbours.of(points[kept]) for number, kept in others.items() if kept.any()}
    for start in range(0, len(fold), 8 * _ROWS_AT_ONCE):
        rows = np.arange(start, min(start + 8 * _ROWS_AT_ONCE, len(fold)))
        values = read(rows)
        for number, model in models.items():
            in_fold = fold[rows] == number
            found = model.nearest(values[in_fold])
            held_out.log_distance[rows[in_fold]] = found.log_distance
            held_out.neighbour[rows[in_fold]] = chosen[others[number]][found.neighbour]
    return Neighbours.of(points), held_out
