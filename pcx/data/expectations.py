"""What the training inputs were like, and so what later inputs have to be like."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeGuard

import numpy as np

from pcx.data.adapters import require_same_columns
from pcx.data.batches import main_input
from pcx.data.classes import require_same_numbering
from pcx.data.display import Display
from pcx.data.preprocessing import Preprocessing, require_normalisation
from pcx.data.sources import Source

_SAMPLES_FOR_COLOURS = 32


def _sizes_vary(transform: Any) -> TypeGuard[Preprocessing]:
    return isinstance(transform, Preprocessing) and transform.sizes_vary


@dataclass(frozen=True)
class Expectations:
    """The shape, normalisation, colours and class folders of the training samples."""

    shape: list[int]  # of one sample
    normalisation: tuple[list[float], list[float]] | None
    display: Display
    folders: list[str] | None
    from_files: bool
    transform: Callable[..., Any] | None  # what turned those files into inputs, where known
    columns: list[str] | None = None  # of a DataFrame

    def __post_init__(self) -> None:
        object.__setattr__(self, "display", self.display.in_order_of(self.transform))

    @classmethod
    def of(cls, source: Source, channel_axis: int | None = 1) -> Self:
        samples = main_input(source.example(1 if source.normalisation else _SAMPLES_FOR_COLOURS))
        return cls(
            shape=list(main_input(source.example()).shape[1:]),
            normalisation=source.normalisation,
            display=Display.of(samples, source.normalisation, channel_axis),
            folders=source.class_names,
            columns=source.columns,
            from_files=bool(source.files),
            transform=source.file_transform,
        )

    def require_met_by(self, source: Source, labelled: bool, any_size: bool = False) -> None:
        """Refuse data that is known to be normalised, or labelled, unlike the training data."""
        require_normalisation(self.normalisation, source.normalisation)
        require_same_columns(self.columns, source.columns)
        if labelled:
            require_same_numbering(self.folders, source.class_names)
        if any_size or _sizes_vary(self.transform):
            return
        if _sizes_vary(source.transform) and self.could_come_from(source.transform):
            return
        shape = list(main_input(source.example()).shape[1:])
        are_images = len(shape) == len(self.shape) >= 3  # signals and texts vary in length anyway
        if are_images and shape[1:] != self.shape[1:]:
            warnings.warn(
                f"The prototypes were fitted on inputs of shape {self.shape}, but these have "
                f"{shape}. Resize them alike, or ordinary inputs will be flagged.",
                stacklevel=4,
            )

    def could_come_from(self, preprocessing: Preprocessing) -> bool:
        """Whether training tensors have the shape and the range that this would give them."""
        if len(self.shape) != 3 or self.shape[0] != len(preprocessing.mean):
            return False
        height, width = self.shape[1:]
        # Resizing a second time may round a side another way.
        slack = max(height / width, width / height) if preprocessing.sizes_vary else 0
        again = preprocessing.crop.shape((width, height))
        if max(abs(again[0] - height), abs(again[1] - width)) > slack:
            return False
        expected = Display.known(list(preprocessing.mean), list(preprocessing.std))
        gaps = np.r_[self.display.black - expected.black, self.display.white - expected.white]
        return bool(np.abs(gaps).max() < 0.1 * (expected.white - expected.black).min())
