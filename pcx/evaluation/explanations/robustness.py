"""Do units withstand changes that should not matter? JPEG, and an attack outside the patch."""

import io
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from pcx.data.maps import top_box
from pcx.errors import PCXError
from pcx.evaluation.explanations.faithfulness import as_image
from pcx.evaluation.explanations.overlap import selected
from pcx.interpretation import Explained
from pcx.interpretation.response import Response

# The attack's bound and step size, under ImageNet's normalisation.
_RADIUS = 0.4
_STEP = 0.01
_IMAGENET_RANGE = 4.425  # from black to white


class NotApplicable(PCXError):
    """A metric has no meaning for a method, or lacks its annotations."""


def jpeg_stability(explained: Explained, labels: Any = None, quality: int = 20) -> pd.DataFrame:
    """Measure what JPEG compression does to the relevant units.

    Parameters
    ----------
    explained : Explained
        A batch of grey or colour images with their explanations.
    labels : array-like of shape (n_samples,), default=None
        The true classes, for `accuracy_drop`.
    quality : int, default=20
        The JPEG quality. Lower compresses more.

    Returns
    -------
    DataFrame
        A row for each sample, with the mean relative `score_change` of its relevant units. A
        method with units also gets their mean `rank_change`, and the share of the first five
        that are `kept` among the first five. With `labels`, there is the `accuracy_drop`.
    """
    compressed = []
    for pixels in explained.display.to_pixels(explained.inputs):
        file = io.BytesIO()
        as_image(pixels).save(file, "jpeg", quality=quality)
        compressed.append(pil_to_tensor(Image.open(file)))
    method = explained.method
    x = explained.display.to_inputs(torch.stack(compressed))
    response = method.respond(x)
    scores = response.peaks()[0].cpu()
    used = explained.weights > 0
    change = (scores.gather(1, explained.units) / explained.scores - 1).abs()
    table = {"score_change": _mean(change, used & (explained.scores > 0))}
    if method.has_units:
        before = _ranks(explained.all_scores, explained.units)
        after = _ranks(scores, explained.units)
        table["rank_change"] = _mean((after - before).abs(), used)
        weights = method.weights(x, response, explained.labels.to(response.logits.device)).cpu()
        places = min(5, explained.units.shape[1])
        top_weights, top_units = weights.topk(places, 1)
        same_unit = explained.units[:, :places, None] == top_units[:, None]
        kept = (same_unit & (top_weights > 0)[:, None]).any(2)
        table["kept"] = _mean(kept, used[:, :places])
    return pd.DataFrame(table | _accuracy_drop(explained, response, labels))


def _ranks(scores: Tensor, units: Tensor) -> Tensor:
    """Return the ranks of `units` among all of a sample's `scores`. The highest has rank 0."""
    return scores.argsort(dim=1, descending=True, stable=True).argsort(1).gather(1, units)


def misalignment(explained: Explained, labels: Any = None, steps: int = 40) -> pd.DataFrame:
    """Measure how far a unit can be changed through pixels outside its box (Sacha et al. 2024).

    An adversarial attack lowers the score of each sample's weightiest unit.

    Parameters
    ----------
    explained : Explained
        A batch of images with their explanations, from a method that has units.
    labels : array-like of shape (n_samples,), default=None
        The true classes. Without them, the predictions say which units are of other classes.
    steps : int, default=40
        The number of gradient steps of the attack.

    Returns
    -------
    DataFrame
        A row for each sample, or NaN if it has no active unit. All columns are best at 0.

        - `location_change`: how far the unit's map has moved (PLC).
        - `score_drop`: the share of its score that is lost (PAC).
        - `rank_change`: how many more units of other classes outrank it (PRC), if units belong
          to classes.
        - `accuracy_drop`: the loss of accuracy (AC), if there are `labels`.
    """
    method = explained.method
    unit = explained.units[:, :1]
    if not method.has_units:
        raise NotApplicable("it gives one map for the class, not units with a place")
    attacked = _attack(explained, steps)
    response = method.respond(attacked)
    scores, cells = (part.cpu() for part in response.peaks())
    targets = explained.targets(1)._replace(cells=cells.gather(1, unit))
    attacked_maps = method.maps(attacked, response, targets)[:, 0].cpu()
    before = selected(explained.maps[:, 0].flatten(1).numpy(), "quantile")
    after = selected(attacked_maps.flatten(1).numpy(), "quantile")
    table = {
        "location_change": 1 - (before & after).sum(1) / (before | after).sum(1).clip(1),
        "score_drop": (1 - scores.gather(1, unit) / explained.scores[:, :1])[:, 0].numpy(),
    }
    members = method.members()
    if members is not None:
        classes = explained.labels if labels is None else torch.as_tensor(labels)
        of_other_classes = members.any(1) & ~members.T[classes]

        def outranking(all_scores: Tensor) -> Tensor:
            return ((all_scores > all_scores.gather(1, unit)) & of_other_classes).sum(1)

        table["rank_change"] = (outranking(scores) - outranking(explained.all_scores)).numpy()
    frame = pd.DataFrame(table | _accuracy_drop(explained, response, labels), dtype=float)
    inactive = (explained.weights[:, 0] <= 0) | (explained.scores[:, 0] <= 0)
    frame[inactive.numpy()] = np.nan
    return frame


def _attack(explained: Explained, steps: int) -> Tensor:
    """Lower the first unit's score by projected gradient descent on the pixels outside its box."""
    x = explained.inputs
    unit = explained.units[:, :1]
    free = torch.ones_like(x)
    pad = round(10 / 224 * max(x.shape[2:]))
    for sample, heat in enumerate(explained.maps[:, 0].numpy()):
        rows, columns = (slice(max(0, s.start - pad), s.stop + pad) for s in top_box(heat))
        free[sample, :, rows, columns] = 0
    black, white = (explained.display.to_inputs(torch.full_like(x, v)) for v in (0, 255))
    reach = free * (white - black).mean() / _IMAGENET_RANGE
    low = torch.maximum(x - _RADIUS * reach, torch.minimum(black, x))
    high = torch.minimum(x + _RADIUS * reach, torch.maximum(white, x))

    def objective(response: Response) -> Tensor:
        scores = response.peaks()[0]
        return scores.gather(1, unit.to(scores.device)).sum()

    noise = torch.rand(x.shape[1:], generator=torch.Generator().manual_seed(0)) * 2 - 1
    attacked = (x + _RADIUS * reach * noise).clamp(low, high)
    for _ in range(steps):
        slope = explained.method.gradient(attacked, objective)
        attacked = (attacked - _STEP * reach * slope.sign()).clamp(low, high)
    return attacked


def _mean(values: Tensor, used: Tensor) -> np.ndarray:
    return torch.where(used, values.double(), torch.nan).nanmean(1).numpy()


def _accuracy_drop(explained: Explained, response: Response, labels: Any) -> dict[str, np.ndarray]:
    if labels is None:
        return {}
    truth = np.asarray(labels)
    was_correct = explained.labels.numpy() == truth
    is_correct = response.logits.argmax(1).cpu().numpy() == truth
    return {"accuracy_drop": was_correct.astype(float) - is_correct}
