"""Batches for training, taken as far through the model as it is frozen."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import WeightedRandomSampler

from pcx.casebased.network import PrototypeNetwork
from pcx.data.batches import Batch, main_input
from pcx.data.classes import require_same_numbering
from pcx.data.images import require_no_strays
from pcx.data.labels import NO_LABEL, label_array
from pcx.data.sources import Indexed
from pcx.data.views import random_view
from pcx.errors import DataError
from pcx.model.inference import fast_inference
from pcx.model.passes import BatchLimit
from pcx.relevance.private import device_of, weights_version
from pcx.support.progress import progress_bar

Level = Literal["backbone", "scores"]
CACHE_BYTES = 2_000_000_000


class _Cached(NamedTuple):
    weights: list[Any]  # the versions of the weights that gave these values
    values: Tensor
    labels: Tensor


class Feed:
    """The training images of one model, in batches.

    A frozen backbone runs once for each image and its mirror image, if there are no other views.
    Rows are positions in the source, and a group is the rows of one batch. What is cached is
    computed in one fixed order, so that a resumed run gets the same bits.
    """

    def __init__(
        self,
        model: PrototypeNetwork,
        data: Any,
        plain: Any = None,
        augment: str = "none",
        progress: bool = True,
    ) -> None:
        self.model, self.augment, self.progress = model, augment, progress
        self.device = device_of(model)
        self.source = self._indexed(data)
        self.plain = self._plain() if plain is None else self._indexed(plain)
        require_same_numbering(self.source.class_names, self.plain.class_names)
        if model.class_names != [str(label) for label in range(model.n_classes)]:
            require_same_numbering(model.class_names, self.source.class_names)
        if self.plain.is_random:
            raise DataError("plain= must give the same image each time. Take its augmentation out.")
        self._cache: dict[tuple[Level, bool], _Cached] = {}
        self._limit = BatchLimit()

    def _indexed(self, data: Any) -> Indexed:
        source = self.model.open(data)
        if not isinstance(source, Indexed):
            raise DataError("This needs images that can be read by index: a Dataset or its loader.")
        require_no_strays(source.dataset)
        return source

    def _plain(self) -> Indexed:
        plain = self.source.without_augmentation(self.model.preprocessing)
        if plain is None:
            raise DataError(
                "The data is augmented at random, but prototypes must be patches of real images. "
                "Also pass the images without augmentation: fit(loader, plain=dataset)."
            )
        return plain

    def labels_of(self, batch: Batch) -> Tensor:
        """Return a batch's labels, checked and on the model's device."""
        labels = label_array(batch)
        if (labels == NO_LABEL).any():
            raise DataError("Every training image needs a label. Put each class in its own folder.")
        wrong = (labels < 0) | (labels >= self.model.n_classes)
        if wrong.any():
            raise DataError(
                f"Sample {batch.indices[wrong][0]} has the label {labels[wrong][0]}, but the model "
                f"has n_classes={self.model.n_classes}. Number the classes from 0."
            )
        return torch.from_numpy(labels).to(self.device)

    def order(self) -> np.ndarray:
        """The rows of one pass: shuffled, or drawn by the weights of the loader's sampler."""
        indices = self.source.indices
        sampler = getattr(self.source.loader, "sampler", None)
        if isinstance(sampler, WeightedRandomSampler):
            return torch.multinomial(
                sampler.weights[indices.tolist()], len(indices), replacement=True
            ).numpy()
        return torch.randperm(len(indices)).numpy()

    def images(self, groups: list[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        """Augmented images, and their labels."""
        seeds = torch.Generator().manual_seed(torch.initial_seed())
        indices = [self.source.indices[rows] for rows in groups]
        for batch in self.source.load_groups(indices, self.device, seeds):
            x = main_input(batch.inputs)
            x = x.to(self.device, torch.float32, non_blocking=self.device.type == "cuda")
            if self.augment != "none":
                mirrored = _coin_flips(len(x), x.device)
                x = torch.where(mirrored.view(-1, 1, 1, 1), x.flip(3), x)
            if self.augment == "crop":
                x = random_view(x, 1.0)
            yield x, self.labels_of(batch)

    def frozen(self, level: Level, groups: list[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        """What the model makes of the augmented images, up to `level`."""
        if self.plain is not self.source or self.augment == "crop" or not self._fits(level):
            for x, labels in self.images(groups):
                yield self._continue_to(self.run_backbone(x), level), labels
            return
        values, labels = self._cached(level, mirrored=False)
        mirrors = self._cached(level, mirrored=True)[0] if self.augment == "mirror" else None
        for rows in groups:
            batch = values[rows]
            if mirrors is not None:
                mirrored = _coin_flips(len(rows), self.device)
                batch[mirrored] = mirrors[rows][mirrored]
            yield batch, labels[rows]

    def features(self, rows: np.ndarray | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Feature maps of the plain images, and their labels."""
        batches = self.backbone_outputs(rows=rows)
        return ((self.model.extractor.add_on(values), labels) for values, labels in batches)

    def run_backbone(self, x: Tensor) -> Tensor:
        """Run the backbone in evaluation mode, without gradients."""
        return fast_inference(self.model.extractor.backbone)(x)

    def _continue_to(self, values: Tensor, level: Level) -> Tensor:
        if level == "backbone":
            return values
        with torch.no_grad(), self.model.evaluating():
            return self.model.score(self.model.extractor.add_on(values))

    @cached_property
    def _backbone_values(self) -> int:
        return self.run_backbone(main_input(self.plain.example())).numel()

    def _fits(self, level: Level) -> bool:
        values_per_image = self.model.n_prototypes if level == "scores" else self._backbone_values
        views = 2 if self.augment == "mirror" else 1
        return (
            torch.float32.itemsize * values_per_image * views * len(self.plain.indices)
            <= CACHE_BYTES
        )

    def backbone_outputs(
        self, mirrored: bool = False, rows: np.ndarray | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the backbone's outputs for the plain images, and their labels."""
        if not self._fits("backbone"):
            return self._computed(mirrored, rows)
        values, labels = self._cached("backbone", mirrored)
        if rows is not None:
            values, labels = values[rows], labels[rows]
        return zip(values.split(32), labels.split(32), strict=True)

    def _computed(
        self, mirrored: bool, rows: np.ndarray | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        def read(batch: Batch) -> tuple[Tensor, Tensor]:
            x = main_input(batch.inputs)
            return self.run_backbone(x.flip(3) if mirrored else x), self.labels_of(batch)

        indices = self.plain.indices if rows is None else self.plain.indices[rows]
        batches = self.plain.batches_of(indices, self.device)
        for batch in progress_bar("Reading images", self.progress, batches):
            yield from (outputs for _, outputs in self._limit.pieces(batch, read))

    def _cached(self, level: Level, mirrored: bool) -> tuple[Tensor, Tensor]:
        model = self.model
        if level == "scores":
            weights = [weights_version(model.extractor), weights_version(model.similarity)]
        else:
            weights = [weights_version(model.extractor.backbone)]
        key = level, mirrored
        if key in self._cache and self._cache[key].weights != weights:
            del self._cache[key]  # frees its memory before the new values come
        if key not in self._cache:
            read = self.backbone_outputs if level == "scores" else self._computed
            batches = [
                (self._continue_to(values, level), labels) for values, labels in read(mirrored)
            ]
            values, labels = map(torch.cat, zip(*batches, strict=True))
            self._cache[key] = _Cached(weights, values, labels)
        return self._cache[key].values, self._cache[key].labels


def _coin_flips(count: int, device: torch.device) -> Tensor:
    return (torch.rand(count) < 0.5).to(device)
