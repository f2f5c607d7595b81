"""What a concept is, where it is not simply a channel."""

from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from pcx.errors import ModelError


@runtime_checkable
class ConceptBasis(Protocol):
    """Turns a layer's activations into concepts, and back. Channels are the identity.

    Any object with `encode` and `decode` will do, such as a sparse autoencoder. pcx adds one last
    concept, the remainder, for the relevance that the codes leave out. So the concepts always add
    up to the layer's relevance, and the model itself is never changed.
    """

    def encode(self, activations: Tensor) -> Tensor:
        """Say how much of each concept there is at each position.

        Parameters
        ----------
        activations : Tensor of shape (positions, channels)

        Returns
        -------
        Tensor of shape (positions, concepts)
        """

    def decode(self, codes: Tensor) -> Tensor:
        """Rebuild the activations. This must be linear in the codes, apart from an offset.

        Parameters
        ----------
        codes : Tensor of shape (positions, concepts)

        Returns
        -------
        Tensor of shape (positions, channels)
        """


class Directions:
    """Concepts that are directions among a layer's channels, with least-squares codes.

    Parameters
    ----------
    vectors : array of shape (concepts, channels)
        One direction in each row. They need be neither orthogonal nor of unit length.

    Examples
    --------
    >>> basis = Directions([[1.0, 1.0], [1.0, -1.0]])
    >>> basis.encode(torch.tensor([[3.0, 1.0]])).round()
    tensor([[2., 1.]])
    """

    def __init__(self, vectors: Any) -> None:
        self.vectors = torch.as_tensor(vectors).detach().cpu().float().clone()
        if self.vectors.ndim != 2 or not self.vectors.isfinite().all():
            raise ModelError(
                "Directions takes finite numbers of shape (concepts, channels), not of shape "
                f"{tuple(self.vectors.shape)}."
            )
        self._inverse = torch.linalg.pinv(self.vectors.double()).float()

    def encode(self, activations: Tensor) -> Tensor:
        """Give the least-squares codes (positions, concepts) of (positions, channels)."""
        return activations @ self._inverse.to(activations)

    def decode(self, codes: Tensor) -> Tensor:
        """Give the activations (positions, channels) that (positions, concepts) add up to."""
        return codes @ self.vectors.to(codes)


def codes_of(basis: ConceptBasis, activations: Tensor) -> Tensor:
    """Each concept's code, and last the size of the remainder. Both have concepts on axis 1."""
    flat = _by_position(activations)
    codes = basis.encode(flat)
    remainder = (flat - basis.decode(codes)).norm(dim=1, keepdim=True)
    if not codes.requires_grad:  # the remainder alone would give a wrong gradient
        remainder = remainder.detach()
    return _by_sample(torch.cat([codes, remainder], 1), activations)


def relevance_of(basis: ConceptBasis, activations: Tensor, signal: Tensor) -> Tensor:
    """Each concept's relevance: its code, times the signal along its direction."""
    flat, flat_signal = _by_position(activations.detach()), _by_position(signal.detach())
    with torch.no_grad():
        codes = basis.encode(flat)
    with torch.enable_grad():
        tracked = codes.clone().requires_grad_()
        (along,) = torch.autograd.grad(basis.decode(tracked), tracked, flat_signal)
    relevance = codes * along
    remainder = (flat * flat_signal).sum(1, keepdim=True) - relevance.sum(1, keepdim=True)
    return _by_sample(torch.cat([relevance, remainder], 1), activations)


def part_of(basis: ConceptBasis, activations: Tensor, concepts: list[int]) -> Tensor:
    """The part of the activations that these concepts make up."""
    flat = _by_position(activations)
    with torch.no_grad():
        codes = basis.encode(flat)
        chosen = torch.zeros(codes.shape[1] + 1, dtype=torch.bool, device=flat.device)
        chosen[concepts] = True
        offset = basis.decode(torch.zeros_like(codes[:1]))
        part = basis.decode(codes * chosen[:-1]) - offset
        if chosen[-1]:
            part += flat - (basis.decode(codes) - offset)
    return _by_sample(part, activations)


def _by_position(values: Tensor) -> Tensor:
    return values.float().movedim(1, -1).reshape(-1, values.shape[1])


def _by_sample(flat: Tensor, like: Tensor) -> Tensor:
    return flat.reshape(len(like), *like.shape[2:], -1).movedim(-1, 1)
