"""Data sets, each with ordinary samples and with near and far foreign ones."""

import io
import re
import sysconfig
import zipfile
import zlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn import datasets
from torch.nn import functional

import pcx
from pcx import demo
from pcx.data.images import image_folder
from pcx.data.layouts import open_split

VOCABULARY, WORDS = 4096, 24


@dataclass(frozen=True)
class Data:
    x: torch.Tensor
    y: torch.Tensor
    new_x: torch.Tensor
    new_y: torch.Tensor
    near: torch.Tensor  # other classes of the same kind
    far: torch.Tensor  # another kind of data

    def first(self, count):
        return replace(self, x=self.x[:count], y=self.y[:count])

    def imbalanced(self):
        """Each class keeps 60 % as many samples as the one before, in training and afterwards."""

        def thinned(x, y):
            kept = torch.rand(len(y), generator=seeded()) < 0.6**y
            return x[kept], y[kept]

        return Data(*thinned(self.x, self.y), *thinned(self.new_x, self.new_y), self.near, self.far)

    def with_frames(self, frames, noise):
        """Every training sample several times, each with a little noise."""
        x = self.x.repeat_interleave(frames, 0)
        x = x + noise * x.std() * torch.randn(x.shape, generator=seeded()) * (x != 0)
        return replace(self, x=x, y=self.y.repeat_interleave(frames))


def seeded():
    return torch.Generator().manual_seed(0)


def shuffled(x, y):
    order = torch.randperm(len(x), generator=seeded())
    return x[order], y[order]


