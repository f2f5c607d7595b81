"""Does `n_prototypes="auto"` find true classes that were pooled into one?

A linear head on frozen features learns a few pooled classes against the rest. Its relevance
vectors for the pool are grouped, and the adjusted Rand index is set beside that of k-means, which
is told the number of true classes.
"""

import io
import zipfile
from functools import partial

import numpy as np
import pandas as pd
import timm
import torch
from common import arguments
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import normalize
from suite.data import photos
from torch.nn import functional

import pcx
from pcx import demo
from pcx.prototypes.matching import POWER, compress

SIZES, POOLED, DRAWS = (100, 400, 2000), (2, 3, 4), 6


def cifar(root, side):
    with zipfile.ZipFile(root / "cifar10n.zip") as archive:
        labels = pd.read_csv(archive.open("cifar10n/labels.csv"))["reference"]
        files = (archive.read(f"cifar10n/images/{row:05d}.jpg") for row in range(len(labels)))
        x = torch.stack([pcx.Preprocessing(32)(Image.open(io.BytesIO(file))) for file in files])
    return (functional.interpolate(b, side, mode="bicubic") for b in x.split(50)), labels


def fashion(root, side):
    x, y = map(torch.cat, zip(demo.load("train"), demo.load("test"), strict=True))
    grey = (functional.interpolate(b, side, mode="bilinear") for b in x.split(50))
    return ((b.expand(-1, 3, -1, -1) - 0.45) / 0.225 for b in grey), y


def folder(name, root, side):
    x, y = photos(root / name, side)
    return x.split(25), y


def backbone(name):
    if name == "dinov2":
        from transformers import AutoModel

        model = AutoModel.from_pretrained("facebook/dinov2-small")
        return lambda x: model(pixel_values=x).pooler_output
    return timm.create_model(name, pretrained=True, num_classes=0).eval()


def frozen(data, name, side, root):
    (batches, labels), model = data(root, side), backbone(name)
    with torch.inference_mode(), torch.autocast("cpu"):
        return torch.cat([model(batch).float() for batch in batches]).numpy(), labels


def digits(root):
    """The hidden layer of a network that has only learned to tell odd from even."""
    x, y = load_digits(return_X_y=True)
    network = MLPClassifier(64, max_iter=400, random_state=0).fit(x / 16, y % 2)
    return np.maximum(x / 16 @ network.coefs_[0] + network.intercepts_[0], 0), y


HALVES = {
    "development": {
        "CIFAR-10, ResNet-18": partial(frozen, cifar, "resnet18.tv_in1k", 96),
        "Fashion-MNIST, ResNet-18": partial(frozen, fashion, "resnet18.tv_in1k", 64),
        "Imagenette, ResNet-18": partial(
            frozen, partial(folder, "imagenette/train"), "resnet18.tv_in1k", 160
        ),
    },
    "confirmation": {
        "CIFAR-10, DINOv2": partial(frozen, cifar, "dinov2", 70),
        "birds, ResNet-50": partial(
            frozen, partial(folder, "cub20/images"), "resnet50.a1_in1k", 160
        ),
        "digits, MLP": digits,
    },
    "fresh": {
        "birds, DINOv2": partial(frozen, partial(folder, "cub20/images"), "dinov2", 126),
        "Fashion-MNIST, DINOv2": partial(frozen, fashion, "dinov2", 70),
    },
}


def features(name, make, options):
    path = options.cache / f"features {name}.npz"
    if not path.exists():
        options.cache.mkdir(exist_ok=True)
        x, y = make(options.data)
        np.savez(path, x=x, y=pd.factorize(np.asarray(y))[0])
    return np.load(path).values()


def pools(x, y):
    """Yield the relevance vectors of pooled classes, with the true ones."""
    rng = np.random.default_rng(0)
    for count in np.repeat(POOLED, DRAWS):
        inside = np.isin(y, rng.choice(np.unique(y), count, replace=False))
        some = rng.permutation(len(x))[:2000]
        head = LogisticRegression(C=10 / x.var(0).sum(), max_iter=200).fit(x[some], inside[some])
        for size in SIZES:
            if size <= inside.sum():
                rows = rng.choice(np.flatnonzero(inside), size, replace=False)
                yield count, normalize(x[rows] * head.coef_, "l1"), y[rows]


def groups(vectors, **parameters):
    return pcx.ClassPrototypes(**parameters).fit(vectors, np.zeros(len(vectors))).assignments_


def measure(vectors, truth, count):
    found, points = groups(vectors), compress(vectors, POWER)
    told = KMeans(count, n_init=10, random_state=0).fit_predict(points)
    centred = points - points.mean(0)
    gaussian = np.random.default_rng(0).normal(size=(len(points),) * 2) @ centred
    return {
        "samples": len(vectors),
        "pcx": adjusted_rand_score(truth, found),
        "k-means": adjusted_rand_score(truth, told),
        "right number": len(set(found)) == count,
        "one for a Gaussian": len(set(groups(gaussian, power=1))) == 1,
    }


if __name__ == "__main__":
    options = arguments(__doc__, halves=list(HALVES))
    for half in options.halves:
        table = pd.DataFrame(
            {"case": name, **measure(vectors, truth, count)}
            for name, make in HALVES[half].items()
            for count, vectors, truth in pools(*features(name, make, options))
        )
        means = table.groupby(["case", "samples"]).mean()
        means["ratio"] = means["pcx"] / means["k-means"]
        print(f"{half}\n{means.round(2).to_string()}\n")
