"""Joining stored results with the model and the samples that they came from."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from zennit.core import Composite

from pcx.data.batches import NO_LABEL, Inputs, label_array, main_input
from pcx.data.display import Display
from pcx.data.images import ImageFiles
from pcx.data.opening import open_source
from pcx.data.preprocessing import Preprocessing, preprocessing_of, require_normalisation
from pcx.data.sources import Indexed, Source, Stream
from pcx.errors import DataError, MismatchError, ModelError
from pcx.extraction.extract import require_same_behaviour
from pcx.extraction.extractor import Extractor
from pcx.relevance.composites import describe, describe_object
from pcx.relevance.engine import Engine
from pcx.relevance.private import weights_digest, weights_version
from pcx.store.files import require_match
from pcx.store.reader import RelevanceStore

REFIT = "Use what it was made with, or fit again."


@dataclass
class Binding:
    """Refuses a model or data that does not belong to the store. Both may be missing."""

    store: RelevanceStore
    layer: str
    model: nn.Module | None
    composite: str | Composite
    device: str | torch.device | None
    precision: str
    preprocessing: Callable[..., Any] | None
    concept: Any
    data: Any = None
    ready: Extractor | None = None  # the extractor that has just filled the store

    def __post_init__(self) -> None:
        self._marks = None if self.model is None else weights_version(self.model)
        if self.model is not None and self.ready is None:
            self._require_origin(self.model)

    def checked_model(self) -> nn.Module:
        model = require_model(self.model)
        if (marks := weights_version(model)) != self._marks:  # it may have been trained since
            self._require_origin(model)
            self._marks = marks
        return model

    def _require_origin(self, model: nn.Module) -> None:
        if isinstance(self.composite, str) and "#" in self.composite:
            raise MismatchError(
                f"{self.store.path} was made with the customised composite {self.composite}, "
                "which a file cannot hold. Pass it again: PCX.load(path, model, composite=...)."
            )
        now = {"weights": weights_digest(model), "composite": describe(self.composite)}
        require_match(self.store.fingerprint, now, self.store.path, REFIT)
        stored = (self.store.fingerprint["concepts"] or {}).get(self.layer)
        given = self.concept and describe_object(self.concept)
        if stored or not str(given).startswith("ChannelConcept#"):
            require_match({"concept=": stored}, {"concept=": given}, self.store.path, REFIT)

    @property
    def concept_axis(self) -> int:
        return self.store.concept_axis(self.layer)

    def extractor(self, example: Inputs) -> Extractor:
        """An extractor like the one that made the stored vectors."""
        model, made = self.checked_model(), self.store.fingerprint
        if self.ready is None:
            engine = Engine(
                model, example, self.composite,
                device=self.device, precision=self.precision, output=made["output"],
            )  # fmt: skip
            require_same_behaviour(self.store, engine, REFIT)
            layers, classes = [self.layer], self.store.classes
            self.ready = Extractor(
                engine, layers, classes, made["weights"], self.concept_axis, self.concept
            )
        return self.ready

    @property
    def transform(self) -> Callable[..., Any] | None:
        """How image files become inputs: as they did in training."""
        if self.preprocessing is not None:
            return self.preprocessing
        if stored := self.store.description["preprocessing"]:
            return Preprocessing(**stored)
        if self.store.files is not None:
            return self.data.file_transform if isinstance(self.data, Source) else None
        # Fitted on tensors: the model's own, if those looked as if it had made them.
        own = None if self.model is None else preprocessing_of(self.model)
        if not own or [len(own.mean), *own.size] != self.store.description["input_shape"]:
            return None
        expected = Display.known(list(own.mean), list(own.std))
        gaps = np.r_[self.display.black - expected.black, self.display.white - expected.white]
        return own if np.abs(gaps).max() < 0.1 * (expected.white - expected.black).min() else None

    def open(self, data: Any) -> Source:
        """New samples, refused if they are known to be normalised unlike the stored ones."""
        shape = self.store.description["input_shape"]
        source = open_source(data, None, self.transform, sample_ndim=len(shape))
        require_normalisation(self.store.description["normalisation"], source.normalisation)
        found = list(main_input(source.example()).shape[1:])
        if len(shape) >= 3 and len(found) == len(shape) and found[1:] != shape[1:]:
            warnings.warn(  # signals and texts vary in length by nature
                f"The prototypes were fitted on inputs of shape {shape}, but these have {found}. "
                "Resize them alike, or ordinary inputs will be flagged.",
                stacklevel=3,
            )
        return source

    def are_stored(self, indices: np.ndarray, vectors: np.ndarray) -> bool:
        """Whether the first of these samples are the stored samples with the same indices."""
        rows = self.store.indices.searchsorted(indices[:8]).clip(max=len(self.store) - 1)
        return np.allclose(self.store.as_predicted(self.layer, rows)[0], vectors[:8], atol=1e-6)

    @cached_property
    def training(self) -> Indexed:
        """The stored samples again: `data`, or else the image folder that the store remembers."""
        data, store = self.data, self.store
        if store.files is not None and (data is None or isinstance(data, str | Path)):
            root = Path(data or store.description["root"] or "")
            source: Source = self._remembered(root.parent if root.is_file() else root)
        elif data is None:
            raise DataError(
                "This needs the training samples. Pass them: PCX.load(path, model, data)."
            )
        else:
            source = open_source(data, self.model, self.transform)
        if not isinstance(source, Indexed):
            raise DataError("This needs training samples that can be read by index: a Dataset.")
        if source is not data and not _holds_samples(source, store):
            raise MismatchError(f"{store.path} was made with other data. {REFIT}")
        return source

    def _remembered(self, root: Path) -> Indexed:
        store = self.store
        assert store.files is not None
        if self.transform is None:
            raise DataError(
                "The run's image transform could not be stored. Pass the training Dataset: "
                "PCX.load(path, model, data)."
            )
        samples = [("", 0)] * (int(store.indices.max()) + 1)
        for index, file, label in zip(store.indices, store.files, store.labels, strict=True):
            samples[index] = (str(root / file), int(label))
        if not Path(first := samples[store.indices[0]][0]).is_file():
            raise DataError(
                f"The training image {first} is gone. Give its new folder (data=, --data)."
            )
        return Indexed(ImageFiles(samples, self.transform), store.indices)

    @property
    def has_pictures(self) -> bool:
        """Whether training samples can be drawn. Wrong or moved ones are still an error."""
        remembered = self.store.files is not None and self.transform is not None
        if not remembered and isinstance(self.data, Stream | None):
            return False
        return main_input(self.training.example()).is_floating_point()

    def inputs(self, rows: Any) -> Inputs:
        """The model inputs of these stored rows."""
        return self.training.load(self.store.indices[rows]).inputs

    @cached_property
    def display(self) -> Display:
        if known := self.store.description["normalisation"]:
            return Display.known(*known)
        return Display(*map(np.array, self.store.description["value_range"]))

    def pictures(self, rows: Any) -> list[np.ndarray]:
        return [self.display(main_input(self.inputs([row]))[0]) for row in rows]


def require_model(model: nn.Module | None) -> nn.Module:
    if model is None:
        raise ModelError("This needs the model. Pass it, as in PCX.load(path, model).")
    return model


def _holds_samples(source: Indexed, store: RelevanceStore) -> bool:
    """A spot check of eight samples."""
    if store.indices.max() >= len(source.dataset):
        return False
    rows, known = np.unique(np.linspace(0, len(store) - 1, 8).astype(int)), store.description
    comparable = bool(source.files) == known["has_files"]
    try:
        if comparable and (source.files or source.is_random == known["random"]):
            return bool((source.checksums_of(store.indices[rows]) == store.checksums[rows]).all())
    except OSError:
        return False
    # Files beside tensors, say: only shapes and labels can tell.
    batches = [source.load([index]) for index in store.indices[rows]]
    labels = np.concatenate([label_array(batch) for batch in batches])
    agree = (labels == store.labels[rows]) | (labels == NO_LABEL) | (store.labels[rows] == NO_LABEL)
    shape = list(main_input(batches[0].inputs).shape[1:])
    return bool(agree.all()) and shape == known["input_shape"]
