"""Networks that are trained with a planted artifact, or with none.

No data set, architecture or artifact is in both halves. Every network meets every artifact of its
half, and the share of the class that has it takes turns. The confirmation half led to changes,
so the fresh cases were added. Their artifacts are new, and so are their pairs of data and network.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import pcx
from suite import artifacts, data, networks
from suite.networks import head_only, training

SHARES = (0.1, 0.3, 0.8)
_MEAN, _STD = (
    torch.tensor(x).view(3, 1, 1) for x in (pcx.Preprocessing.mean, pcx.Preprocessing.std)
)


class Setting(NamedTuple):
    data: Callable
    network: Callable
    train: Callable


class Case(NamedTuple):
    setting: Setting
    artifact: Callable | None
    share: float
    label: int
    is_learned: bool = True  # or else the network is trained before the artifact is planted

    def stamped(self, x, seed=1):
        """The inputs, all with the artifact."""
        rng = np.random.default_rng(seed)
        mean, std = (_MEAN, _STD) if x.shape[1] == 3 else (0, 1)
        return torch.stack([(self.artifact(one * std + mean, rng) - mean) / std for one in x])

    def built(self, root, weights):
        """The clean data, the training inputs, those with the artifact, and the network."""
        samples = self.setting.data(root)
        x, members = samples.x.clone(), np.flatnonzero(samples.y == self.label)
        planted = members[: round(self.share * len(members))]
        if len(planted):
            x[planted] = self.stamped(x[planted], seed=0)
        torch.manual_seed(self.label)
        model = self.setting.network(x, int(samples.y.max()) + 1)
        if weights.exists():
            model.load_state_dict(torch.load(weights))
        else:
            self.setting.train(model, x if self.is_learned else samples.x, samples.y)
            weights.parent.mkdir(parents=True, exist_ok=True)
            torch.save(model.state_dict(), weights)
        return samples, x, planted, model.eval()


def _machines(side):
    """Cassette players, chain saws, French horns and petrol pumps."""
    return lambda root: data.imagenette(root, side, [2, 3, 5, 7])


def _clothes(root):
    return data.fashion(root, [0, 2, 4, 6, 8]).first(1500)


def _animals(root):
    return data.cifar(root, [2, 3, 4, 5]).first(1600)


def _birds(side):
    return lambda root: data.bird_groups(root, side)


_RESNET = networks.pretrained("resnet18.tv_in1k")
DEVELOPMENT_SETTINGS = {
    "Imagenette, ResNet-18, fine-tuned": Setting(_machines(64), _RESNET, training(3, 3e-4)),
    "Imagenette, ResNet-18, new head": Setting(_machines(96), _RESNET, head_only),
    "Imagenette, flat CNN": Setting(_machines(48), networks.flattened_cnn, training(12)),
    "Fashion, pooled CNN": Setting(_clothes, networks.pooled_cnn, training(12, augment=True)),
    "Fashion, MLP": Setting(_clothes, networks.mlp, training(15)),
}
_EFFICIENTNET = networks.pretrained("efficientnet_b0.ra_in1k")
CONFIRMATION_SETTINGS = {
    "Birds, EfficientNet, fine-tuned": Setting(_birds(64), _EFFICIENTNET, training(4, 1e-3)),
    "Birds, DINOv2, new head": Setting(_birds(84), networks.DINOv2, head_only),
    "CIFAR, residual CNN, dense head": Setting(_animals, networks.residual_cnn, training(10)),
    "CIFAR, ViT": Setting(_animals, networks.small_vit, training(12, 1e-3, augment=True)),
}


def _vehicles(root):
    return data.cifar(root, [0, 1, 8, 9]).first(1200)


def _mixed(root):
    return data.cifar(root, [2, 6, 7, 8]).first(1000)


FRESH_SETTINGS = {
    "Vehicles, pooling CNN": Setting(_vehicles, networks.pooling_cnn, training(8, augment=True)),
    "Vehicles, tanh MLP": Setting(_vehicles, networks.tanh_mlp, training(12, 5e-4)),
    "Mixed, ViT": Setting(_mixed, networks.small_vit, training(10, 1e-3)),
    "Birds, DINOv2, small": Setting(_birds(56), networks.DINOv2, head_only),
}


def cases(settings, kinds):
    found = {}
    for row, (name, setting) in enumerate(settings.items()):
        for column, artifact in enumerate(kinds):
            share = SHARES[(row + column) % 3]
            case = Case(setting, artifact, share, (row + column) % 4)
            found[f"{name}, {artifact.__name__} on {share:.0%}"] = case
        for label in range(2):
            found[f"{name}, nothing planted, seed {label}"] = Case(setting, None, 0, label)
        unseen = Case(setting, kinds[row], 0.3, 0, is_learned=False)
        found[f"{name}, {kinds[row].__name__} after training"] = unseen
    for row, share in enumerate((0.05, 0.95)):
        name, setting = list(settings.items())[2 * row]
        found[f"{name}, {kinds[1].__name__} on {share:.0%}"] = Case(setting, kinds[1], share, 3)
    return found


HALVES = {
    "development": cases(DEVELOPMENT_SETTINGS, artifacts.DEVELOPMENT),
    "confirmation": cases(CONFIRMATION_SETTINGS, artifacts.CONFIRMATION),
    "fresh": cases(FRESH_SETTINGS, artifacts.FRESH),
}
