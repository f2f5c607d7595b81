"""Directions whose non-negative mixtures rebuild a class's activations and their relevance."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional

from pcx.prototypes.selection import count_distinct
from pcx.relevance.bases import ConceptBasis

MAX_FACTORS = 12
_RIDGE = 0.01  # makes the codes unique, however alike two directions are
_STEPS = 300
_GRADIENT_RANK = 8


@dataclass(frozen=True, eq=False)
class Dictionary:
    """A `ConceptBasis` with non-negative codes.

    The codes minimise `|e|**2 + |emphasis @ e|**2` and a small ridge, where `e` is the activation
    that they leave out. `emphasis` spans the class's gradients, so little relevance is left out.
    """

    directions: np.ndarray  # (factors, channels), of unit length
    emphasis: np.ndarray  # (rank, channels)

    def encode(self, activations: Tensor) -> Tensor:
        """Solve all positions' non-negative least squares at once, by ADMM."""
        directions, identity = self.directions.astype(float), np.eye(len(self.directions))
        duals = directions + directions @ self.emphasis.T @ self.emphasis
        gram = duals @ directions.T + _RIDGE * identity
        lowest, highest = np.linalg.eigvalsh(gram)[[0, -1]]
        penalty = np.sqrt(lowest * highest)
        inverse = np.linalg.inv(gram + penalty * identity)
        start = activations.detach().cpu().float() @ torch.tensor(duals.T @ inverse).float()
        step, state = torch.tensor(penalty * inverse).float(), torch.zeros_like(start)
        for _ in range(_STEPS):  # the state is the codes plus their multipliers
            state = torch.addmm(start, state.abs(), step) + state.clamp_max(0)
        return state.clamp_min(0).to(activations)

    def decode(self, codes: Tensor) -> Tensor:
        return codes @ codes.new_tensor(self.directions)

    def likeness(self, activations: Tensor) -> Tensor:
        """The cosine to each direction. It picks clearer examples than the size of a code."""
        return functional.normalize(activations) @ activations.new_tensor(self.directions).T


@dataclass(frozen=True, eq=False)
class Selection:
    """Some of the concepts of a user's basis. The others count as the remainder."""

    basis: ConceptBasis
    concepts: list[int]
    size: int  # of the whole basis

    def encode(self, activations: Tensor) -> Tensor:
        return self.basis.encode(activations)[:, self.concepts]

    def decode(self, codes: Tensor) -> Tensor:
        whole = codes.new_zeros(len(codes), self.size)
        whole[:, self.concepts] = codes
        return self.basis.decode(whole)

    def likeness(self, activations: Tensor) -> Tensor:
        return self.encode(activations).detach().abs()


FactorBasis = Dictionary | Selection


@threadpool_limits.wrap(1)  # the thread pools of NumPy and scikit-learn would fight for the cores
def fit_dictionary(activations: np.ndarray, gradients: np.ndarray) -> Dictionary:
    """Fit on positions of shape (positions, channels), by k-means on their directions.

    Each direction is then the mean of real positions, also for signed activations.
    """
    points, gradients = normalize(activations), normalize(gradients)
    count = min(MAX_FACTORS, points.shape[1], count_distinct(points.round(3)))
    directions = normalize(KMeans(count, n_init=2, random_state=0).fit(points).cluster_centers_)
    return Dictionary(directions[directions.any(1)], _emphasis(points, gradients))


def _emphasis(points: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """A relative error in the relevance counts twice as much as one in the activation."""
    rank = min(_GRADIENT_RANK, *gradients.shape)
    _, strengths, axes = randomized_svd(gradients, rank, n_iter=2, random_state=0)
    relevance = np.linalg.norm((points * gradients).sum(1)) + 1e-6
    kept = strengths > 0.01 * strengths[0]
    return (2 * axes[kept] * strengths[kept, None] / relevance).astype(np.float32)
