"""PCX's concepts, with their conditional heatmaps."""

import numpy as np
import torch
from torch import Tensor

from pcx.data.display import smooth
from pcx.data.maps import unit_range
from pcx.interpretation.method import Method, Response, Targets
from pcx.model.crp import CRP
from pcx.relevance.engine import Engine
from pcx.relevance.private import own_torch_state


class Concepts(Method):
    """The channels of `layer` with the most relevance. A channel's score is its activation."""

    def weights(self, x: Tensor, response: Response, labels: Tensor) -> Tensor:
        engine = self.made("epsilon", lambda: Engine(self.model, x))
        layers = self.made("layers", lambda: engine.select([self.layer]))
        outputs = labels.new_tensor(self.class_map(x).outputs)[labels]
        with own_torch_state(engine.device):
            return engine.concepts(engine.forward(x, layers), layers, outputs)[0].vectors

    def maps(self, x: Tensor, response: Response, targets: Targets) -> Tensor:
        """The positive part of the heatmaps, smoothed as in the figures."""
        crp, name = self.made("crp", lambda: CRP(self.model)), self.engine(x)[1][0].name
        outputs, maps = self.class_map(x).outputs, []
        for one, label, units in zip(x, targets.labels, targets.units.tolist(), strict=True):
            found = crp.heatmaps(one[None], [{"y": [outputs[label]], name: u} for u in units])
            maps.append([smooth(heat.clip(0), 5 / 224) for heat in found])
        return unit_range(torch.from_numpy(np.array(maps)))