def with_classes(train, new, known, far, most=1000):
    """The `known` classes as ordinary data, and the others as near foreign data."""
    (x, y), (new_x, new_y), known = shuffled(*train), shuffled(*new), torch.tensor(known)
    fitted, inside = torch.isin(y, known), torch.isin(new_y, known)
    near = torch.cat([new_x[~inside], x[~fitted]])[: most * 2 // 5]
    new_labels = torch.bucketize(new_y[inside], known)[:most]
    return Data(
        x[fitted], torch.bucketize(y[fitted], known), new_x[inside][:most], new_labels, near, far
    )


def stacked(dataset):
    return torch.utils.data.default_collate([dataset[i] for i in range(len(dataset))])


@cache
def photos(folder, side):
    return stacked(image_folder(folder, pcx.Preprocessing(side)))


def textures_and_digits(root, side):
    return torch.cat([photos(root / "ood" / name, side)[0][::2] for name in ("textures", "digits")])


def fashion(root, known):
    x, y = shuffled(*map(torch.cat, zip(demo.load("train"), demo.load("test"), strict=True)))
    textures = photos(root / "ood/textures", 28)[0].mean(1, keepdim=True).mul(0.225).add(0.45)
    far = torch.cat([demo.foreign_images(100), textures[::2].clamp(0, 1)])
    return with_classes((x[:4200], y[:4200]), (x[4200:], y[4200:]), known, far)


def imagenette(root, side, known):
    train, new = (photos(root / "imagenette" / split, side) for split in ("train", "test"))
    data = with_classes(train, new, known, textures_and_digits(root, side))
    objects = photos(root / "ood/objects", side)[0][::2]
    return replace(data, near=torch.cat([data.near[:150], objects]))


def birds(root, side):
    transform = pcx.Preprocessing(side)
    train, new = (
        stacked(open_split(root / "cub20", part, transform)) for part in ("train", "test")
    )
    far = torch.cat(
        [photos(root / "pets/test", side)[0], photos(root / "ood/textures", side)[0][::4]]
    )
    known = [label for label in range(20) if label % 10 not in (2, 5, 8)]
    return with_classes(train, new, known, far, most=400)


@cache
def bird_groups(root, side):
    """Four classes of five unrelated species each, so that every class has several true kinds."""
    transform = pcx.Preprocessing(side)
    (x, y), (new_x, new_y) = (
        stacked(open_split(root / "cub20", part, transform)) for part in ("train", "test")
    )
    return with_classes((x, y % 4), (new_x, new_y % 4), [0, 1, 2, 3], new_x[:0])


@cache
def _cifar_images(root):
    transform = pcx.Preprocessing(32)
    with zipfile.ZipFile(root / "cifar10n.zip") as archive:
        table = pd.read_csv(archive.open("cifar10n/labels.csv"))[:7000]
        files = (archive.read(f"cifar10n/images/{row:05d}.jpg") for row in range(len(table)))
        x = torch.stack([transform(Image.open(io.BytesIO(file))) for file in files])
    return x, torch.tensor(pd.factorize(table["reference"], sort=True)[0])


def cifar(root, known):
    x, y = _cifar_images(root)
    far = textures_and_digits(root, 32)
    return with_classes((x[:5000], y[:5000]), (x[5000:], y[5000:]), known, far)


def digits(known):
    x, y = datasets.load_digits(return_X_y=True)
    x, y = shuffled(torch.tensor(x).float().view(-1, 1, 8, 8) / 16, torch.tensor(y))
    far = functional.adaptive_avg_pool2d(demo.load("test")[0][::5], 8)
    return with_classes((x[:900], y[:900]), (x[900:], y[900:]), known, far)


def _with_shuffled_columns(x):
    """Rows whose values are each ordinary, but do not belong together."""
    return x.gather(0, torch.rand(x.shape, generator=seeded()).argsort(0))


def synthetic_table(features):
    x, y = datasets.make_classification(
        5000, features, n_informative=15, n_redundant=5, n_classes=5, class_sep=2, random_state=1
    )
    x, y = torch.tensor(x / x.std(0)).float(), torch.tensor(y)
    far = _with_shuffled_columns(x)[:200]
    return with_classes((x[:3300], y[:3300]), (x[3300:], y[3300:]), [0, 1, 2], far)


def breast_cancer():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    x, y = shuffled(torch.tensor((x - x.mean(0)) / x.std(0)).float(), torch.tensor(y))
    near = x[250:].clone()
    near[:, :10] = x[250:].roll(1, 0)[:, :10]  # a third of the values is another patient's
    return Data(x[:250], y[:250], x[250:], y[250:], near, _with_shuffled_columns(x)[:200])


def signals():
    """Noisy tones on two channels, whose class is their frequency. Far ones are random walks."""
    generator, time = seeded(), torch.linspace(0, 1, 128)
    y = torch.arange(3000) % 6
    frequency = 4 + 3 * y + torch.randn(3000, generator=generator)
    phase, size = torch.rand(2, 3000, 2, 1, generator=generator)
    x = (0.5 + size) * torch.sin(2 * np.pi * (frequency[:, None, None] * time + phase))
    x += 0.7 * torch.randn(x.shape, generator=generator)
    far = torch.randn(200, 2, 128, generator=generator).cumsum(2) / 8
    return with_classes((x[:1500], y[:1500]), (x[1500:], y[1500:]), [0, 1, 3, 4], far)


def _passages(package):
    """Stretches of a package of Python's standard library, as hashed words."""
    files = sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
    words = re.findall("[a-z]+", " ".join(file.read_text("utf-8") for file in files).lower())
    ids = torch.tensor([zlib.crc32(word.encode()) % (VOCABULARY - 1) + 1 for word in words])
    passages = ids[: len(ids) // WORDS * WORDS].view(-1, WORDS)
    return passages[torch.randperm(len(passages), generator=seeded())[:550]]


def text(packages):
    """The first four of six packages are the classes."""
    parts = list(map(_passages, packages))
    labels = torch.cat([torch.full((len(part),), label) for label, part in enumerate(parts)])
    x, y = shuffled(torch.cat(parts), labels)
    half = len(x) // 2
    far = _passages("pydoc_data")[:200]
    return with_classes((x[:half], y[:half]), (x[half:], y[half:]), [0, 1, 2, 3], far)


def absurd(data):
    """Blank, noise and wrongly scaled inputs. Tokens have no scale."""
    x = data.new_x[:40]
    if not x.is_floating_point():
        noise = torch.randint(1, VOCABULARY, x.shape, generator=seeded())
        return {"blank": torch.zeros_like(x[:4]), "noise": noise}
    low, high = data.x.min(), data.x.max()
    levels = torch.tensor([0, low, high, (low + high) / 2])
    return {
        "blank": torch.stack([torch.full_like(x[0], level) for level in levels]),
        "noise": low + (high - low) * torch.rand(x.shape, generator=seeded()),
        "scaled": torch.cat([x[:20] * 255, x[20:] / 255]),
    }


def blurred(x):
    """Each value mixed with its neighbours, over a fourteenth of the side, or three values."""
    width = max(3, x.shape[-1] // 28 * 2 + 1)
    pool = functional.avg_pool2d if x.ndim == 4 else functional.avg_pool1d
    return pool(x, width, 1, width // 2, count_include_pad=False)


def darkened(x):
    """At 70 % of the brightness."""
    black = x.amin((0, 2, 3), keepdim=True)
    return black + 0.7 * (x - black)


def corrupted(x):
    """Noise of three strengths; for images also blur. Of tokens, some are replaced."""
    strength = torch.tensor([0.3, 0.6, 1.0]).repeat(len(x))[: len(x)].view(-1, *[1] * (x.ndim - 1))
    if not x.is_floating_point():
        lost = torch.rand(x.shape, generator=seeded()) < 0.7 * strength
        return torch.where(lost, torch.randint(1, VOCABULARY, x.shape, generator=seeded()), x)
    noisy = x + strength * x.std() * torch.randn(x.shape, generator=seeded())
    if x.ndim == 4:
        noisy[::4] = blurred(x[::4])
    return noisy
