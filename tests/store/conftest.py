import pytest
import torch
from torch import nn

from pcx import PCX


@pytest.fixture(scope="session")
def tiny():
    """A model, 300 samples with its own labels, and 100 further samples."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 3, bias=False)).eval()
    x = 3 * torch.randn(400, 6)
    return model, (x[:300], model(x[:300]).argmax(1)), x[300:]


@pytest.fixture
def fitted(tiny):
    model, data, _ = tiny
    return lambda **options: PCX(model, **{"n_prototypes": 2} | options).fit(data)


@pytest.fixture
def saved(fitted, tmp_path):
    fitted().save(tmp_path / "run.h5")
    return tmp_path / "run.h5"
