"""The linear map that takes an artifact out of a layer's values, position by position."""

import torch
from torch import Tensor

_CLEAN_WEIGHT = 6.0  # of leaving clean values alone, against restoring marked ones
_MOST_POSITIONS = 4096  # that are read of one batch


class Eraser:
    """Regresses what the artifact adds on the values themselves. On clean ones it adds nothing."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._count)

    def add(self, clean: Tensor, marked: Tensor) -> None:
        """Both are `(samples, channels, *positions)`, of the same samples."""
        clean, marked = (x.movedim(1, -1).flatten(0, -2).float() for x in (clean, marked))
        step = len(clean) // _MOST_POSITIONS | 1
        clean, marked = clean[::step], marked[::step]
        added = marked - clean
        clean, marked = (torch.nn.functional.pad(x, (0, 1), value=1) for x in (clean, marked))
        sums = [marked.T @ marked, clean.T @ clean, marked.T @ added, added.square().sum()]
        sums = [x.cpu().double() for x in sums]
        self._sums = [a + b for a, b in zip(self._sums, sums, strict=True)] if self._sums else sums
        self._count += len(clean)

    def solve(self) -> tuple[Tensor, Tensor, float]:
        """Give the map's matrix and offset, and the share of what is added that it predicts."""
        marked, clean, cross, size = self._sums
        moments, width = marked + _CLEAN_WEIGHT * clean, cross.shape[1]
        variance = (clean.diagonal() / self._count - (clean[-1] / self._count) ** 2)[:-1].mean()
        ridge = torch.full(
            (width + 1,), float(variance) * (0.3 * width + 1e-3 * self._count) + 1e-9
        )
        ridge[-1] = 0
        weights = torch.linalg.solve(moments + ridge.diag(), cross)
        # Regression shrinks. The mean of what is added must go in full, or a part still counts.
        removed = (marked[-1] - clean[-1]) @ weights
        gain = (cross[-1] @ cross[-1] / (removed @ cross[-1]).clamp_min(1e-30)).clamp(1, 6)
        explained = float((weights * cross).sum() / size.clamp_min(1e-30))
        weights = gain * weights
        return (torch.eye(width) - weights[:-1].T).float(), -weights[-1].float(), explained
