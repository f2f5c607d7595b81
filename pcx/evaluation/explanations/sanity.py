"""Do maps depend on what the model has learned? Cascading randomisation (Adebayo et al. 2018)."""

import copy

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata
from torch import Tensor

from pcx.casebased import CaseBasedModel
from pcx.interpretation import Explained, Method
from pcx.relevance.private import unwrap

STAGES = ("top", "third", "two_thirds", "all")


def randomisation(explained: Explained) -> pd.DataFrame:
    """The rank correlation of each sample's first map with that of a randomised model.

    Weights are drawn anew from the output down: the `top` layer, a `third`, `two_thirds` and `all`
    of the layers. Class, unit and cell stay. A map that stays the same explains nothing.
    """
    method, x, table = explained.method, explained.inputs, {}
    before = _standard_ranks(explained.maps[:, 0])
    for name, other in zip(
        STAGES, method.made("randomised", lambda: _cascade(method, x)), strict=True
    ):
        after = other.maps(x, other.respond(x), explained.targets(1))[:, 0].cpu()
        table[name] = (before * _standard_ranks(after)).sum(1)
    frame = pd.DataFrame(table)
    frame[(explained.weights[:, 0] <= 0).numpy()] = np.nan
    return frame


def _standard_ranks(maps: Tensor) -> np.ndarray:
    ranks = rankdata(maps.flatten(1).nan_to_num().numpy(), axis=1)
    ranks -= ranks.mean(1, keepdims=True)
    return ranks / np.linalg.norm(ranks, axis=1, keepdims=True).clip(1e-12)


def _cascade(method: Method, x: Tensor) -> list[Method]:
    model = unwrap(method.model)
    running = {site.module: place for place, site in enumerate(method.engine(x)[0].layers.all)}
    running["similarity"] = len(running)
    names = [
        name for name, weight in model.named_parameters() if weight.ndim > 1 and weight.numel()
    ]
    if isinstance(model, CaseBasedModel):  # its head has no part in the maps
        names = [name for name in names if not name.startswith("head.")]
    names.sort(key=lambda name: -running.get(name.rpartition(".")[0], -1))
    stages = []
    for count in (1, *(max(1, round(len(names) * third / 3)) for third in (1, 2, 3))):
        changed, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
        for name in names[:count]:
            weight = changed.get_parameter(name).detach()
            centre = weight.mean() if name == "similarity.prototypes" else 0
            spread = (weight - centre).square().mean().sqrt()
            weight.copy_(
                centre + spread * torch.randn(weight.shape, generator=generator).to(weight)
            )
        stages.append(method.on(changed))
    return stages
