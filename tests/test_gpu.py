import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pcx import PCX, ConceptModel, revise
from pcx.casebased import ProtoPNet, ProtoTree

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.fixture
def tf32():
    """By the flags that every supported torch has. `monkeypatch` cannot restore the newer ones."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = True
    yield
    matmul.allow_tf32, cudnn.allow_tf32 = before


@pytest.mark.parametrize("workers", [0, 2])
def test_vectors_equal_the_cpus_even_with_tf32_on(run, model, train, test, workers, tf32):
    loader = DataLoader(TensorDataset(*train), 64, num_workers=workers)
    other = PCX(model, n_prototypes=2, device="cuda").fit(loader)
    np.testing.assert_allclose(other.store_.vectors(), run.store_.vectors(), atol=2e-5)
    np.testing.assert_allclose(other.transform(test), run.transform(test), atol=2e-5)
    np.testing.assert_allclose(
        other.heatmaps(test[0][0], [1]), run.heatmaps(test[0][0], [1]), atol=1e-4
    )
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


def test_relevance_through_a_padded_pool_equals_the_cpus():
    """CUDA's gradient of this pool has been wrong for channels-last inputs."""
    body = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AvgPool2d(3, 1, 1), nn.Conv2d(8, 8, 3), nn.ReLU()
    net = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    x = torch.rand(1, 3, 16, 16)
    maps = (ConceptModel(net, device=d).heatmaps(x, {"y": [0]}) for d in ("cuda", "cpu"))
    np.testing.assert_allclose(*maps, atol=1e-6)


@pytest.mark.parametrize("kind", [ProtoPNet, ProtoTree])
def test_a_case_based_model_trains_and_explains(kind, model, train, test):
    net = kind(model, 10).cuda().fit(train, warm_up_epochs=2, joint_epochs=1)
    on_cpu = copy.deepcopy(net).cpu()
    assert (net.predict(test).label == on_cpu.predict(test).label).mean() > 0.99
    maps = (each.explain(test[0][0], top=1, localisation="prp").maps for each in (net, on_cpu))
    np.testing.assert_allclose(*maps, atol=1e-2)


def test_a_correction_equals_the_cpus(model, train, test):
    on_gpu, on_cpu = (
        revise.correct(model, None, train, [1, 2, 4], method="oblique", device=d)
        for d in ("cuda", "cpu")
    )
    torch.testing.assert_close(on_gpu(test[0][:9]), on_cpu(test[0][:9]), atol=1e-2, rtol=0)
