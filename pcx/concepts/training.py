"""The training samples of a run, found again for pictures and heatmaps."""

import copy
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pcx.concepts.framing import Frame
from pcx.data.annotated import with_annotations
from pcx.data.batches import Inputs, main_input
from pcx.data.display import Display, Picture
from pcx.data.images import ImageFiles
from pcx.data.labels import NO_LABEL
from pcx.data.opening import open_source
from pcx.data.plain import plain_training_data
from pcx.data.rows import Rows
from pcx.data.sources import Indexed, Source, Stream
from pcx.data.tokens import Tokenizer
from pcx.errors import DataError, MismatchError
from pcx.model.concept_model import ConceptModel
from pcx.model.origin import REFIT
from pcx.store.reader import RelevanceStore

_CHECKED_SAMPLES = 8


class TrainingSamples:
    """`data`, or else the image folder that the store remembers. Other samples are refused."""

    def __init__(self, store: RelevanceStore, model: ConceptModel, data: Any = None) -> None:
        self._store, self._model, self._data = store, model, data

    def __getstate__(self) -> dict[str, Any]:
        """A pickle must not give the samples away. A folder is found again by its path."""
        data = self._data if isinstance(self._data, str | Path) else None
        return {"_store": self._store, "_model": self._model, "_data": data}

    def __deepcopy__(self, memo: dict[int, Any]) -> "TrainingSamples":
        return TrainingSamples(self._store, copy.deepcopy(self._model, memo), self._data)

    @cached_property
    def source(self) -> Indexed:
        data, store = self._data, self._store
        if store.files is not None and isinstance(data, str | Path | None):
            root = Path(data or store.description["root"] or "")
            source: Source = self._remembered(root.parent if root.is_file() else root)
        elif data is None:
            raise DataError(
                "This needs the training samples. Pass them: PCX.load(path, model, data)."
            )
        else:
            data = Path(data) if isinstance(data, str) else data
            source = open_source(data, None, self._model.transform)
            if not store.description["random"]:
                source = plain_training_data(source, self._model.transform)
            is_annotated = store.has("samples/box") and store.fingerprint["target"] == "label"
            if is_annotated and source is not data:
                source = with_annotations(source, "masks" if store.has("samples/mask") else "boxes")
        if not isinstance(source, Indexed):
            raise DataError("This needs training samples that can be read by index: a Dataset.")
        if source is not data and not _holds_samples(source, store):
            raise MismatchError(f"{store.path} was made with other data. {REFIT}")
        return source

    @property
    def are_at_hand(self) -> bool:
        """Whether the samples were given or are remembered. Wrong ones are an error when read."""
        is_remembered = self._store.files is not None and self._model.transform is not None
        return is_remembered or self.were_given

    @property
    def were_given(self) -> bool:
        return not isinstance(self._data, Stream | None)

    @property
    def has_pictures(self) -> bool:
        """Whether the samples can be drawn."""
        return self.are_at_hand and self.can_draw(self.source.example())

    @property
    def are_texts(self) -> bool:
        return self._tokenizer_for(self.source.example()) is not None

    @property
    def display(self) -> Display:
        assert self._model.expectations is not None
        return self._model.expectations.display

    def can_draw(self, inputs: Inputs) -> bool:
        return bool(self._tokenizer_for(inputs)) or self.display.can_draw(main_input(inputs)[0])

    def picture(self, inputs: Inputs) -> Picture:
        """The first sample of a batch, to look at."""
        tokenizer, sample = self._tokenizer_for(inputs), main_input(inputs)[0]
        return self.display(sample) if tokenizer is None else tokenizer.passage(sample)

    def _tokenizer_for(self, inputs: Inputs) -> Tokenizer | None:
        x = main_input(inputs)
        transform = self._model.transform if x.ndim == 2 and not x.is_floating_point() else None
        return transform if isinstance(transform, Tokenizer) else None

    def inputs(self, rows: Any) -> Inputs:
        """The model inputs of these stored rows."""
        return self.source.load(self._store.indices[rows]).inputs

    def batches(self, rows: np.ndarray, size: int) -> Iterator[tuple[slice, Inputs]]:
        """The inputs of these rows in batches of at most `size`, each with its part of `rows`."""
        start = 0
        for some in np.split(rows, range(size, len(rows), size)):
            for batch in self.source.load_by_size(self._store.indices[some]):
                yield slice(start, start + len(batch.indices)), batch.inputs
                start += len(batch.indices)

    def pictures(self, rows: Any) -> list[Picture]:
        """The whole samples of these stored rows. Rows of one sample share its picture."""
        one_row_each = {self._store.indices[row]: row for row in rows}
        found = {index: self.picture(self.inputs([row])) for index, row in one_row_each.items()}
        return [found[self._store.indices[row]] for row in rows]

    def frame(self, inputs: Inputs, row: Rows) -> Frame:
        """An input with the box or region of one of its rows."""
        return Frame.of(self.picture(inputs), row.box, row.mask)

    def frames(self, rows: Any) -> list[Frame]:
        """These stored rows from close by, as tiles show them."""
        stored = self._store.rows()[np.asarray(rows, int)]
        boxes, masks, samples = stored.box, stored.mask, self.pictures(rows)
        return [
            Frame.of(sample, boxes, masks, place).unsquashed(self.source, index).close()
            for place, (sample, index) in enumerate(zip(samples, stored.index, strict=True))
        ]

    def close_ups(self, rows: Any) -> list[Picture]:
        return [frame.picture for frame in self.frames(rows)]

    def _remembered(self, root: Path) -> Indexed:
        store, transform = self._store, self._model.transform
        assert store.files is not None
        if transform is None:
            raise DataError(
                "The run's image transform could not be stored. Pass the training Dataset: "
                "PCX.load(path, model, data)."
            )
        samples = [("", 0)] * (int(store.sample_indices.max()) + 1)
        labels = store.classes.in_data_labels(store.labels).tolist()
        if store.has("inputs/label"):
            labels = list(
                store.read("inputs/label")[store.sample_indices.searchsorted(store.indices)]
            )
        for index, file, label in zip(store.indices, store.files, labels, strict=True):
            samples[index] = (str(root / file), label)
        first = samples[store.indices[0]][0]
        if not Path(first).is_file():
            raise DataError(
                f"The training image {first} is gone. Give its new folder (data=, --data)."
            )
        return Indexed(ImageFiles(samples, transform), np.unique(store.indices))


