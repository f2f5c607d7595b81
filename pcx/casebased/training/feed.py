"""Batches for training, taken as far through the model as it is frozen."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import WeightedRandomSampler

from pcx.data.batches import NO_LABEL, Batch, label_array, main_input
from pcx.data.classes import require_same_numbering
from pcx.data.images import ImageFiles, require_no_strays
from pcx.data.sources import Indexed
from pcx.data.views import random_view
from pcx.errors import DataError
from pcx.model.inference import fast_inference
from pcx.relevance.private import device_of, weights_version
from pcx.support.progress import progress_bar

if TYPE_CHECKING:
    from pcx.casebased.model import CaseBasedModel

Level = Literal["backbone", "scores"]
CACHE_BYTES = 2_000_000_000


class Feed:
    """A frozen backbone runs once for each image and its mirror image, if there are no other views.

    Rows are positions in the source. What is cached is computed in one fixed order, so that a
    resumed run gets the same bits.
    """

    def __init__(
        self,
        model: "CaseBasedModel",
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
        self._cache: dict[tuple[Level, bool], tuple[Any, Tensor, Tensor]] = {}

    def _indexed(self, data: Any) -> Indexed:
        source = self.model.open(data)
        if not isinstance(source, Indexed):
            raise DataError("This needs images that can be read by index: a Dataset or its loader.")
        require_no_strays(source.dataset)
        return source

    def _plain(self) -> Indexed:
        source, own = self.source, self.model.preprocessing
        if not source.is_random:
            return source
        shape = tuple(main_input(source.example()).shape[2:])
        if source.samples is None or own is None or not source.normalisation or own.size != shape:
            raise DataError(
                "The data is augmented at random, but prototypes must be patches of real images. "
                "Also pass the images without augmentation: fit(loader, plain=dataset)."
            )
        return Indexed(ImageFiles(source.samples, own), source.indices)

    def labels_of(self, batch: Batch) -> Tensor:
        labels = label_array(batch)
        if (labels == NO_LABEL).any():
            raise DataError("Every training image needs a label. Put each class in its own folder.")
        if (wrong := (labels < 0) | (labels >= self.model.n_classes)).any():
            raise DataError(
                f"Sample {batch.indices[wrong][0]} has the label {labels[wrong][0]}, but the model "
                f"has n_classes={self.model.n_classes}. Number the classes from 0."
            )
        return torch.from_numpy(labels).to(self.device)

    def order(self) -> np.ndarray:
        """The rows of one pass: shuffled, or drawn by the weights of the loader's sampler."""
        indices, sampler = self.source.indices, getattr(self.source.loader, "sampler", None)
        if isinstance(sampler, WeightedRandomSampler):
            return torch.multinomial(sampler.weights[indices], len(indices), True).numpy()
        return torch.randperm(len(indices)).numpy()

    def images(self, groups: list[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        """Augmented images, and their labels."""
        seeds = torch.Generator().manual_seed(torch.initial_seed())
        for batch in self.source.load_groups(
            [self.source.indices[g] for g in groups], self.device, seeds
        ):
            x = main_input(batch.inputs).to(self.device, torch.float32, non_blocking=True)
            if self.augment != "none":
                x = torch.where(_coins(len(x), x.device).view(-1, 1, 1, 1), x.flip(3), x)
            yield (random_view(x, 1.0) if self.augment == "crop" else x), self.labels_of(batch)

    def frozen(self, level: Level, groups: list[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        """What the model makes of the augmented images, up to `level`."""
        if self.plain is not self.source or self.augment == "crop" or not self._fits(level):
            for x, labels in self.images(groups):
                yield self._raise(self.run_backbone(x), level), labels
            return
        values, labels = self._cached(level, False)
        mirrors = self._cached(level, True)[0] if self.augment == "mirror" else None
        for rows in groups:
            batch = values[rows]
            if mirrors is not None:
                mirrored = _coins(len(rows), self.device)
                batch[mirrored] = mirrors[rows][mirrored]
            yield batch, labels[rows]

    def features(self, rows: np.ndarray | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Feature maps of the plain images, and their labels."""
        batches = self.backbone_outputs(False, rows)
        return ((self.model.extractor.add_on(values), labels) for values, labels in batches)

    def run_backbone(self, x: Tensor) -> Tensor:
        return fast_inference(self.model.extractor.backbone)(x)

    def _raise(self, values: Tensor, level: Level) -> Tensor:
        if level == "backbone":
            return values
        with torch.no_grad(), self.model.evaluating():
            return self.model.score(self.model.extractor.add_on(values))

    @cached_property
    def _backbone_values(self) -> int:
        return self.run_backbone(main_input(self.plain.example())).numel()

    def _fits(self, level: Level) -> bool:
        each = self.model.n_prototypes if level == "scores" else self._backbone_values
        views = 2 if self.augment == "mirror" else 1
        return 4 * each * views * len(self.plain.indices) <= CACHE_BYTES

    def backbone_outputs(
        self, mirrored: bool = False, rows: np.ndarray | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        if not self._fits("backbone"):
            return self._computed(mirrored, rows)
        values, labels = self._cached("backbone", mirrored)
        chosen: Any = slice(None) if rows is None else rows
        return zip(values[chosen].split(32), labels[chosen].split(32), strict=True)

    def _computed(
        self, mirrored: bool, rows: np.ndarray | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        indices = self.plain.indices if rows is None else self.plain.indices[rows]
        batches = self.plain.batches_of(indices, self.device)
        for batch in progress_bar("Reading images", self.progress, batches):
            x = main_input(batch.inputs)
            yield self.run_backbone(x.flip(3) if mirrored else x), self.labels_of(batch)

    def _cached(self, level: Level, mirrored: bool) -> tuple[Tensor, Tensor]:
        model = self.model
        parts = (
            [model.extractor, model.similarity] if level == "scores" else [model.extractor.backbone]
        )
        marks = [weights_version(part) for part in parts]
        if self._cache.get((level, mirrored), [None])[0] != marks:
            self._cache.pop((level, mirrored), None)
            read = self.backbone_outputs if level == "scores" else self._computed
            batches = [(self._raise(values, level), labels) for values, labels in read(mirrored)]
            values, labels = map(torch.cat, zip(*batches, strict=True))
            self._cache[level, mirrored] = marks, values, labels
        return self._cache[level, mirrored][1:]


def _coins(count: int, device: torch.device) -> Tensor:
    return (torch.rand(count) < 0.5).to(device)
