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
    """Resize, crop the centre, and normalise.

    `size` is the final (height, width). `resize` is the length of the shorter side before the
    crop, or a (height, width) to squash to; None resizes just enough to cover `size`. A `mean`
    of one value means greyscale.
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
        if not 0 < min(self.size) <= np.max([*self.size, *np.ravel(self.resize or 1)]) <= MAX_SIDE:
            raise DataError(f"size and resize must lie between 1 and {MAX_SIDE:,} pixels.")

    @cached_property
    def _scale_and_shift(self) -> tuple[Tensor, Tensor]:
        mean, std = (torch.tensor(v, dtype=torch.float32) for v in (self.mean, self.std))
        return (1 / (255 * std))[:, None, None], (-mean / std)[:, None, None]

    def geometry(self, own: tuple[int, int]) -> tuple[tuple[int, int], int, int]:
        """For an image of this (width, height): its size when resized, and the crop's corner."""
        height, width = self.size
        if isinstance(self.resize, tuple):
            target = self.resize[::-1]
        else:
            covering = max((height, own[1]), (width, own[0]), key=lambda p: p[0] / p[1])
            new, old = covering if self.resize is None else (self.resize, min(own))
            target = (new * own[0] // old, new * own[1] // old)
        return target, round((target[0] - width) / 2), round((target[1] - height) / 2)

    def __call__(self, image: Image.Image) -> Tensor:
        (height, width), (target, left, top) = self.size, self.geometry(image.size)
        image = image.convert("L" if len(self.mean) == 1 else "RGB")
        method = Image.Resampling[self.interpolation.upper()]
        if max(target) > 8 * max(self.size):  # a thin strip would be enlarged to gigabytes
            box = np.array([left, top, left + width, top + height]) * image.width / target[0]
            image = image.resize((width, height), method, tuple(box.clip(0, image.size * 2)))
        else:
            image = image.resize(target, method).crop((left, top, left + width, top + height))
        pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).astype(np.float32, order="C")
        scale, shift = self._scale_and_shift
        pixels *= scale.numpy()
        pixels += shift.numpy()
        return torch.from_numpy(pixels)


def preprocessing_of(model: nn.Module) -> Preprocessing | None:
    """The model's own preprocessing: its attribute `preprocessing`, or timm's configuration."""
    model = getattr(model, "module", model)
    if isinstance(own := getattr(model, "preprocessing", None), Preprocessing):
        return own
    config = getattr(model, "pretrained_cfg", None)
    if not isinstance(config, dict) or "input_size" not in config:
        return None
    size = tuple(config["input_size"][1:])
    scaled = tuple(int(side / config.get("crop_pct", 0.875)) for side in size)
    squash = config.get("crop_mode") == "squash" or size[0] != size[1]
    return Preprocessing(
        size,
        scaled if squash else scaled[0],  # type: ignore[arg-type]
        tuple(config["mean"]),
        tuple(config["std"]),
        config.get("interpolation", "bicubic"),
    )


def describe(transform: Any) -> str:
    """A transform in words that are the same in every process."""
    if transform is None:
        return "none"
    return " ".join(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(transform)).split())


def normalisation_of(transform: Any) -> tuple[list[float], list[float]] | None:
    """The mean and deviation by which a transform normalises, if it tells."""
    if hasattr(transform, "mean") and hasattr(transform, "std"):
        mean, std = (np.ravel(v).astype(float).round(6) for v in (transform.mean, transform.std))
        return mean.tolist(), std.tolist()
    steps = (
        transform if isinstance(transform, nn.Sequential) else getattr(transform, "transforms", ())
    )
    return next(filter(None, map(normalisation_of, reversed(list(steps)))), None)


def require_normalisation(fitted: Any, now: Any) -> None:
    """Refuse new data that is known to be normalised unlike the training data."""
    pairs = zip(fitted, now, strict=True) if fitted and now else ()
    # One value may stand for every channel.
    if not all(np.allclose(np.resize(a, 3), np.resize(b, 3), atol=1e-3) for a, b in pairs):
        raise MismatchError(
            f"The training data had other preprocessing: mean and deviation {list(fitted)}, but "
            f"this data has {list(now)}. Give both the same."
        )


def as_preprocessing(transform: Any, image: Image.Image) -> Preprocessing | None:
    """The usual resize, crop and normalise as a `Preprocessing`, if it gives the same result."""
    if isinstance(transform, Preprocessing):
        return transform
    expected = transform(image) if callable(transform) else None
    if not isinstance(expected, Tensor) or expected.ndim != 3:
        return None
    steps = {type(step).__name__: step for step in getattr(transform, "transforms", ())}
    known = {"Resize", "CenterCrop", "Normalize", "Grayscale", "ToImage", "ToDtype"}
    if not all(name in known or name.endswith("ToTensor") for name in steps):
        return None
    resize: Any = np.ravel(steps["Resize"].size).tolist() if "Resize" in steps else [None]
    mean, std = normalisation_of(transform) or ([0.0], [1.0])
    mean, std = (np.resize(values, len(expected)).tolist() for values in (mean, std))
    method = getattr(steps.get("Resize"), "interpolation", "bilinear")
    method = getattr(method, "value", method)
    if str(method).upper() not in Image.Resampling.__members__:
        return None
    size = (expected.shape[1], expected.shape[2])
    candidate = Preprocessing(size, resize[0] if len(resize) == 1 else resize, mean, std, method)
    return candidate if torch.allclose(candidate(image), expected.float(), atol=1e-4) else None
