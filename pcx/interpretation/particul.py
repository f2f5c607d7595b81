"""PARTICUL's part detectors (Xu-Darme et al. 2022), and CODE, which detects OOD input by them."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from scipy.stats import logistic
from torch import Tensor
from torch.nn import functional

from pcx.data.classes import Classes
from pcx.interpretation.method import Method
from pcx.interpretation.response import Response
from pcx.relevance.private import own_torch_state
from pcx.support.progress import progress_bar

_BATCH = 32


def detector_loss(responses: Tensor) -> Tensor:
    """Each detector should fire in one small place, and no two in the same."""
    shares = responses.flatten(2).softmax(2).view_as(responses)
    nearby = functional.avg_pool2d(shares, 3, 1, 1, divisor_override=1)
    return -nearby.amax((2, 3)).mean() + (shares.sum(1).amax((1, 2)) - 1).relu().mean()


class Particul(Method):
    """Part detectors on a layer, learned without labels. A unit's weight is its confidence.

    Parameters
    ----------
    model : nn.Module, ConceptModel or fitted PCX
        The classifier, whose settings are inherited.
    layer, classes : optional
        As for `Method`. By default those of `model`.
    n_parts : int, default 4
        The number of detectors.
    steps : int, default 300
        The number of training steps.
    random_state : int, default 0
        Seeds the training.
    progress : bool, optional
        As for `Method`. By default as for `model`.
    """

    needs_fit = True

    def __init__(
        self,
        model: Any,
        layer: str | None = None,
        classes: Classes = None,
        *,
        n_parts: int = 4,
        steps: int = 300,
        random_state: int = 0,
        progress: bool | None = None,
    ) -> None:
        super().__init__(model, layer, classes, progress=progress)
        self.n_parts, self.steps, self.random_state = n_parts, steps, random_state

    def fit(self, data: Any) -> Self:
        """Learn the detectors, and the distribution of their highest scores.

        Parameters
        ----------
        data : tensor, tuple, Dataset, DataLoader or path
            Training images that can be read by index.

        Returns
        -------
        self
        """
        with self._fitting(data) as source:
            groups = self._groups(*self.training_maps(source, self.random_state))
            bar = progress_bar("Learning parts", self.concept_model.progress, groups)
            fitted = [self._fit_one(values) for values in bar]
            self.detectors_, self.centres_, self.spreads_ = map(
                torch.cat, zip(*fitted, strict=True)
            )
        return self

    def _groups(self, values: Tensor, labels: Tensor) -> Iterable[Tensor]:
        return [values]

    def _fit_one(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        generator, channels = torch.Generator().manual_seed(self.random_state), values.shape[1]
        with own_torch_state(values.device):
            start = torch.rand(self.n_parts, channels, 1, 1, generator=generator) * 2 - 1
            detectors = (start / channels**0.5).to(values).requires_grad_()
            optimiser = torch.optim.RMSprop([detectors], 1e-3, weight_decay=1e-5)
            for _ in range(self.steps):
                rows = torch.randperm(len(values), generator=generator)[:_BATCH]
                optimiser.zero_grad()
                detector_loss(torch.conv2d(values[rows], detectors)).backward()
                optimiser.step()
        peaks = torch.conv2d(values, detectors.detach()).amax((2, 3)).T.cpu().double().numpy()
        fits = [logistic.fit(row) if np.ptp(row) > 1e-6 else (row[0], 1.0) for row in peaks]
        centres, spreads = values.new_tensor(np.array(fits)).T
        return detectors.detach(), centres, spreads

    def fields(self, layers: list[Tensor], logits: Tensor) -> list[Tensor]:
        """Give the detectors' scores, as one field `(samples, detectors, height, width)`."""
        return [torch.conv2d(layers[0], self.detectors_)]

    def weights(self, x: Tensor, response: Response, labels: Tensor) -> Tensor:
        """Give the `confidences`, whatever the class, `(samples, detectors)`."""
        return self.confidences(response)

    def confidences(self, response: Response) -> Tensor:
        """Rank each detector's highest score among those of the training images.

        Parameters
        ----------
        response : Response
            The result of `respond`.

        Returns
        -------
        Tensor of shape (samples, detectors)
            From 0 to 1, by a logistic distribution.
        """
        return torch.sigmoid((response.peaks()[0] - self.centres_) / self.spreads_)


class CODE(Particul):
    """`Particul` with `n_parts` detectors for each class (Xu-Darme et al. 2023).

    It takes the parameters of `Particul`.
    """

    def _groups(self, values: Tensor, labels: Tensor) -> Iterable[Tensor]:
        self._owners = labels.unique().repeat_interleave(self.n_parts)
        return (values[labels == label] for label in labels.unique())

    def weights(self, x: Tensor, response: Response, labels: Tensor) -> Tensor:
        """Give the `confidences` of the class's detectors and else 0, `(samples, detectors)`."""
        return self.confidences(response) * (self._owners == labels[:, None])

    def outlier_scores(self, data: Any) -> np.ndarray:
        """Score how unlike the training images each image is.

        Parameters
        ----------
        data : tensor, tuple, Dataset, DataLoader, path or list of paths
            Images. Any labels play no part.

        Returns
        -------
        ndarray of shape (samples,)
            Minus each class's mean confidence, weighted by the class's probability.
        """
        self.require_fitted()
        parts = [
            (response.logits.softmax(1)[:, self._owners] * self.confidences(response)).sum(1)
            for response, _ in self.passes(self.open(data, labelled=False))
        ]
        return -torch.cat(parts).cpu().numpy() / self.n_parts
