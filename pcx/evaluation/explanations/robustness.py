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
from pcx.interpretation.method import Response

_RADIUS, _STEP = 0.4, 0.01  # under ImageNet's normalisation
_IMAGENET_RANGE = 4.425  # from black to white


class NotApplicable(PCXError):
    """A metric has no meaning for a method, or lacks its annotations."""


def jpeg_stability(explained: Explained, labels: Any = None, quality: int = 20) -> pd.DataFrame:
    """What JPEG compression does to the relevant units. A row for each sample.

    Columns: the mean relative `score_change` and `rank_change` of those units, the share of the
    first five that are `kept` among the first five, and with `labels` the `accuracy_drop`.
    """
    compressed = []
    for pixels in explained.display.to_pixels(explained.inputs):
        as_image(pixels).save(file := io.BytesIO(), "jpeg", quality=quality)
        compressed.append(pil_to_tensor(Image.open(file)))
    method, x = explained.method, explained.display.to_inputs(torch.stack(compressed))
    response = method.respond(x)
    scores, used = response.peaks()[0].cpu(), explained.weights > 0
    change = (scores.gather(1, explained.units) / explained.scores - 1).abs()
    table = {"score_change": _mean(change, used & (explained.scores > 0))}
    if method.has_units:
        before, after = (
            values.argsort(dim=1, descending=True, stable=True)
            .argsort(1)
            .gather(1, explained.units)
            for values in (explained.all_scores, scores)
        )
        weights = method.weights(x, response, explained.labels.to(response.logits.device)).cpu()
        places = min(5, explained.units.shape[1])
        best, first = weights.topk(places, 1)
        kept = ((explained.units[:, :places, None] == first[:, None]) & (best > 0)[:, None]).any(2)
        table["rank_change"] = _mean((after - before).abs(), used)
        table["kept"] = _mean(kept, used[:, :places])
    return pd.DataFrame(table | _accuracy_drop(explained, response, labels))


def misalignment(explained: Explained, labels: Any = None, steps: int = 40) -> pd.DataFrame:
    """Lower the first unit's score by changing only pixels outside its box (Sacha et al. 2024).

    Columns, all best at 0: the `location_change` of its map (PLC), its `score_drop` (PAC), how many
    more units of other classes outrank it (`rank_change`, PRC) and the `accuracy_drop` (AC).
    """
    method, unit = explained.method, explained.units[:, :1]
    if not method.has_units:
        raise NotApplicable("it gives one map for the class, not units with a place")
    attacked = _attack(explained, steps)
    response = method.respond(attacked)
    scores, cells = (part.cpu() for part in response.peaks())
    targets = explained.targets(1)._replace(cells=cells.gather(1, unit))
    maps = explained.maps[:, 0], method.maps(attacked, response, targets)[:, 0].cpu()
    before, after = (selected(m.flatten(1).numpy(), "quantile") for m in maps)
    table = {
        "location_change": 1 - (before & after).sum(1) / (before | after).sum(1).clip(1),
        "score_drop": (1 - scores.gather(1, unit) / explained.scores[:, :1])[:, 0].numpy(),
    }
    if (members := method.members()) is not None:
        own = explained.labels if labels is None else torch.as_tensor(labels)
        foreign = members.any(1) & ~members.T[own]
        old, new = (
            ((s > s.gather(1, unit)) & foreign).sum(1) for s in (explained.all_scores, scores)
        )
        table["rank_change"] = (new - old).numpy()
    frame = pd.DataFrame(table | _accuracy_drop(explained, response, labels), dtype=float)
    frame[((explained.weights[:, 0] <= 0) | (explained.scores[:, 0] <= 0)).numpy()] = np.nan
    return frame


def _attack(explained: Explained, steps: int) -> Tensor:
    x, unit = explained.inputs, explained.units[:, :1]
    free, pad = torch.ones_like(x), round(10 / 224 * max(x.shape[2:]))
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
    truth, now = np.asarray(labels), response.logits.argmax(1).cpu().numpy()
    return {"accuracy_drop": (explained.labels.numpy() == truth).astype(float) - (now == truth)}