def _holds_samples(source: Indexed, store: RelevanceStore) -> bool:
    """A spot check of a few samples."""
    if store.indices.max() >= len(source.dataset):
        return False
    rows = np.unique(np.linspace(0, len(store) - 1, _CHECKED_SAMPLES).astype(int))
    indices, description = store.indices[rows], store.description
    # A checksum covers the label, which only the rows of a classification keep as it was given.
    is_classification = not store.fingerprint.get("task")
    if source.files:
        comparable = description["has_files"] and is_classification
    else:
        comparable = not description["has_files"] and source.is_random == description["random"]
        # Version 1 kept no checksum of the pixels of random samples.
        has_pixels = store.fingerprint["data or preprocessing"] != "first sample random"
        comparable = comparable and has_pixels and source.is_repeatable
    try:
        if comparable:
            expected = store.checksums[store.sample_indices.searchsorted(indices)]
            return bool((source.checksums_of(indices) == expected).all())
    except OSError:
        return False
    # Files beside tensors, say: only shapes and labels can tell.
    batches = [source.load([index]) for index in indices]
    if is_classification:
        labels = np.concatenate([store.classes.numbers(batch) for batch in batches])
        stored = store.labels[rows]
        if not ((labels == stored) | (labels == NO_LABEL) | (stored == NO_LABEL)).all():
            return False
    is_first = indices[0] == store.sample_indices[0]  # later samples may have other sizes
    shape = list(main_input(batches[0].inputs).shape[1:])
    return not is_first or shape == description["input_shape"]
