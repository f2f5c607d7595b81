import os

import matplotlib
import pytest
import torch
from PIL import Image
from threadpoolctl import threadpool_limits

from pcx import PCX, demo

matplotlib.use("Agg")
if "PYTEST_XDIST_WORKER" in os.environ:  # workers with several threads each slow one another down
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    torch.set_num_threads(1)
    threadpool_limits(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture(scope="session")
def train():
    images, labels = demo.load("train")
    return images[:1500], labels[:1500]


@pytest.fixture(scope="session")
def test():
    return demo.load("test")


@pytest.fixture(scope="session")
def model(train):
    return demo.train(*train, epochs=4, progress=False)


@pytest.fixture(scope="session")
def run(model, train):
    """Shared, so tests must not change it."""
    return PCX(model, n_prototypes=2).fit(train)


@pytest.fixture
def folder(tmp_path, train):
    """200 training images, in one folder for each class."""
    for i, (image, label) in enumerate(zip(train[0][:200], train[1], strict=False)):
        path = tmp_path / "images" / f"{label}_{demo.CLASS_NAMES[label]}" / f"{i:03d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(path)
    return tmp_path / "images"
