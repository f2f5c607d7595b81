"""The cases. No data set and no architecture is in both halves."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from suite import data, networks
from suite.networks import head_only, training

SIX, IMAGENETTE = [0, 1, 3, 4, 7, 8], [0, 1, 2, 4, 5, 7, 8]
ANIMALS_AND_VEHICLES, DIGITS = [0, 1, 2, 3, 6, 8], [0, 1, 2, 3, 5, 6, 7]
_STOCK_RESNET = networks.imagenet_resnet([0, 217, 482, 497, 566, 571, 574])
_EFFICIENTNET = "efficientnet_b0.ra_in1k"


class Case(NamedTuple):
    data: Callable  # from the folder of data sets
    network: Callable  # from some inputs and the number of classes
    train: Callable

    def built(self, root, weights):
        """The data and the trained model. The file `weights` keeps that for the next run."""
        samples = self.data(root)
        torch.manual_seed(0)
        model = self.network(samples.x, int(samples.y.max()) + 1)
        if weights.exists():
            model.load_state_dict(torch.load(weights))
        else:
            self.train(model, samples.x, samples.y)
            weights.parent.mkdir(parents=True, exist_ok=True)
            torch.save(model.state_dict(), weights)
        return samples, model.eval()


def _fashion(count, known=SIX):
    return lambda root: data.fashion(root, known).first(count)


def _imagenette(count, side):
    return lambda root: data.imagenette(root, side, IMAGENETTE).first(count)


def _cifar(count, known=ANIMALS_AND_VEHICLES):
    return lambda root: data.cifar(root, known).first(count)


def _text(_):
    return data.text(["asyncio", "email", "logging", "unittest", "http", "multiprocessing"])


def _other_text(_):
    return data.text(["urllib", "importlib", "tkinter", "idlelib", "xmlrpc", "wsgiref"])


def _table(count, features):
    return lambda _: data.synthetic_table(features).first(count)


DEVELOPMENT = {
    "Fashion, CNN, stopped early": Case(_fashion(2500), networks.pooled_cnn, training(4)),
    "Fashion, CNN, augmented": Case(
        _fashion(1000), networks.pooled_cnn, training(20, augment=True)
    ),
    "Fashion, flat CNN, past perfect": Case(_fashion(500), networks.flattened_cnn, training(40)),
    "Fashion, flat CNN, imbalanced": Case(
        lambda root: data.fashion(root, [0, 2, 3, 4, 6, 8]).imbalanced(),
        networks.flattened_cnn,
        training(40, until=0.96),
    ),
    "Fashion, MLP, just perfect": Case(_fashion(1000), networks.mlp, training(99, until=1)),
    "Fashion, CNN, easy": Case(_fashion(600, [1, 7]), networks.flattened_cnn, training(6)),
    "Fashion, CNN, ten frames each": Case(
        lambda root: _fashion(200)(root).with_frames(10, 0.1), networks.pooled_cnn, training(4)
    ),
    "Table of 200, MLP, past perfect": Case(_table(500, 200), networks.mlp, training(30)),
    "Table of 30, MLP, stopped early": Case(_table(1900, 30), networks.mlp, training(5)),
    "Signals, CNN, just perfect": Case(
        lambda _: data.signals().first(600), networks.signal_cnn, training(60, until=1)
    ),
    "Imagenette, stock ResNet-18": Case(_imagenette(700, 112), _STOCK_RESNET, networks.as_it_is),
    "Imagenette, stock ResNet-18, large": Case(
        _imagenette(420, 192), _STOCK_RESNET, networks.as_it_is
    ),
    "Imagenette, ResNet-18, fine-tuned": Case(
        _imagenette(420, 64), networks.pretrained("resnet18.tv_in1k"), training(4, 3e-4)
    ),
    "Fashion, MLP, easy, past perfect": Case(_fashion(900, [1, 8, 9]), networks.mlp, training(150)),
    "Signals, CNN, smoothed labels": Case(
        lambda _: data.signals().first(300), networks.signal_cnn, training(60, smoothing=0.1)
    ),
    "Imagenette, ResNet-18, new head": Case(
        _imagenette(210, 64), networks.pretrained("resnet18.tv_in1k"), head_only
    ),
    "Imagenette, flat CNN, past perfect": Case(
        _imagenette(300, 32), networks.flattened_cnn, training(30)
    ),
    "Text, CNN, past perfect": Case(_text, networks.TextCNN, training(25, 5e-3)),
}

CONFIRMATION = {
    "CIFAR, residual CNN, stopped early": Case(_cifar(3000), networks.residual_cnn, training(4)),
    "CIFAR, residual CNN, past perfect": Case(_cifar(600), networks.residual_cnn, training(40)),
    "CIFAR, ViT, augmented": Case(
        _cifar(1500), networks.small_vit, training(15, 1e-3, augment=True)
    ),
    "CIFAR, tanh MLP, just perfect": Case(_cifar(800), networks.tanh_mlp, training(60, 5e-4, 1)),
    "CIFAR, EfficientNet, fine-tuned": Case(
        _cifar(500), networks.pretrained(_EFFICIENTNET, 64), training(4, 1e-3)
    ),
    "CIFAR, EfficientNet, easy head": Case(
        _cifar(400, [1, 6]), networks.pretrained(_EFFICIENTNET, 64), head_only
    ),
    "Birds, DINOv2, new head": Case(lambda root: data.birds(root, 98), networks.DINOv2, head_only),
    "Birds, EfficientNet, new head": Case(
        lambda root: data.birds(root, 98), networks.pretrained(_EFFICIENTNET), head_only
    ),
    "Digits, tanh MLP, past perfect": Case(
        lambda _: data.digits(DIGITS), networks.tanh_mlp, training(100)
    ),
    "Digits, residual CNN, smoothed labels": Case(
        lambda _: data.digits(DIGITS).imbalanced(),
        networks.residual_cnn,
        training(60, smoothing=0.1),
    ),
    "Digits, tanh MLP, three frames each": Case(
        lambda _: data.digits(DIGITS).first(300).with_frames(3, 0.1), networks.tanh_mlp, training(8)
    ),
    "Breast cancer, tanh MLP": Case(lambda _: data.breast_cancer(), networks.tanh_mlp, training(8)),
    "Other text, GRU, past perfect": Case(_other_text, networks.TextGRU, training(20, 5e-3)),
    "Other text, GRU, stopped early": Case(_other_text, networks.TextGRU, training(3, 5e-3)),
    "Other text, bag, past perfect": Case(_other_text, networks.BagOfWords, training(30, 5e-3)),
}
