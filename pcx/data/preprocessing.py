"""How an image file becomes a model's input, as plain values that a run file can hold."""

import re
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from pcx.data.cropping import CROP_MODES, UNCROPPED, Crop
from pcx.data.decoding import beyond_pillow
from pcx.data.rasters import Raster, is_deep
from pcx.errors import DataError, MismatchError
from pcx.support.limits import MAX_SIDE

_ALWAYS_SHOWN = ("size", "resize", "mean", "std", "interpolation")


@dataclass(frozen=True)
class Preprocessing:
    """Turn an image into a model's input: resize it, crop its centre, and normalise it.

    The settings are plain values, so a run file can hold them. The defaults are ImageNet's.

    Parameters
    ----------
    size : (int, int) or int, default=(224, 224)
        The final height and width. With `crop_mode="whole"`, the length of the shorter side and
        the limit of the longer one.
    resize : int, (int, int) or None, default=None
        The length of the shorter side before the crop, or a height and width to squash the image
        to. None resizes just enough to cover `size`.
    mean, std : tuple of float
        The mean and standard deviation of each channel, for pixels from 0 to 1. Three values
        mean colour, and one means greyscale.
    interpolation : str, default="bilinear"
        The name of one of Pillow's resampling filters, such as "bicubic".
    value_range : (float, float) or None, default=None
        The values of black and white in images with more than 8 bits, such as (0, 4095). Values
        beyond them are clipped. None means 0 to 65,535 for 16 bits and 0 to 1 for floating point,
        and refuses images whose values speak against that. 8 bits always run from 0 to 255.
    bands : tuple of int or None, default=None
        The bands of the file that become the channels, one for each value of `mean`. They count
        from 0, through all pages, and none is taken as transparency. None reads grey or RGB.
    bgr : bool, default=False
        Whether the model takes its channels in reverse. `mean` and `std` are in the model's order.
    crop_mode : {"center", "floor", "first", "cover", "border", "whole", "own"}, default="center"
        "center" crops as torchvision does, and "floor" rounds the crop's corner down, as Hugging
        Face does. "first" crops the same part before resizing. The others keep the image's
        proportions: "cover" resizes it to cover `resize`, and "border" to fit into `resize`, on
        the colour `mean`. "whole" resizes it as DETR does and "own" not at all. These two crop
        nothing, so the inputs vary in size.
    fast_decoding : bool, default=False
        Whether a JPEG file that is at least twice as large as needed is decoded at a reduced size.
        That is faster, and changes the pixels slightly.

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
    value_range: tuple[float, float] | None = None
    bands: tuple[int, ...] | None = None
    bgr: bool = False
    crop_mode: str = "center"
    fast_decoding: bool = False

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, list):  # from JSON
                object.__setattr__(self, name, tuple(value))
        if isinstance(self.size, int):
            object.__setattr__(self, "size", (self.size, self.size))
        if self.value_range is not None:
            object.__setattr__(self, "value_range", _checked_range(self.value_range))
        if self.bands is not None:
            object.__setattr__(self, "bands", _checked_bands(self.bands))
        channels = (len(self.bands),) if self.bands else (1, 3)
        if len(self.mean) not in channels or len(self.std) != len(self.mean) or min(self.std) <= 0:
            raise DataError(
                f"mean {self.mean} and std {self.std} must both have three values (colour) or "
                "one (greyscale), or with bands one for each, and std must be positive."
            )
        if self.crop_mode not in CROP_MODES:
            raise DataError(f"crop_mode must be one of {CROP_MODES}, not {self.crop_mode!r}.")
        if self.sizes_vary and self.resize is not None:
            raise DataError(f"crop_mode={self.crop_mode!r} crops nothing. Leave resize out.")
        if self.crop_mode == "whole" and self.size[0] > self.size[1]:
            raise DataError(
                f"With crop_mode='whole', size is the shorter side and then the limit of the "
                f"longer one, such as (800, 1333), not {self.size}."
            )
        longest = np.max([*self.size, *np.ravel(self.resize or 1)])
        if not (min(self.size) > 0 and longest <= MAX_SIDE):
            raise DataError(f"size and resize must lie between 1 and {MAX_SIDE:,} pixels.")

    def __repr__(self) -> str:
        # A store's fingerprint holds this text, so an unused setting must not change it.
        shown = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in fields(self)
            if field.name in _ALWAYS_SHOWN or getattr(self, field.name) != field.default
        ]
        return f"{type(self).__qualname__}({', '.join(shown)})"

    @property
    def sizes_vary(self) -> bool:
        """Whether the size of an input depends on its image."""
        return self.crop_mode in UNCROPPED

    @cached_property
    def _scale_and_shift(self) -> tuple[Tensor, Tensor]:
        mean, std = (torch.tensor(v, dtype=torch.float32) for v in (self.mean, self.std))
        return (1 / (255 * std))[:, None, None], (-mean / std)[:, None, None]

    @cached_property
    def crop(self) -> Crop:
        """The settings that move pixels."""
        return Crop(self.size, self.resize, self.crop_mode, self.interpolation)

    @cached_property
    def _fill(self) -> tuple[int, ...]:
        """The colour around an image that is smaller than the crop, in the file's order."""
        if self.crop_mode != "border":
            return (0,) * len(self.mean)
        return tuple(round(255 * mean) for mean in (self.mean[::-1] if self.bgr else self.mean))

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
        return self.crop.geometry(own)

    def __call__(self, image: Image.Image | Raster) -> Tensor:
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
        image = beyond_pillow(image) or image
        if isinstance(image, Raster):
            pixels = self._crop_raster(image)
        elif self.bands or is_deep(image):
            pixels = self._crop_raster(Raster.of(image))
        else:
            mode = "L" if len(self.mean) == 1 else "RGB"
            image = image if image.mode == mode else image.convert(mode)
            pixels = np.atleast_3d(np.asarray(self.crop(image, self._fill))).transpose(2, 0, 1)
        pixels = (pixels[::-1] if self.bgr else pixels).astype(np.float32, order="C")
        scale, shift = self._scale_and_shift
        pixels *= scale.numpy()
        pixels += shift.numpy()
        return torch.from_numpy(pixels)

    def _crop_raster(self, raster: Raster) -> np.ndarray:
        """Resize and crop in floating point, to `(channels, height, width)` from 0 to 255."""
        if self.bands:
            values = raster.select(self.bands, self.value_range)
        else:
            values = raster.picture(len(self.mean), self.value_range)
        channels = [
            np.asarray(self.crop(Image.fromarray(255 * values[..., channel]), fill))
            for channel, fill in enumerate(self._fill)
        ]
        return np.stack(channels).clip(0, 255)  # some filters overshoot


