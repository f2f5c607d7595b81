"""Do maps depend on what the model has learned? Cascading randomisation (Adebayo et al. 2018)."""

import copy

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata
from torch import Tensor

from pcx.casebased import CaseBasedModel
from pcx.interpretation import Explained, Method
from pcx.model.concept_model import ConceptModel
from pcx.relevance.private import unwrap

STAGES = ("top", "third", "two_thirds", "all")


def randomisation(explained: Explained) -> pd.DataFrame:
    """Compare each sample's first map with that of a model whose weights are drawn anew.

    Layers are randomised from the output down. The class, the unit and its cell stay the same.

    Parameters
    ----------
    explained : Explained
        A batch of images with their explanations.

    Returns
    -------
    DataFrame of shape (n_samples, 4)
        The rank correlation of the two maps after randomising the `top` layer, a `third`,
        `two_thirds` and `all` of the layers. Near 0 is best, since a map that stays the same
        explains nothing. A sample without active units has NaN.
    """
    method = explained.method
    x = explained.inputs
    before = _standard_ranks(explained.maps[:, 0])
    cascade = method.concept_model.cached("randomised", lambda: _cascade(method, x))
    table = {}
    for name, model in zip(STAGES, cascade, strict=True):
        randomised = method.on(model)
        after = randomised.maps(x, randomised.respond(x), explained.targets(1))[:, 0].cpu()
        table[name] = (before * _standard_ranks(after)).sum(1)
    frame = pd.DataFrame(table)
    frame[(explained.weights[:, 0] <= 0).numpy()] = np.nan
    return frame


def _standard_ranks(maps: Tensor) -> np.ndarray:
    ranks = rankdata(maps.flatten(1).nan_to_num().numpy(), axis=1)
    ranks -= ranks.mean(1, keepdims=True)
    return ranks / np.linalg.norm(ranks, axis=1, keepdims=True).clip(1e-12)


def _cascade(method: Method, x: Tensor) -> list[ConceptModel]:
    """Return a randomised copy of the method's model for each of the `STAGES`."""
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
    thirds = [max(1, round(len(names) * third / 3)) for third in (1, 2, 3)]
    for count in (1, *thirds):
        changed = copy.deepcopy(model)
        generator = torch.Generator().manual_seed(0)
        for name in names[:count]:
            weight = changed.get_parameter(name).detach()
            centre = weight.mean() if name == "similarity.prototypes" else 0
            spread = (weight - centre).square().mean().sqrt()
            noise = torch.randn(weight.shape, generator=generator).to(weight)
            weight.copy_(centre + spread * noise)
        stages.append(ConceptModel(changed))
    return stages
