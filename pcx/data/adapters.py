"""The data of other libraries as tensors: pandas, Hugging Face rows and albumentations."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

from pcx.data import images
from pcx.data.decoding import decode
from pcx.data.seeding import borrowed_generators
from pcx.errors import DataError

_LABEL_COLUMNS = ("labels", "label", "target")
_LABEL_KEYS = (*_LABEL_COLUMNS, "targets", "y")


def split_frame(frame: pd.DataFrame) -> tuple[Tensor, Any, list[str]]:
    """Give a table's features, its labels if a column is headed so, and the features' names."""
    heading = next((name for name in _LABEL_COLUMNS if name in frame.columns), None)
    features = frame if heading is None else frame.drop(columns=heading)
    for name, dtype in features.dtypes.items():
        if not pd.api.types.is_numeric_dtype(dtype):
            raise DataError(
                f"The column {name!r} of the DataFrame holds {dtype}, not numbers. Pass only the "
                "model's inputs, and any labels as y."
            )
    precision = np.float64 if (features.dtypes == np.float64).any() else np.float32
    values = torch.tensor(np.ascontiguousarray(features.to_numpy(precision, na_value=np.nan)))
    return values, None if heading is None else frame[heading], list(map(str, features.columns))


def require_same_columns(fitted: list[str] | None, given: list[str] | None) -> None:
    """Refuse a table whose columns the model would take for one another."""
    if fitted and given and fitted != given and set(fitted) & set(given):
        raise DataError(
            f"The training data had the columns {fitted!s:.200}, but this DataFrame has "
            f"{given!s:.200}. Select the same, in the same order."
        )


def _class_features(dataset: Any) -> dict[str, list[str]]:
    features = getattr(dataset, "features", None)
    if not isinstance(features, Mapping):
        return {}
    return {key: kind.names for key, kind in features.items() if getattr(kind, "names", None)}


def feature_names(dataset: Any) -> list[str] | None:
    """Give the class names in the `features` of a Hugging Face data set."""
    features = _class_features(dataset)
    return next((features[key] for key in _LABEL_KEYS if key in features), None)


def holds_image(sample: Any) -> bool:
    """Say whether a sample is, or has, a PIL image that is yet to be preprocessed."""
    return bool(_images_in(sample))


def _images_in(sample: Any) -> list[Image.Image]:
    if isinstance(sample, Mapping):
        if any(isinstance(value, Tensor) and value.ndim > 1 for value in sample.values()):
            return []  # the image was kept beside its preprocessed form
        parts = list(sample.values())
    else:
        parts = list(sample[:1]) if isinstance(sample, tuple | list) else [sample]
    return [part for part in parts if isinstance(part, Image.Image)]


class ImageRows(torch.utils.data.Dataset[Any]):
    """Rows with a PIL image each, as preprocessed images with their labels."""

    def __init__(self, rows: Any, transform: Callable[[Image.Image], Any]) -> None:
        self.rows, self.transform = rows, transform
        inner = rows
        while isinstance(inner, torch.utils.data.Subset):
            inner = inner.dataset
        self._features = _class_features(inner)
        self._label_keys = [*_LABEL_KEYS, *self._features]
        self.classes = next(
            (self._features[key] for key in self._label_keys if key in self._features),
            None if getattr(inner, "target_transform", None) else getattr(inner, "classes", None),
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.sample_of(self.rows[index])

    def sized(self, index: int) -> tuple[Any, tuple[int, int]]:
        """Give a sample, and the width and height of its upright image."""
        row = self.rows[index]
        return self.sample_of(row), upright_size(row)

    def sample_of(self, row: Any) -> Any:
        """Preprocess one row."""
        found = _images_in(row)
        if len(found) != 1:
            raise DataError(f"A row holds {len(found)} images. Keep one column, with one in each.")
        x = images.transformed(found[0], self.transform)
        if not isinstance(row, Mapping):
            return (x, *map(_as_label, row[1:2])) if isinstance(row, tuple | list) else x
        keys = [key for key in self._label_keys if key in row]
        if len(keys) > 1 and keys[0] not in _LABEL_KEYS:
            raise DataError(f"The columns {keys} all hold classes. Rename the right one 'label'.")
        return (x, _as_label(row[keys[0]])) if keys else x


def _as_label(label: Any) -> Any:
    return np.array(label) if isinstance(label, Image.Image) else label  # a mask


def upright_size(row: Any) -> tuple[int, int]:
    """Give the width and height of a row's PIL image, as it is preprocessed."""
    return decode(_images_in(row)[0]).size


class Preprocessed(list[Any]):
    """PIL images as inputs, which remember how large they were."""

    def __init__(
        self, given: Sequence[Image.Image], transform: Callable[[Image.Image], Any]
    ) -> None:
        super().__init__(images.transformed(image, transform) for image in given)
        self.preprocess, self._sizes = transform, [upright_size(image) for image in given]

    def sized(self, index: int) -> tuple[Any, tuple[int, int]]:
        return self[index], self._sizes[index]


class Wrapper(torch.utils.data.Dataset[Any]):
    """The inputs of another data set, with other labels."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def label_alone(self, index: int) -> Any:
        raise NotImplementedError


class _CalledByKeyword:
    """A transform that takes `image=array` and returns a dict, as one that takes a PIL image."""

    def __init__(self, transform: Callable[..., Any]) -> None:
        self.transforms = [transform]

    def __repr__(self) -> str:
        return repr(self.transforms[0])

    def __call__(self, image: Image.Image) -> Tensor:
        pixels = self.transforms[0](image=np.array(image))["image"]
        if isinstance(pixels, Tensor):
            return pixels
        return torch.from_numpy(np.atleast_3d(pixels).transpose(2, 0, 1).copy())


def image_transform(transform: Callable[..., Any] | None) -> Callable[[Image.Image], Any]:
    """Give a transform that takes a PIL image, also for one in the style of albumentations."""
    if transform is None:
        raise DataError(
            "pcx does not know how to preprocess images for this model or run. Pass a "
            "Dataset with its transform, or give PCX or PCX.load preprocessing=transform. For "
            "text, give it tokenizer=."
        )
    return _CalledByKeyword(transform) if _wants_keywords(transform) else transform


def _wants_keywords(transform: Callable[..., Any]) -> bool:
    if isinstance(transform, nn.Module) or inspect.isbuiltin(transform):
        return False
    parameters = inspect.signature(transform).parameters.values()
    if not any(each.kind in (each.VAR_KEYWORD, each.KEYWORD_ONLY) for each in parameters):
        return False
    try:
        with borrowed_generators():
            result = transform(Image.new("RGB", (512, 512)))
    except KeyError, TypeError:
        return True
    return isinstance(result, Mapping) and isinstance(result.get("image"), Image.Image)
