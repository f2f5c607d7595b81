"""The demo's data and network.

The images are the first 500 training and 100 test images of each class of Fashion-MNIST (Xiao,
Rasul and Vollgraf 2017); see FASHION_MNIST_LICENSE.
"""

from importlib.resources import files
from typing import Literal

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from pcx.data.preprocessing import Preprocessing
from pcx.support.progress import progress_bar

CLASS_NAMES = ["T-shirt", "trouser", "pullover", "dress", "coat",
               "sandal", "shirt", "sneaker", "bag", "ankle boot"]  # fmt: skip
SHIRT = CLASS_NAMES.index("shirt")
MARK_SIZE = 6


def load(split: Literal["train", "test"]) -> tuple[Tensor, Tensor]:
    """Images `(n, 1, 28, 28)` in 0 to 1, and their labels."""
    with files("pcx.demo").joinpath("fashion_mnist.npz").open("rb") as file, np.load(file) as data:
        images, labels = data[f"{split}_images"], data[f"{split}_labels"]
    return torch.from_numpy(images)[:, None] / 255, torch.from_numpy(labels).long()


def stamp(images: Tensor) -> Tensor:
    """Copies with a small chequered watermark in the top left corner."""
    steps = torch.arange(MARK_SIZE) // 2
    marked = images.clone()
    marked[..., :MARK_SIZE, :MARK_SIZE] = (steps[:, None] + steps + 1) % 2
    return marked


def watermarked(
    images: Tensor, labels: Tensor, label: int = SHIRT, share: float = 0.2, seed: int = 0
) -> tuple[Tensor, np.ndarray]:
    """The images with a watermark on some of one class, and the indices of those."""
    members = np.flatnonzero(labels.numpy() == label)
    chosen = np.sort(
        np.random.default_rng(seed).permutation(members)[: round(share * len(members))]
    )
    images = images.clone()
    images[chosen] = stamp(images[chosen])
    return images, chosen


def foreign_images(count: int = 500) -> Tensor:
    """Handwritten digits from scikit-learn, which are no clothes at all."""
    digits = torch.from_numpy(load_digits().images[:count]).float()[:, None] / 16
    return nn.functional.interpolate(digits, (28, 28), mode="bilinear")


class SmallCNN(nn.Module):
    preprocessing = Preprocessing((28, 28), mean=(0.0,), std=(1.0,))
    class_names = CLASS_NAMES

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _block(1, 16), nn.MaxPool2d(2), _block(16, 32), nn.MaxPool2d(2),
            _block(32, 64), _block(64, 96),
        )  # fmt: skip
        self.head = nn.Linear(96, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x).mean((2, 3)))


def _block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def train(
    images: Tensor, labels: Tensor, epochs: int = 6, seed: int = 0, progress: bool = True
) -> SmallCNN:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = SmallCNN(int(labels.max()) + 1).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images)).split(64)]
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=len(batches))
    for rows in progress_bar("Training", progress, batches):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimiser.step()
        schedule.step()
    return model.eval()
