"""Joining stored results with the model and the images that they came from."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from pcx.data.batches import Inputs, main_input
from pcx.data.images import ImageFiles
from pcx.data.preprocessing import Preprocessing, normalisation_of
from pcx.data.sources import Indexed, Source, open_source
from pcx.errors import DataError, MismatchError
from pcx.store.files import require_match
from pcx.store.reader import RelevanceStore

REFIT = "Use what it was made with, or fit again."


def stored_preprocessing(store: RelevanceStore) -> Preprocessing | None:
    values = store.description["preprocessing"]
    return Preprocessing(**values) if values else None


def open_new_data(store: RelevanceStore, data: Any, transform: Callable[..., Any] | None) -> Source:
    """New samples, refused if they are known to be preprocessed unlike the stored ones."""
    shape = store.description["input_shape"]
    source = open_source(data, None, transform, sample_ndim=len(shape))
    stored, now = store.description["normalisation"], normalisation_of(source.transform)
    if stored and now and not _same_numbers(stored, now):
        require_match({"preprocessing": stored}, {"preprocessing": now}, "The run", REFIT)
    return source


def _same_numbers(first: Any, second: Any) -> bool:
    """Means and deviations, where one value may stand for every channel."""
    pairs = zip(first, second, strict=True)
    return all(np.allclose(np.resize(a, 3), np.resize(b, 3), atol=1e-3) for a, b in pairs)


def warn_of_other_size(store: RelevanceStore, inputs: Inputs) -> None:
    stored, now = store.description["input_shape"], list(main_input(inputs).shape[1:])
    if len(stored) >= 3 and now != stored:  # signals and texts vary in length by nature
        warnings.warn(
            f"The prototypes were fitted on inputs of shape {stored}, but these have {now}. "
            "Resize them alike, or ordinary inputs will be flagged.",
            stacklevel=2,
        )


def training_data(
    store: RelevanceStore, data: Any, transform: Callable[..., Any] | None, model: nn.Module | None
) -> Indexed:
    """The stored samples again: `data`, or else the image folder that the store remembers."""
    if data is None and store.files is None:
        raise DataError("This needs the training samples. Pass them: PCX.load(path, model, data).")
    if store.files is not None and (data is None or isinstance(data, str | Path)):
        if transform is None:
            raise DataError(
                "The run's image transform could not be stored. Pass the training Dataset: "
                "PCX.load(path, model, data)."
            )
        root = Path(data or store.description["root"] or "")
        samples = [("", 0)] * (int(store.indices.max()) + 1)
        for index, file, label in zip(store.indices, store.files, store.labels, strict=True):
            samples[index] = (str(root / file), int(label))
        source: Source = Indexed(ImageFiles(samples, transform), indices=store.indices)
        if not Path(first := samples[store.indices[0]][0]).is_file():
            raise DataError(f"The training image {first} is gone. Give its new folder (--data).")
    else:
        source = open_source(data, model, transform)
    if not isinstance(source, Indexed):
        raise DataError("This needs training samples that can be read by index, such as a Dataset.")
    _require_same_samples(store, source)
    return source


def _require_same_samples(store: RelevanceStore, source: Indexed) -> None:
    rows = np.unique(np.linspace(0, len(store) - 1, 8).astype(int))
    same = store.indices.max() < len(source.dataset)
    comparable = bool(source.files) == (store.files is not None)
    if same and comparable and (source.files or source.is_random == store.description["random"]):
        try:
            same = (source.checksums_of(store.indices[rows]) == store.checksums[rows]).all()
        except OSError:
            same = False
    if not same:
        raise MismatchError(f"{store.path} was made with other data. {REFIT}")
