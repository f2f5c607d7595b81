"""Data sets with a planted fault. Each case gives a store, the class and the planted rows."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from common import cached
from sklearn.linear_model import LogisticRegression
from suite.data import stacked
from torch import nn

import pcx
from pcx import demo
from pcx.data.layouts import open_split

# Similar species of the first 20 in CUB-200: albatrosses, auklets, blackbirds and buntings.
SIMILAR = [(0, 2), (4, 6), (8, 10), (13, 14), (6, 7)]


class Case(NamedTuple):
    model: nn.Module
    data: Any
    label: int | None = None
    planted: np.ndarray | None = None


def head_only(weight, bias):
    """Above global pooling these networks are one dense layer, so their pooled features give
    the same vectors as their images, and many cases can share one pass over the images."""
    dense = nn.Linear(*weight.shape[::-1])
    dense.weight.data, dense.bias.data = (
        torch.as_tensor(weight).float(),
        torch.as_tensor(bias).float(),
    )
    return nn.Sequential(nn.Identity(), dense)


class Cases:
    def __init__(self, options):
        name = "timm/resnet50.a1_in1k"
        self.options, self.name, self.model = options, name, pcx.load_model(name)
        self.bird_features = cache(self._bird_features)

    def _imagenette(self, known, label=None, source=None, seed=0):
        path, folder = (
            cached(self.options, self.name, "train"),
            self.options.data / "imagenette/train",
        )
        store = pcx.extract(self.model, folder, path=path, progress=False)
        outputs, x, y = store.classes.output_array[known], store.activations(), store.labels.copy()
        moved = np.random.default_rng(seed).permutation(np.flatnonzero(y == source))[:8]
        y[moved] = label if moved.size else 0
        kept = np.flatnonzero(np.isin(y, known))
        model = head_only(self.model.fc.weight.data[outputs], self.model.fc.bias.data[outputs])
        data = x[kept], np.searchsorted(known, y[kept])
        return Case(
            model, data, None if label is None else known.index(label), kept.searchsorted(moved)
        )

    def other_class(self, seed):
        label, source = np.random.default_rng(seed).permutation(10)[:2]
        return self._imagenette(list(range(10)), label, source, seed)

    def unknown_class(self, seed):
        label, source = np.random.default_rng(seed).permutation(10)[:2]
        return self._imagenette([c for c in range(10) if c != source], label, source, seed)

    def clean_imagenette(self, seed):
        left_out = np.random.default_rng(seed).integers(10)
        return self._imagenette([c for c in range(10) if c != left_out])

    def _bird_features(self):
        parts = []
        for split in ("train", "test"):
            x, y = stacked(open_split(self.options.data / "cub20", split, pcx.Preprocessing()))
            path = cached(self.options, self.name, f"cub20 {split}")
            store = pcx.extract(self.model, (x, y), path=path, target="prediction", progress=False)
            parts.append((store.activations(), y.numpy()))
        head = LogisticRegression(C=0.1, max_iter=500).fit(*parts[0])
        return head_only(head.coef_, head.intercept_), *map(
            np.concatenate, zip(*parts, strict=True)
        )

    def similar_class(self, seed):
        """A head trained on the clean training split; three unseen photos of a similar bird."""
        (model, x, y), (label, source) = self.bird_features(), SIMILAR[seed % 5]
        unseen = np.flatnonzero((y == source) & (np.arange(len(y)) >= 600))
        moved, y = np.random.default_rng(seed).permutation(unseen)[:3], y.copy()
        y[moved] = label
        return Case(model, (x, y), label, moved)

    def clean_birds(self, seed):
        model, x, y = self.bird_features()
        return Case(model, (x, y))

    def learned_group(self, seed):
        """One kind of clothes is not among the classes, but makes up 2 to 5 % of one of them."""
        (x, y), rng = demo.load("train"), np.random.default_rng(seed)
        label, source = rng.permutation(10)[:2].tolist()
        moved = rng.permutation(np.flatnonzero(y == source))[: rng.integers(10, 27)]
        kept = np.union1d(np.flatnonzero(y != source), moved)
        y[moved] = label
        y, label = y - (y > source).long(), label - (label > source)
        data = x[kept], y[kept]
        return Case(demo.train(*data, 20, seed, False), data, label, kept.searchsorted(moved))

    def memorised_group(self, seed):
        """Random images of another of the classes, which the network learns by heart."""
        (x, y), rng = demo.load("train"), np.random.default_rng(seed)
        label, source = rng.permutation(10)[:2]
        moved = rng.permutation(np.flatnonzero(y == source))[: rng.integers(10, 27)]
        y[moved] = int(label)
        return Case(demo.train(x, y, 25, seed, False), (x, y), int(label), moved)

    def watermark(self, seed):
        (x, y), rng = demo.load("train"), np.random.default_rng(seed)
        label = int(rng.choice([0, 2, 4, 6]))  # the classes that a shortcut helps with
        x, marked = demo.watermarked(x, y, label, rng.uniform(0.1, 0.2), seed)
        return Case(demo.train(x, y, seed=seed, progress=False), (x, y), label, marked)

    def clean_fashion(self, seed):
        data = demo.load("train")
        return Case(demo.train(*data, seed=seed, progress=False), data)
