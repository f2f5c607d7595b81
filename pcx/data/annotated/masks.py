"""Index masks as a batch's labels: a class for each pixel of the input, or `NO_LABEL`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pcx.data.annotated.geometry import Frame, have_same_proportions
from pcx.data.annotated.names import names_near
from pcx.data.checksums import digest
from pcx.data.decoding import decode_file, upright
from pcx.data.labels import NO_LABEL, as_array
from pcx.data.rasters import Raster
from pcx.errors import DataError

MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif")  # those that keep every value
MASKS_FOR_CODING = 64
_IGNORED = 255
_BINARY_MASKS_TO_SEE = 16


def is_mask(label: Any) -> bool:
    return isinstance(label, Image.Image) or getattr(label, "ndim", 0) >= 2


def _indices(mask: Any, name: Any) -> np.ndarray:
    """Give the values of a mask as `(height, width)`."""
    if isinstance(mask, Raster):
        mask = mask.values
    values = np.asarray(mask) if isinstance(mask, Image.Image) else as_array(mask)
    if values.ndim == 3 and len(values) == 1:
        values = values[0]
    if values.ndim == 3 and values.shape[2] <= 4:
        has_alpha = values.shape[2] in (2, 4)
        colours = values[..., :-1] if has_alpha else values
        if (colours != colours[..., :1]).any() or (has_alpha and np.ptp(values[..., -1])):
            raise DataError(
                f"{name} has colours or transparency, which name no class. Save it as a grey or "
                "palette PNG whose values are the class numbers."
            )
        values = values[..., 0]
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        raise DataError(
            f"{name} has the shape {values.shape}. Give one class number for each pixel, as "
            "(height, width)."
        )
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise DataError(
            f"{name} holds fractions. Give class numbers: no ToTensor, and nearest resizing."
        )
    return values.astype(np.int32)


def _is_black_and_white(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == _IGNORED)).all())


def are_binary(masks: Iterable[Any]) -> bool | None:
    """Whether 255 is the object. One mask cannot tell: it may show background and nothing else.

    None means that all of these are empty.
    """
    seen = 0
    for mask in masks:
        values = _indices(mask, "A mask")
        if not _is_black_and_white(values):
            return False
        seen += bool(values.any())
        if seen == _BINARY_MASKS_TO_SEE:
            break
    return True if seen else None


def _classes(values: np.ndarray, binary: bool | None, name: Any) -> np.ndarray:
    if binary is not False and _is_black_and_white(values):
        return values // _IGNORED
    if binary:
        raise DataError(
            f"{name} holds values between 0 and 255, but the other masks only these two. Save all "
            "with class numbers, and without soft edges."
        )
    return np.where(np.isin(values, (_IGNORED, 2**16 - 1)) | (values < 0), NO_LABEL, values)


def _label(values: np.ndarray, frame: Frame, shape: tuple[int, int], name: Any) -> Tensor:
    height, width = values.shape
    if frame.is_lying((width, height)):
        values = upright(values, frame.orientation)
    elif not have_same_proportions((width, height), frame.size):
        raise DataError(
            f"{name} has {width} x {height} pixels, but the image has {frame.size[0]} x "
            f"{frame.size[1]}. A mask must cover its whole image."
        )
    return torch.from_numpy(frame.mask_in_input(values, shape, NO_LABEL))


def _read(path: str | Path) -> np.ndarray:
    return _indices(decode_file(path), path)


@dataclass(frozen=True)
class MaskFiles:
    """A file for each data set index that has one."""

    files: dict[int, str]
    binary: bool | None
    are_trimaps: bool
    names: list[str] | None

    @classmethod
    def of(cls, files: Mapping[int, Path], others: Sequence[Path]) -> Self:
        """`others` are the masks in the same folders, which tell what 255 means."""
        first = next(iter(files.values()))
        are_trimaps = "trimaps" in (folder.name.lower() for folder in first.parents[:2])
        names = names_near(first.parent, ("mask_classes.csv", "classes.txt"), int(are_trimaps))
        order = np.random.default_rng(0).permutation(len(others))[: 4 * MASKS_FOR_CODING]
        binary = are_binary(_read(others[place]) for place in order.tolist())
        return cls({index: str(file) for index, file in files.items()}, binary, are_trimaps, names)

    def digest(self, index: int) -> int:
        content = Path(self.files[index]).read_bytes() if index in self.files else b""
        return digest(np.frombuffer(content + bytes([bool(self.binary), self.are_trimaps]), "u1"))

    def label(self, index: int, own: Any, frame: Frame, shape: tuple[int, int]) -> Tensor:
        if index not in self.files:
            return torch.full(shape, NO_LABEL)
        file = self.files[index]
        values = _read(file)
        if not self.are_trimaps:
            return _label(_classes(values, self.binary, file), frame, shape, file)
        if values.max() > 3:
            raise DataError(f"{file} is no trimap with the values 1 to 3. Rename its folder.")
        return _label(values - 1, frame, shape, file)


@dataclass(frozen=True)
class MaskArrays:
    """A mask for each data set index, or else the sample's own."""

    masks: Any
    binary: bool | None
    fit_tensors: bool  # the samples are tensors, which may have been cropped
    names: list[str] | None = None

    def digest(self, index: int) -> int:
        return digest(np.append(_indices(self.masks[index], "A mask"), bool(self.binary)))

    def label(self, index: int, own: Any, frame: Frame, shape: tuple[int, int]) -> Tensor:
        name = "Its mask"
        values = _indices(own if self.masks is None else self.masks[index], name)
        if self.fit_tensors and values.shape != shape:
            raise DataError(
                f"Its mask has the shape {values.shape}, but its tensor has {shape}. Resize and "
                "crop both alike, or pass PIL images."
            )
        return _label(_classes(values, self.binary, name), frame, shape, name)