def _checked_range(value_range: Any) -> tuple[float, float]:
    ends = np.ravel(value_range)
    are_numbers = ends.dtype.kind in "iuf" and np.isfinite(ends).all()
    if not (are_numbers and len(ends) == 2 and ends[0] < ends[1]):
        raise DataError(
            f"value_range must be the value of black and the larger one of white, such as "
            f"(0, 4095), not {value_range!r}."
        )
    return float(ends[0]), float(ends[1])


def _checked_bands(bands: Any) -> tuple[int, ...]:
    numbers = np.ravel(bands)
    if numbers.dtype.kind not in "iu" or numbers.min() < 0:
        raise DataError(f"bands must be whole numbers from 0, such as (0, 1, 2), not {bands!r}.")
    return tuple(numbers.tolist())


def preprocessing_of(model: nn.Module) -> Preprocessing | None:
    """Read a model's preprocessing from its attribute `preprocessing`, or timm's configuration."""
    model = getattr(model, "module", model)
    declared = getattr(model, "preprocessing", None)
    if isinstance(declared, Preprocessing):
        return declared
    if type(getattr(model, "transform", None)).__name__ == "GeneralizedRCNNTransform":
        # torchvision's detectors resize and normalise images themselves.
        return Preprocessing(mean=(0, 0, 0), std=(1, 1, 1), crop_mode="own")
    config = getattr(model, "pretrained_cfg", None)
    if not isinstance(config, dict) or "input_size" not in config:
        return None
    return from_timm_config(config)


def from_timm_config(config: dict[str, Any]) -> Preprocessing:
    """Translate the settings from which timm builds a model's transform."""
    height, width = config["input_size"][1:]
    crop_share = config.get("crop_pct") or 0.875
    scaled = int(height / crop_share), int(width / crop_share)
    resize: int | tuple[int, int] = scaled
    if config.get("crop_mode") == "border":
        crop_mode = "border"
    elif config.get("crop_mode") == "squash":
        crop_mode = "center"
    elif height != width:
        crop_mode = "cover"
    else:
        crop_mode, resize = "center", scaled[0]
    return Preprocessing(
        (height, width),
        resize,
        tuple(config["mean"]),
        tuple(config["std"]),
        config.get("interpolation", "bicubic"),
        crop_mode=crop_mode,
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
    channels = max(np.size(values) for values in (*fitted, *now))
    if not all(
        np.allclose(np.resize(a, channels), np.resize(b, channels), atol=1e-3) for a, b in pairs
    ):
        raise MismatchError(
            f"The training data had other preprocessing: mean and deviation {list(fitted)}, but "
            f"this data has {list(now)}. Give both the same."
        )


def as_preprocessing(transform: Any, image: Image.Image) -> Preprocessing | None:
    """Express a transform as a `Preprocessing`, if that gives the same result on `image`."""
    if isinstance(transform, Preprocessing):
        return transform
    expected = transform(image) if callable(transform) else None
    if not isinstance(expected, Tensor) or expected.ndim != 3 or len(expected) not in (1, 3):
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
