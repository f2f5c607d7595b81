"""A probe tells models apart, but not one model on two processors."""

import copy

import numpy as np
import torch
from torch import nn

from pcx import ConceptModel
from pcx.relevance import probe


def test_a_network_that_magnifies_rounding_still_behaves_as_itself():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(26)]
    for block in blocks:
        nn.init.normal_(block[0].weight, std=0.5)
    model, x = nn.Sequential(*blocks, nn.Linear(64, 3)).eval(), torch.randn(4, 64)
    engine = ConceptModel(model).engine(x)
    made = probe.probe_of(engine, x)
    inputs = probe._made_up(made["tensors"], made["options"])
    exact = copy.deepcopy(model).double()(inputs.double()).flatten().detach().numpy()
    assert np.abs(exact - made["logits"]).max() > 1e-4 * np.abs(exact).max()
    assert probe.behaves_as(engine.network, made | {"logits": exact.tolist()})
    assert not probe.behaves_as(engine.network, made | {"logits": (1.02 * exact).tolist()})
