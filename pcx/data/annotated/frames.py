"""Where in its own image each sample's input lies."""

from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from torch.utils.data import default_collate

from pcx.data.adapters import ImageRows, Preprocessed, Wrapper
from pcx.data.annotated.geometry import Frame, Size
from pcx.data.annotated.tracing import crop_of
from pcx.data.batches import Inputs, main_input, split_batch
from pcx.data.cropping import Crop
from pcx.data.decoding import size_and_orientation
from pcx.data.images import ImageFiles
from pcx.data.labels import as_array
from pcx.data.sources import Indexed, InMemory, Source, Stream
from pcx.errors import DataError

_CHECKED: WeakKeyDictionary[Source, "Frames"] = WeakKeyDictionary()


def size_of(inputs: Inputs) -> Size:
    height, width = main_input(inputs).shape[-2:]
    return width, height


def innermost(dataset: Any) -> Any:
    return innermost(dataset.dataset) if isinstance(dataset, Wrapper) else dataset


@dataclass(frozen=True)
class Frames:
    """Finds the frame of each sample of a source."""

    crop: Crop | None = None
    files: list[str] | None = None
    turns_upright: bool = True  # whether files are read by their EXIF orientation

    @classmethod
    def of(cls, source: Source) -> Self:
        """Refuse a source whose images are changed in an unknown way."""
        if not isinstance(source, Indexed):
            return cls(crop_of(source.transform))
        if source.collate_fn is not default_collate:
            raise DataError(
                "pcx cannot tell where boxes and masks lie after the loader's collate_fn. Pass "
                "the Dataset instead, and have it or a pcx.Preprocessing prepare the images."
            )
        dataset = innermost(source.dataset)
        if isinstance(dataset, ImageRows):
            return cls(crop_of(dataset.transform))
        if isinstance(dataset, Preprocessed):
            return cls(crop_of(dataset.preprocess))
        if source.files is None:
            return cls()
        crop, is_ours = crop_of(source.transform), isinstance(dataset, ImageFiles)
        if not is_ours and source.file_transform is None:
            raise DataError(
                "pcx cannot tell where boxes and masks lie in the images of this Dataset, which "
                "reads its files in its own way. Pass the folder instead."
            )
        return cls(crop, source.files, is_ours)

    def of_file(self, index: int) -> Frame:
        assert self.files is not None
        size, orientation = size_and_orientation(self.files[index])
        if orientation != 1 and not self.turns_upright:
            raise DataError(
                f"{self.files[index]} is turned by EXIF, which this Dataset may ignore. Pass the "
                "folder instead."
            )
        return Frame.of(size, self.crop, orientation)

    def load(self, dataset: Any, index: int) -> tuple[Inputs, Any, Frame]:
        """Give a sample's inputs, its raw label and its frame."""
        inner = innermost(dataset)
        is_sized = isinstance(inner, ImageRows | Preprocessed)
        sample, size = inner.sized(index) if is_sized else (inner[index], None)
        inputs, label = split_batch(sample[:2] if isinstance(sample, tuple | list) else sample)
        if inner is not dataset:
            label = dataset.label_alone(index)
        if self.files:
            return inputs, label, self.of_file(index)
        return inputs, label, Frame.of(size or size_of(inputs), self.crop)

    def find(self, source: Source, index: int) -> Frame:
        """Give a sample's frame, with as little reading as possible."""
        if isinstance(source, Stream):
            return Frame.of(source.sizes[index], self.crop)
        if isinstance(source, InMemory):
            return Frame.of(size_of(source.example()), None)
        assert isinstance(source, Indexed)
        if self.files:
            return self.of_file(index)
        with source.seeded(index):
            return self.load(innermost(source.dataset), index)[2]


def in_own_pixels(source: Source, indices: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Turn boxes in shares of the model's input into pixels of each sample's upright image.

    `indices` has the data set index for each row of `boxes`. A tensor is its own image.
    """
    if source not in _CHECKED:
        _CHECKED[source] = Frames.of(source)
    indices, boxes = as_array(indices), as_array(boxes).astype(float).reshape(-1, 4)
    assert len(indices) == len(boxes)
    order = np.argsort(indices, kind="stable")
    samples, starts = np.unique(indices[order], return_index=True)
    for index, rows in zip(samples, np.split(order, starts)[1:], strict=True):
        boxes[rows] = _CHECKED[source].find(source, int(index)).boxes_in_image(boxes[rows])
    return boxes
