"""How much of each factor of a box or a region comes from outside of it.

A late layer's positions cannot tell, since each of them sees much of the image. So the outside is
blanked, and the context is the relevance that the factor loses.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from pcx.concepts.factors.dictionary import FactorBasis
from pcx.concepts.factors.reading import Reader, Reading
from pcx.data.batches import Inputs, main_input, map_tensors
from pcx.data.rows import Rows
from pcx.data.sources import Indexed
from pcx.model.regions import coverage

_FEWEST_TARGETS = 6  # of a class; each costs a forward pass


def clearest_users(shares: np.ndarray) -> np.ndarray:
    """A few places among `shares` (targets, factors): each factor's best, and perhaps its next."""
    ranked = np.argsort(-np.abs(shares), axis=0, kind="stable")
    count = max(_FEWEST_TARGETS, len(np.unique(ranked[0])))
    return np.array(list(dict.fromkeys(ranked.ravel().tolist()))[:count])


def context_shares(
    reader: Reader, source: Indexed, basis: FactorBasis, targets: Iterable[tuple[Rows, Reading]]
) -> np.ndarray:
    """Each factor's share from 0 to 1; NaN for one that these single targets do not use."""
    wholes, kept = [], []
    for row, reading in targets:
        alone = reader.activations(_without_context(source.load(row.index).inputs, row))
        whole, left = _by_factor(
            basis, reading.activations[0].T, alone[0].T, reading.gradients[0].T
        )
        scale = whole.sum().clamp_min(1e-30)
        wholes.append(whole / scale)
        kept.append(left / scale)
    return (1 - torch.stack(kept).sum(0) / torch.stack(wholes).sum(0)).clamp(0, 1).cpu().numpy()


def _without_context(inputs: Inputs, row: Rows) -> Inputs:
    image, box, mask = main_input(inputs), row.box, row.mask
    assert box is not None
    cells = None if mask is None else torch.from_numpy(mask)
    inside = coverage(torch.from_numpy(box), cells, image.shape[-2:])[0] > 0
    mean_colour = image.float().mean((-2, -1), keepdim=True).to(image.dtype)
    blanked = torch.where(inside.to(image.device), image, mean_colour)
    return map_tensors(inputs, lambda x: blanked if x is image else x)


def _by_factor(
    basis: FactorBasis, activations: Tensor, alone: Tensor, gradients: Tensor
) -> tuple[Tensor, Tensor]:
    """Each factor's relevance, for the class or against it, and how much stays without context.

    A neuron belongs to the factors as it does in the whole image. New codes would not do: a slight
    change hands one factor's relevance to a similar one, which would count as a loss.
    """
    with torch.no_grad():
        codes = basis.encode(activations).abs()
        units = torch.eye(codes.shape[1]).to(codes)
        directions = (basis.decode(units) - basis.decode(0 * units)).abs()
    per_unit = gradients.abs() / (codes @ directions).clamp_min(1e-12)
    sizes = activations.abs()
    left = (alone * activations.sign()).clamp_min(0).minimum(sizes)
    whole, kept = (codes * ((x * per_unit) @ directions.T) for x in (sizes, left))
    return whole.sum(0), kept.sum(0)
