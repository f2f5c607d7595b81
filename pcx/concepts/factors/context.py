"""How much of each factor of a box or a region comes from outside of it.

A late layer's positions cannot tell, since each of them sees much of the image. So the outside is
blanked, and the context is the relevance that the factor loses.
"""

import numpy as np
import torch
from torch import Tensor

from pcx.concepts.factors.dictionary import FactorBasis
from pcx.concepts.factors.reading import Reader, Reading
from pcx.data.batches import Inputs, main_input, map_tensors
from pcx.data.sources import Indexed
from pcx.model.regions import pixels_of
from pcx.relevance.bases import relevance_of
from pcx.store.reader import RelevanceStore

_TARGETS = 6  # of a class; each costs a forward pass


class Context:
    """Measures a few of the stored `rows` as their readings come by."""

    def __init__(
        self, reader: Reader, source: Indexed, store: RelevanceStore, rows: np.ndarray
    ) -> None:
        self._reader, self._source, self._rows = reader, source, store.rows()
        count = _TARGETS if store.has("samples/box") else 0
        self._chosen = np.random.default_rng(0).permutation(rows)[:count]
        self._whole: list[Tensor] = []
        self._kept: list[Tensor] = []

    def measure(self, rows: np.ndarray, reading: Reading, basis: FactorBasis) -> None:
        for place in np.flatnonzero(np.isin(rows, self._chosen)):
            one = reading.take(np.array([place]))
            alone = self._reader.activations(self._without_context(rows[place]))
            whole, kept = (
                relevance_of(basis, x, one.gradients)[0, :-1].cpu()
                for x in (one.activations, alone)
            )
            # A factor may speak for the class or against it. What counts is how much of that stays.
            scale = whole.abs().sum().clamp_min(1e-30)
            self._whole.append(whole.abs().sum(1) / scale)
            self._kept.append((kept * whole.sign()).sum(1) / scale)

    def shares(self) -> np.ndarray | None:
        """Each factor's share from 0 to 1; NaN for one that these targets do not use."""
        if not self._whole:
            return None
        whole, kept = torch.stack(self._whole).sum(0), torch.stack(self._kept).sum(0)
        return torch.where(whole > 0, 1 - kept / whole, torch.nan).clamp(0, 1).numpy()

    def _without_context(self, row: int) -> Inputs:
        stored = self._rows[row]
        inputs = self._source.load(stored.index).inputs
        image, box, mask = main_input(inputs), stored.box, stored.mask
        assert box is not None
        inside = pixels_of(box[0], None if mask is None else mask[0], image.shape[-2:])
        mean_colour = image.float().mean((-2, -1), keepdim=True).to(image.dtype)
        blanked = torch.where(inside.to(image.device), image, mean_colour)
        return map_tensors(inputs, lambda x: blanked if x is image else x)
