"""Scenes of a few garments, and small networks that list, find or outline them."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pcx.demo.fashion import CLASS_NAMES, load
from pcx.relevance.outputs import Candidates
from pcx.support.devices import seeded

GARMENTS = ["trouser", "sneaker", "bag"]
_SIDE, _SIZE, _STRIDE = 48, 16, 4  # of a scene, of a garment, and of the networks' last map


class Scenes(NamedTuple):
    """Images with their labels for three tasks.

    Attributes
    ----------
    images : Tensor of shape (scenes, 1, 48, 48)
    present : Tensor of shape (scenes, 3)
        1 for each of `GARMENTS` that a scene shows, and otherwise 0.
    boxes : list of dict
        Each scene's "boxes" and "labels", as torchvision has them.
    masks : Tensor of shape (scenes, 48, 48)
        0 for the background, and otherwise the garment's label plus 1.
    """

    images: Tensor
    present: Tensor
    boxes: list[dict[str, Tensor]]
    masks: Tensor


def scenes(split: Literal["train", "test"], count: int = 400) -> Scenes:
    """Make scenes with up to three garments of Fashion-MNIST each.

    Parameters
    ----------
    split : {"train", "test"}
        Whose garments to use.
    count : int, default 400

    Returns
    -------
    Scenes
    """
    pictures, classes = load(split)
    pictures = functional.interpolate(pictures, _SIZE, mode="area")
    by_label = [pictures[classes == CLASS_NAMES.index(name)] for name in GARMENTS]
    rng = np.random.default_rng(split == "test")
    images = torch.from_numpy(rng.random((count, 1, _SIDE, _SIDE), np.float32)) / 5
    present, boxes = torch.zeros(count, len(GARMENTS)), []
    masks = torch.zeros(count, _SIDE, _SIDE, dtype=torch.long)
    for scene in range(count):
        quarters = rng.permutation([[0, 0], [0, 1], [1, 0], [1, 1]])[: rng.integers(4)]
        corners = quarters * _SIDE // 2 + rng.integers(_SIDE // 2 - _SIZE + 1, size=quarters.shape)
        labels = rng.integers(len(GARMENTS), size=len(corners))
        for (left, top), label in zip(corners, labels, strict=True):
            garment = by_label[label][rng.integers(len(by_label[label]))]
            place = np.s_[top : top + _SIZE, left : left + _SIZE]
            images[scene, 0][place] = torch.maximum(images[scene, 0][place], garment[0])
            masks[scene][place] = (garment[0] > 0.15) * int(label + 1)
            present[scene, label] = 1
        bounds = torch.from_numpy(np.hstack([corners, corners + _SIZE])).float()
        boxes.append({"boxes": bounds, "labels": torch.from_numpy(labels)})
    return Scenes(images, present, boxes, masks)


class _SceneNetwork(nn.Module):
    def __init__(self, class_names: list[str], bias: bool) -> None:
        super().__init__()
        self.class_names = class_names
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((1, 12, 2), (12, 24, 2), (24, 32, 1), (32, 32, 1)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=bias), nn.ReLU()]
            nn.init.kaiming_normal_(layers[-2].get_parameter("weight"))
        self.features = nn.Sequential(*layers)
        self.head = nn.Conv2d(32, len(class_names), 1, bias=bias)

    def loss(self, data: Scenes, batch: list[int]) -> Tensor:
        raise NotImplementedError


class _Tagger(_SceneNetwork):
    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x)).amax((2, 3))

    def loss(self, data: Scenes, batch: list[int]) -> Tensor:
        logits = self(data.images[batch])
        return functional.binary_cross_entropy_with_logits(logits, data.present[batch])


class _Detector(_SceneNetwork):
    """Each cell of the last map proposes a box of a garment's size around itself."""

    def forward(self, x: Tensor) -> Candidates:
        logits = self.head(self.features(x))
        rows, columns = (torch.arange(side, device=x.device) for side in logits.shape[2:])
        centres = torch.cartesian_prod(rows, columns).flip(1) * _STRIDE
        boxes = torch.cat([centres - _SIZE / 2, centres + _SIZE / 2], 1)
        return Candidates(boxes.expand(len(x), -1, -1), logits.flatten(2).mT)

    def loss(self, data: Scenes, batch: list[int]) -> Tensor:
        logits = self(data.images[batch]).logits
        wanted = torch.zeros_like(logits)
        for row, scene in enumerate(batch):
            cells = ((data.boxes[scene]["boxes"][:, :2] + _SIZE / 2) / _STRIDE).round().long()
            wanted[
                row, cells[:, 1] * (_SIDE // _STRIDE) + cells[:, 0], data.boxes[scene]["labels"]
            ] = 1
        weight = torch.tensor(3.0)
        return functional.binary_cross_entropy_with_logits(logits, wanted, pos_weight=weight)


class _Segmenter(_SceneNetwork):
    def forward(self, x: Tensor) -> Tensor:
        return functional.interpolate(self.head(self.features(x)), x.shape[2:], mode="bilinear")

    def loss(self, data: Scenes, batch: list[int]) -> Tensor:
        return functional.cross_entropy(self(data.images[batch]), data.masks[batch])


def train_on_scenes(
    task: Literal["multilabel", "detection", "segmentation"],
    data: Scenes,
    steps: int = 300,
    bias: bool = True,
) -> nn.Module:
    """Train a small network for a task, in a few seconds.

    Parameters
    ----------
    task : {"multilabel", "detection", "segmentation"}
    data : Scenes
    steps : int, default 300
        The number of batches.
    bias : bool, default True
        Whether its layers have biases.

    Returns
    -------
    nn.Module
        In evaluation mode. A detector returns `Candidates`.
    """
    kind = {"multilabel": _Tagger, "detection": _Detector, "segmentation": _Segmenter}[task]
    with seeded(0), torch.enable_grad():
        model = kind(["background", *GARMENTS] if kind is _Segmenter else GARMENTS, bias)
        optimiser = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
        for batch in torch.randint(len(data.images), (steps, 16)).tolist():
            optimiser.zero_grad()
            model.loss(data, batch).backward()
            optimiser.step()
            schedule.step()
    return model.eval()
