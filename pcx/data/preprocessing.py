"""How an image file becomes a model's input, as plain values that a run file can hold."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from pcx.errors import DataError, MismatchError
from pcx.support.limits import MAX_SIDE


@dataclass(frozen=True)
class Preprocessing:
    """Turn an image into a model's input: resize it, crop its centre, and normalise it.

    The settings are plain values, so a run file can hold them. The defaults are ImageNet's.

    Parameters
    ----------
    size : (int, int) or int, default=(224, 224)
        The final height and width.
    resize : int, (int, int) or None, default=None
        The length of the shorter side before the crop, or a height and width to squash the image
        to. None resizes just enough to cover `size`.
    mean, std : tuple of float
        The mean and standard deviation of each channel, for pixels from 0 to 1. Three values
        mean colour, and one means greyscale.
    interpolation : str, default="bilinear"
        The name of one of Pillow's resampling filters, such as "bicubic".

    Examples
    --------
    >>> from PIL import Image
    >>> from pcx import Preprocessing
    >>> preprocess = Preprocessing((32, 32), mean=(0.5,), std=(0.25,))
    >>> x = preprocess(Image.new("RGB", (64, 48), "white"))
    >>> x.shape
    torch.Size([1, 32, 32])
    >>> round(x.mean().item(), 3)
    2.0
    """

    size: tuple[int, int] = (224, 224)
    resize: int | tuple[int, int] | None = None
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, list):  # from JSON
                object.__setattr__(self, name, tuple(value))
        if isinstance(self.size, int):
            object.__setattr__(self, "size", (self.size, self.size))
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean) or min(self.std) <= 0:
            raise DataError(
                f"mean {self.mean} and std {self.std} must both have three values (colour) or "
                "one (greyscale), and std must be positive."
            )
        longest = np.max([*self.size, *np.ravel(self.resize or 1)])
        if not (min(self.size) > 0 and longest <= MAX_SIDE):
            raise DataError(f"size and resize must lie between 1 and {MAX_SIDE:,} pixels.")

    @cached_property
    def _scale_and_shift(self) -> tuple[Tensor, Tensor]:
        mean, std = (torch.tensor(v, dtype=torch.float32) for v in (self.mean, self.std))
        return (1 / (255 * std))[:, None, None], (-mean / std)[:, None, None]

    def geometry(self, own: tuple[int, int]) -> tuple[tuple[int, int], int, int]:
        """Compute how an image of some size is resized and cropped.

        Parameters
        ----------
        own : (int, int)
            The image's width and height, in Pillow's order.

        Returns
        -------
        resized : (int, int)
            Its width and height after resizing.
        left, top : int
            The corner of the crop within the resized image.
        """
        height, width = self.size
        image_width, image_height = own
        if isinstance(self.resize, tuple):
            resized = self.resize[::-1]
        else:
            # The scale is the fraction new / old, so that sizes round as in torchvision.
            if self.resize is not None:
                new, old = self.resize, min(own)
            elif height / image_height >= width / image_width:
                new, old = height, image_height
            else:
                new, old = width, image_width
            resized = (new * image_width // old, new * image_height // old)
        return resized, round((resized[0] - width) / 2), round((resized[1] - height) / 2)

    def __call__(self, image: Image.Image) -> Tensor:
        """Preprocess one image.

        Parameters
        ----------
        image : PIL.Image.Image
            An image of any size and mode.

        Returns
        -------
        Tensor of shape (channels, height, width)
            The normalised pixels, in single precision.
        """
        height, width = self.size
        resized, left, top = self.geometry(image.size)
        image = image.convert("L" if len(self.mean) == 1 else "RGB")
        method = Image.Resampling[self.interpolation.upper()]
        if max(resized) > 8 * max(self.size):  # a thin strip would be enlarged to gigabytes
            box = np.array([left, top, left + width, top + height]) * image.width / resized[0]
            image = image.resize((width, height), method, tuple(box.clip(0, image.size * 2)))
        else:
            image = image.resize(resized, method).crop((left, top, left + width, top + height))
        pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).astype(np.float32, order="C")
        scale, shift = self._scale_and_shift
        pixels *= scale.numpy()
        pixels += shift.numpy()
        return torch.from_numpy(pixels)


def preprocessing_of(model: nn.Module) -> Preprocessing | None:
    """Read a model's preprocessing from its attribute `preprocessing`, or timm's configuration."""
    model = getattr(model, "module", model)
    declared = getattr(model, "preprocessing", None)
    if isinstance(declared, Preprocessing):
        return declared
    config = getattr(model, "pretrained_cfg", None)
    if not isinstance(config, dict) or "input_size" not in config:
        return None
    height, width = config["input_size"][1:]
    crop_share = config.get("crop_pct", 0.875)
    scaled = int(height / crop_share), int(width / crop_share)
    squash = config.get("crop_mode") == "squash" or height != width
    return Preprocessing(
        (height, width),
        scaled if squash else scaled[0],
        tuple(config["mean"]),
        tuple(config["std"]),
        config.get("interpolation", "bicubic"),
    )


def describe(transform: Any) -> str:
    """Describe a transform in words that are the same in every process."""
    if transform is None:
        return "none"
    return " ".join(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(transform)).split())


def normalisation_of(transform: Any) -> tuple[list[float], list[float]] | None:
    """Find the mean and deviation by which a transform normalises, or return None."""
    if hasattr(transform, "mean") and hasattr(transform, "std"):
        mean, std = (np.ravel(v).astype(float).round(6) for v in (transform.mean, transform.std))
        return mean.tolist(), std.tolist()
    if isinstance(transform, nn.Sequential):
        steps = list(transform)
    else:
        steps = list(getattr(transform, "transforms", ()))
    for step in reversed(steps):
        if normalisation := normalisation_of(step):
            return normalisation
    return None


def require_normalisation(fitted: Any, now: Any) -> None:
    """Refuse new data that is known to be normalised unlike the training data."""
    if not fitted or not now:
        return
    pairs = zip(fitted, now, strict=True)
    # One value may stand for every channel.
    if not all(np.allclose(np.resize(a, 3), np.resize(b, 3), atol=1e-3) for a, b in pairs):
        raise MismatchError(
            f"The training data had other preprocessing: mean and deviation {list(fitted)}, but "
            f"this data has {list(now)}. Give both the same."
        )


def as_preprocessing(transform: Any, image: Image.Image) -> Preprocessing | None:
    """Express a transform as a `Preprocessing`, if that gives the same result on `image`."""
    if isinstance(transform, Preprocessing):
        return transform
    expected = transform(image) if callable(transform) else None
    if not isinstance(expected, Tensor) or expected.ndim != 3:
        return None
    steps = {type(step).__name__: step for step in getattr(transform, "transforms", ())}
    known = {"Resize", "CenterCrop", "Normalize", "Grayscale", "ToImage", "ToDtype"}
    if not all(name in known or name.endswith("ToTensor") for name in steps):
        return None
    resize = None
    if "Resize" in steps:
        sides = np.ravel(steps["Resize"].size).tolist()
        resize = sides[0] if len(sides) == 1 else sides
    mean, std = normalisation_of(transform) or ([0.0], [1.0])
    mean, std = (np.resize(values, len(expected)).tolist() for values in (mean, std))
    method = getattr(steps.get("Resize"), "interpolation", "bilinear")
    method = getattr(method, "value", method)
    if str(method).upper() not in Image.Resampling.__members__:
        return None
    size = (expected.shape[1], expected.shape[2])
    candidate = Preprocessing(size, resize, tuple(mean), tuple(std), method)
    return candidate if torch.allclose(candidate(image), expected.float(), atol=1e-4) else None
