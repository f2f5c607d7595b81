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
from pcx.support.devices import seeded
from pcx.support.progress import progress_bar

CLASS_NAMES = [
    "T-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
]
SHIRT = CLASS_NAMES.index("shirt")
MARK_SIZE = 6


def load(split: Literal["train", "test"]) -> tuple[Tensor, Tensor]:
    """Load the bundled subset of Fashion-MNIST.

    Parameters
    ----------
    split : {"train", "test"}
        The 5,000 training images, or the 1,000 test images.

    Returns
    -------
    images : Tensor of shape (n_samples, 1, 28, 28)
        The pixels, from 0 to 1.
    labels : Tensor of shape (n_samples,)
        Each image's position in `CLASS_NAMES`.
    """
    with files("pcx.demo").joinpath("fashion_mnist.npz").open("rb") as file, np.load(file) as data:
        images, labels = data[f"{split}_images"], data[f"{split}_labels"]
    return torch.from_numpy(images)[:, None] / 255, torch.from_numpy(labels).long()


def stamp(images: Tensor, moves: bool = False) -> Tensor:
    """Put a small chequered watermark on images.

    Parameters
    ----------
    images : Tensor of shape (..., height, width)
        Pixels from 0 to 1. They are not changed.
    moves : bool, default=False
        Whether it lies at a random place in each image, rather than in the top left corner.

    Returns
    -------
    Tensor of shape (..., height, width)
        Copies with the watermark.
    """
    steps = torch.arange(MARK_SIZE) // 2
    mark = (steps[:, None] + steps + 1) % 2
    stamped = images.reshape(-1, *images.shape[-3 if images.ndim > 2 else -2 :]).clone()
    room = np.subtract(images.shape[-2:], MARK_SIZE - 1) if moves else [1, 1]
    corners = np.random.default_rng(0).integers(room, size=(len(stamped), 2))
    for image, (top, left) in zip(stamped, corners, strict=True):
        image[..., top : top + MARK_SIZE, left : left + MARK_SIZE] = mark
    return stamped.view(images.shape)


def watermarked(
    images: Tensor,
    labels: Tensor,
    label: int = SHIRT,
    share: float = 0.2,
    seed: int = 0,
    moves: bool = False,
) -> tuple[Tensor, np.ndarray]:
    """Plant a shortcut, by stamping a watermark on some images of one class.

    Parameters
    ----------
    images : Tensor of shape (n_samples, 1, height, width)
        Pixels from 0 to 1. They are not changed.
    labels : Tensor of shape (n_samples,)
        Each image's class.
    label : int, default=6
        The class that gets the watermark; by default the shirts.
    share : float, default=0.2
        The share of that class to stamp.
    seed : int, default=0
        Seeds the choice of images.
    moves : bool, default=False
        As for `stamp`.

    Returns
    -------
    images : Tensor of shape (n_samples, 1, height, width)
        A copy of all images, some of them stamped.
    indices : ndarray of shape (n_stamped,)
        The indices of the stamped images, ascending.
    """
    members = np.flatnonzero(labels.numpy() == label)
    shuffled = np.random.default_rng(seed).permutation(members)
    chosen = np.sort(shuffled[: round(share * len(members))])
    images = images.clone()
    images[chosen.tolist()] = stamp(images[chosen.tolist()], moves)
    return images, chosen


def foreign_images(count: int = 500) -> Tensor:
    """Load scikit-learn's handwritten digits, as out-of-distribution images for the demo.

    Parameters
    ----------
    count : int, default=500
        The number of images. There are 1,797.

    Returns
    -------
    Tensor of shape (count, 1, 28, 28)
        The pixels, from 0 to 1.
    """
    digits = torch.from_numpy(load_digits().images[:count]).float()[:, None] / 16
    return nn.functional.interpolate(digits, (28, 28), mode="bilinear")


class SmallCNN(nn.Module):
    """The demo's classifier: four convolutions, average pooling and a linear head.

    Parameters
    ----------
    classes : int, default=10
        The number of outputs.
    """

    preprocessing = Preprocessing((28, 28), mean=(0.0,), std=(1.0,))
    class_names = CLASS_NAMES

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _block(1, 16),
            nn.MaxPool2d(2),
            _block(16, 32),
            nn.MaxPool2d(2),
            _block(32, 64),
            _block(64, 96),
        )
        self.head = nn.Linear(96, classes)

    def forward(self, x: Tensor) -> Tensor:
        """Classify a batch of images.

        Parameters
        ----------
        x : Tensor of shape (n_samples, 1, height, width)
            Pixels from 0 to 1.

        Returns
        -------
        Tensor of shape (n_samples, classes)
            The logits.
        """
        return self.head(self.features(x).mean((2, 3)))


def _block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def train(
    images: Tensor, labels: Tensor, epochs: int = 6, seed: int = 0, progress: bool = True
) -> SmallCNN:
    """Train a `SmallCNN` on the CPU.

    Parameters
    ----------
    images : Tensor of shape (n_samples, 1, height, width)
        Pixels from 0 to 1.
    labels : Tensor of shape (n_samples,)
        Each image's class, counted from 0.
    epochs : int, default=6
        The number of passes over the images.
    seed : int, default=0
        Seeds the first weights and the order of the images.
    progress : bool, default=True
        Whether to show a progress bar.

    Returns
    -------
    SmallCNN
        The trained network, in evaluation mode.
    """
    with seeded(seed):
        model = SmallCNN(int(labels.max()) + 1)
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images)).split(64)]
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=len(batches))
    for rows in progress_bar("Training", progress, batches):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimiser.step()
        schedule.step()
    return model.eval()
