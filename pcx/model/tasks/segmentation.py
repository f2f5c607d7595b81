"""A class for each pixel."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pcx.errors import DataError
from pcx.model.tasks.annotated import Annotated
from pcx.model.tasks.protocol import Targets, require_share, verdict_of_labels


@dataclass(frozen=True, eq=False)
class Segmentation(Annotated):
    """One target for each class in an image: its mean logit over the pixels that it wins.

    A mask confirms such a region if most of its pixels have that class. Pixels that the model
    misses are never validated.

    Parameters
    ----------
    smallest : float, default 0.005
        The share of an image from which a region counts.
    """

    name = "segmentation"
    reads = "maps"

    smallest: float = 0.005

    def __post_init__(self) -> None:
        require_share("smallest", self.smallest)

    def targets(self, outputs: Tensor, labels: Tensor | None) -> Targets:
        """List each image's regions, the largest first."""
        probability, winner = outputs.detach().softmax(1).max(1)
        pixels = winner.flatten(1)
        areas = outputs.new_zeros(outputs.shape[:2]).scatter_add(
            1, pixels, torch.ones_like(probability).flatten(1)
        )
        sample, label = (areas >= max(1, self.smallest * pixels.shape[1])).nonzero().T
        order = areas[sample, label].argsort(descending=True, stable=True)
        sample, label = sample[order], label[order]
        mask, area = winner[sample] == label[:, None, None], areas[sample, label]
        weights = mask / area[:, None, None]
        score = (outputs[sample, label] * weights).sum((1, 2))
        truth = None
        if labels is not None:
            given = _on_grid(labels, winner)
            known = (mask & (given >= 0)[sample]).sum((1, 2))
            right = (mask & (self.as_outputs(given) == winner)[sample]).sum((1, 2))
            is_known = (2 * known > area) & self.is_annotated(label)
            truth = verdict_of_labels(sample, label, score, 2 * right > known, is_known)
        return Targets(
            sample,
            label,
            score,
            truth=truth,
            log_odds=(probability[sample] * weights).sum((1, 2)).logit(1e-7),
            cues=(area / pixels.shape[1]).log()[:, None],
            box=_bounds(mask),
            mask=mask,
        )


def _on_grid(labels: Tensor, winner: Tensor) -> Tensor:
    if labels.ndim != 3:
        raise DataError("A segmenter's labels are masks of class numbers. Pass those, or none.")
    resized = functional.interpolate(
        labels[:, None].float(), winner.shape[1:], mode="nearest-exact"
    )
    return resized[:, 0].long()


def _bounds(masks: Tensor) -> Tensor:
    """The box around each mask, as shares of its width and height."""
    lines = masks.any(1).float(), masks.any(2).float()
    starts = [line.argmax(1) / line.shape[1] for line in lines]
    ends = [1 - line.flip(1).argmax(1) / line.shape[1] for line in lines]
    return torch.column_stack([*starts, *ends])
