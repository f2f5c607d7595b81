"""Finding the random steps in a data set's transforms, and copying it without them."""

import copy
import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_AUGMENTS = re.compile(
    "^Rand|Aug|Flip|Jitter|Eras|Cutout|Dropout|Affine|Rotat|Perspective|Elastic|Distort|Noise|Blur"
    "|JPEG|Compression|HueSaturation|Shift|OneOf|SomeOf"
)
_DOES_MORE = re.compile("Crop|Resiz|Size|Normali|Tensor")
_RESIZED_CROPS = ("RandomResizedCrop", "RandomResizedCropAndInterpolation")
_DEEPEST = 12
_LONGEST_LIST = 1_000  # a longer one holds samples

Replace = Callable[[Any], list[Any] | None]  # the steps in place of one; None keeps it


def suspected_steps(dataset: Any) -> list[Any]:
    """List the steps that look like augmentation, wherever the data set keeps them."""
    found = []

    def note(step: Any) -> None:
        if is_always_random(step) or _is_named_as_augmentation(step):
            found.append(step)

    _rebuilt(dataset, note)
    return found


def is_always_random(step: Any) -> bool:
    """Say whether a step is random on any settings. A rotation, say, may have a fixed angle."""
    return _is_optional(step) or _crop_size(step) is not None


def without_steps(dataset: Any, steps: list[Any]) -> Any:
    """Copy a data set with centre crops for these random crops, and without the other steps.

    Only the objects that lead to such a step are copied, so the samples are shared.
    """

    def replace(step: Any) -> list[Any] | None:
        if not any(step is each for each in steps):
            return None
        size = _crop_size(step)
        return [] if size is None or _is_optional(step) else _centre_crop(step, size)

    return _rebuilt(dataset, replace)


def _is_named_as_augmentation(step: Any) -> bool:
    name = type(step).__name__
    return bool(_AUGMENTS.search(name)) and not _DOES_MORE.search(name)


def _is_optional(step: Any) -> bool:
    probability = getattr(step, "p", getattr(step, "probability", None))
    if getattr(step, "always_apply", False) or type(step).__module__.startswith("torch.nn"):
        return False
    return isinstance(probability, float) and probability < 1


def _crop_size(step: Any) -> list[int] | None:
    if type(step).__name__ not in ("RandomCrop", *_RESIZED_CROPS):
        return None
    if getattr(step, "size", None) is not None:
        return np.resize(step.size, 2).tolist()
    return [step.height, step.width] if hasattr(step, "height") else None


def _centre_crop(step: Any, size: list[int]) -> list[Any]:
    from torchvision.transforms import InterpolationMode, v2  # slow to import

    steps = [v2.CenterCrop(size)]
    if type(step).__name__ in _RESIZED_CROPS:
        method = getattr(step, "interpolation", None)
        if not isinstance(method, InterpolationMode):
            method = InterpolationMode.BILINEAR
        steps.insert(0, v2.Resize(size[0] if size[0] == size[1] else size, method))
    takes_images = isinstance(step, nn.Module) or type(step).__module__.startswith("timm")
    return steps if takes_images else [_Steps(steps)]


class _Steps(nn.Module):
    """Any number of torchvision's steps, called as in torchvision or as in albumentations."""

    def __init__(self, transforms: list[Any]) -> None:
        super().__init__()
        self.transforms = transforms

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if not inputs:
            return named | {"image": self._applied_to(named["image"])}
        return self._applied_to(inputs[0] if len(inputs) == 1 else inputs)

    def _applied_to(self, image: Any) -> Any:
        if isinstance(image, np.ndarray) and self.transforms:
            channels_first = torch.from_numpy(np.atleast_3d(image).copy()).permute(2, 0, 1)
            result = self._applied_to(channels_first).permute(1, 2, 0).contiguous().numpy()
            return result if image.ndim == 3 else result[..., 0]
        for step in self.transforms:
            image = step(image)
        return image


def _rebuilt(value: Any, replace: Replace, above: tuple[int, ...] = ()) -> Any:
    """Give `value` itself if nothing in it is replaced, or else a copy."""
    if id(value) in above or len(above) > _DEEPEST or not _may_hold_steps(value):
        return value
    above = (*above, id(value))
    if callable(value) and not isinstance(value, torch.utils.data.Dataset):
        steps = replace(value)
        if steps is not None:
            return _Steps(steps)
    if isinstance(value, list | tuple):
        items = [_rebuilt(item, replace, above) for item in value]
        return value if _are_same(items, value) else type(value)(items)
    parts = value if isinstance(value, dict) else vars(value)
    rebuilt = {name: _rebuilt(part, replace, above) for name, part in parts.items()}
    if _are_same(rebuilt.values(), parts.values()):
        return value
    if isinstance(rebuilt.get("transforms"), list) and type(value).__name__ == "Compose":
        rebuilt["transforms"] = _flattened(rebuilt["transforms"])
    if hasattr(value, "__del__"):
        raise TypeError("A copy would close the files that it shares with the original.")
    other = copy.copy(value)
    (other if isinstance(other, dict) else vars(other)).update(rebuilt)
    return other


def _flattened(steps: list[Any]) -> list[Any]:
    """A flat pipeline can be recognised as a `Preprocessing`, which a run file can hold."""
    flat = []
    for step in steps:
        flat += step.transforms if isinstance(step, _Steps) else [step]
    return flat or [_Steps([])]


def _are_same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _may_hold_steps(value: Any) -> bool:
    if type(value) in (list, tuple):
        return 0 < len(value) <= _LONGEST_LIST and _is_step_or_dataset(value[0])
    if isinstance(value, dict):
        return len(value) <= _LONGEST_LIST
    return _is_step_or_dataset(value)


def _is_step_or_dataset(value: Any) -> bool:
    if isinstance(value, Tensor | type) or not hasattr(value, "__dict__"):
        return False
    if inspect.isroutine(value):
        return callable(value) and not inspect.ismethod(value)
    return callable(value) or hasattr(type(value), "__getitem__")
