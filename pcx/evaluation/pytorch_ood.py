"""pytorch-ood's detectors in pcx's table, and pcx as one of them. Needs the extra `ood`."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from pcx.data.batches import main_input
from pcx.data.classes import ClassMap
from pcx.data.sources import Source
from pcx.estimator import PCX
from pcx.prototypes.scores.external import detector_scores, pytorch_ood
from pcx.support.devices import CPU

api = pytorch_ood().api


class PCXDetector(api.Detector):  # type: ignore[name-defined]
    """pcx's outlier score behind pytorch-ood's interface.

    Parameters
    ----------
    model, layer, **options
        As for `PCX`.
    """

    requires_fit = True

    def __init__(self, model: Any, layer: str | None = None, **options: Any) -> None:
        self.model, self.run = model, PCX(model, layer, **options)

    def fit(self, data_loader: Any) -> Self:
        """Fit on anything that `PCX.fit` takes."""
        self.run.fit(data_loader)
        return self

    def predict(self, x: Tensor) -> Tensor:
        """Give the outlier scores of a batch, of shape (samples,)."""
        if not hasattr(self.run, "fit_"):
            raise api.RequiresFittingException
        return torch.from_numpy(self.run.predict(x).outlier_score).float().to(x.device)


def scores_on_images(
    detector: Any, train: Source, classes: ClassMap, sources: list[Source]
) -> list[np.ndarray]:
    """Fit a detector object, and give its scores for each source. It makes passes of its own."""
    device = torch.device(getattr(detector, "device", None) or CPU)  # some do not move their inputs
    if detector.requires_fit:
        detector.fit(DataLoader(_Batches(train, classes, device), batch_size=None))
    return [detector_scores(detector, _inputs(source, device)) for source in sources]


def _inputs(source: Source, device: torch.device) -> Iterator[Tensor]:
    return (main_input(batch.inputs).to(device) for batch in source.batches(CPU))


class _Batches(IterableDataset[tuple[Tensor, Tensor]]):
    def __init__(self, source: Source, classes: ClassMap, device: torch.device) -> None:
        self.source, self.classes, self.device = source, classes, device

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in self.source.batches(CPU):
            labels = torch.from_numpy(self.classes.numbers(batch))
            yield main_input(batch.inputs).to(self.device), labels
