"""Data sets whose labels are annotations, or that have none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from pcx.data.adapters import Wrapper
from pcx.data.annotated.frames import Frames, size_of
from pcx.data.annotated.geometry import Frame
from pcx.data.batches import Inputs, split_batch
from pcx.errors import DataError


class Annotations(Protocol):
    @property
    def names(self) -> list[str] | None: ...

    def digest(self, index: int) -> int:
        """Give a number that changes with the annotation of an image file."""

    def label(self, index: int, own: Any, frame: Frame, shape: tuple[int, int]) -> Tensor:
        """Give a sample's annotation over an input of this shape. `own` is its raw label."""


def label_of(
    annotations: Annotations,
    index: int,
    own: Any,
    frame: Frame,
    shape: tuple[int, int],
    files: list[str] | None = None,
) -> Tensor:
    """Give a sample's annotation, and name the sample in any error."""
    try:
        return annotations.label(index, own, frame, shape)
    except DataError as error:
        name = files[index] if files else f"sample {index}"
        raise DataError(f"Cannot annotate {name}. {error}") from error


class Annotated(Wrapper):
    """Has the attributes by which a source knows a data set."""

    def __init__(self, dataset: Any, frames: Frames, kind: str, annotations: Annotations) -> None:
        self.dataset, self.frames = dataset, frames
        self.annotation_kind, self.annotations = kind, annotations
        self.classes = annotations.names

    @property
    def transform(self) -> Any:
        return getattr(self.dataset, "transform", None)

    def __getitem__(self, index: int) -> tuple[Inputs, Tensor]:
        inputs, own, frame = self.frames.load(self.dataset, index)
        shape = size_of(inputs)[::-1]
        return inputs, label_of(self.annotations, index, own, frame, shape, self.frames.files)

    def label_alone(self, index: int) -> Tensor:
        crop, files = self.frames.crop, self.frames.files
        if crop is None or files is None or isinstance(self.dataset, Wrapper):
            return self[index][1]
        frame = self.frames.of_file(index)
        return label_of(self.annotations, index, None, frame, crop.shape(frame.size), files)


class Unlabelled(Wrapper):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @property
    def transform(self) -> Any:
        return getattr(self.dataset, "transform", None)

    def __getitem__(self, index: int) -> Inputs:
        sample = self.dataset[index]
        return split_batch(sample[:1] if isinstance(sample, tuple | list) else sample)[0]

    def label_alone(self, index: int) -> None:
        return None


@dataclass(frozen=True)
class InputsOnly:
    """A collate function of the user's, without the labels."""

    collate: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> Inputs:
        return split_batch(self.collate(samples))[0]
