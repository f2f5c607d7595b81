"""The linear map that takes an artifact out of a layer's values, position by position."""

import numpy as np
import torch
from torch import Tensor

from pcx.relevance.shift import pooled
from pcx.revise.direction import fit_svm

_CLEAN_WEIGHT = 6.0  # of leaving clean values alone, against restoring marked ones
_MOST_POSITIONS = 4096  # that are read of one batch


class Eraser:
    """Regresses what the artifact adds on the values themselves. On clean ones it adds nothing."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []
        self._count = 0
        self._means: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._count)

    def add(self, clean: Tensor, marked: Tensor) -> None:
        """Both are `(samples, channels, *positions)`, of the same samples."""
        self._means.append(torch.stack([pooled(x.float(), "mean").cpu() for x in (clean, marked)]))
        clean, marked = (x.movedim(1, -1).flatten(0, -2).float() for x in (clean, marked))
        step = len(clean) // _MOST_POSITIONS | 1
        clean, marked = clean[::step], marked[::step]
        added = marked - clean
        clean, marked = (torch.nn.functional.pad(x, (0, 1), value=1) for x in (clean, marked))
        sums = [marked.T @ marked, clean.T @ clean, marked.T @ added, added.square().sum()]
        sums = [x.cpu().double() for x in sums]
        self._sums = [a + b for a, b in zip(self._sums, sums, strict=True)] if self._sums else sums
        self._count += len(clean)

    def gate(self) -> tuple[Tensor, float]:
        """A classifier of the mean values that finds the artifact, and its held-out accuracy."""
        clean, marked = torch.cat(self._means, 1).numpy()
        cut = 3 * len(clean) // 4
        weights, bias = fit_svm(marked[:cut], clean[:cut])
        right = np.r_[marked[cut:] @ weights + bias > 0, clean[cut:] @ weights + bias <= 0]
        return torch.tensor(np.append(*fit_svm(marked, clean))), float(right.mean())

    def solve(self, is_gated: bool = False) -> tuple[Tensor, Tensor, float]:
        """Give the map's matrix and offset, and the share of what is added that it predicts.

        Behind a gate, it never meets clean values.
        """
        marked, clean, cross, size = self._sums
        moments, width = marked + (0 if is_gated else _CLEAN_WEIGHT) * clean, cross.shape[1]
        variance = (clean.diagonal() / self._count - (clean[-1] / self._count) ** 2)[:-1].mean()
        ridge = float(variance) * (0.3 * width + 1e-3 * self._count) + 1e-9
        weights = torch.linalg.solve(moments + torch.tensor([ridge] * width + [0]).diag(), cross)
        explained = float((weights * cross).sum() / size.clamp_min(1e-30))
        if not is_gated:
            # Regression shrinks. On average, all that is added must go, and nothing else.
            removed = (marked[-1] - clean[-1]) @ weights
            weights *= (cross[-1] @ cross[-1] / (removed @ cross[-1]).clamp_min(1e-30)).clamp(1, 6)
            weights[-1] -= clean[-1] @ weights / self._count
        return (torch.eye(width) - weights[:-1].T).float(), -weights[-1].float(), explained
