"""Training from a YAML file."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt, create_model
from torch.utils.data import Subset

from pcx.casebased.model import CaseBasedModel
from pcx.casebased.models.catalogue import MODELS
from pcx.casebased.parts.backbone import Backbone
from pcx.data.classes import class_names_of
from pcx.data.layouts import open_split
from pcx.data.preprocessing import Preprocessing
from pcx.data.sources import Indexed
from pcx.errors import DataError, PCXError
from pcx.support.files import replacing
from pcx.support.settings import Settings, read_yaml


class Config(Settings):
    model: dict[str, Any]
    backbone: dict[str, Any]
    data: dict[str, Any]
    training: dict[str, Any] | None = None


class BackboneConfig(Settings):
    network: str
    layer: str | None = None
    pretrained: bool = True
    weights: Path | None = None
    keep_resolution_above: PositiveInt | None = None


class DataConfig(Settings):
    path: Path
    samples: PositiveInt | None = None
    class_names: list[str] | Path | None = None
    size: PositiveInt | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


class Trained(NamedTuple):
    model: CaseBasedModel
    test_accuracy: float | None


def train_from_config(
    path: Path, out: Path, data: Path | None, device: str, overwrite: bool
) -> Trained:
    """Paths in the file count from its folder. `data` takes the place of its `data.path`."""
    config = Config.checked(read_yaml(path))
    name = str(config.model.get("type")).lower().replace("-", "")
    if name not in MODELS:
        raise PCXError(f"model.type must be one of {', '.join(MODELS)}, not {name!r}.")
    arguments = _model_settings(MODELS[name]).checked(config.model, "model")
    recipe = MODELS[name].recipe.checked(config.training or {}, "training")
    network = BackboneConfig.checked(config.backbone, "backbone")
    given = DataConfig.checked(config.data | ({"path": data.absolute()} if data else {}), "data")
    root = path.parent / given.path.expanduser()
    open_split(root, "train", Preprocessing())  # a wrong path should not cost a download

    torch.manual_seed(recipe.random_state)
    weights = network.weights and path.parent / network.weights.expanduser()
    backbone = Backbone(**network.model_dump(exclude={"weights"}), weights=weights)
    own: Any = given.model_dump(include={"mean", "std"}, exclude_none=True)
    own |= {"size": given.size, "resize": given.size} if given.size else {}
    backbone.preprocessing = replace(backbone.preprocessing or Preprocessing(), **own)
    train: Any
    train, test = (open_split(root, split, backbone.preprocessing) for split in ("train", "test"))  # type: ignore[arg-type]
    _require_labels(root, train, test)
    names = (
        path.parent / given.class_names
        if isinstance(given.class_names, Path)
        else given.class_names
    )
    if (named := class_names_of(names)) and len(named) != len(train.classes):
        raise DataError(
            f"data.class_names has {len(named)} names for {len(train.classes)} classes."
        )
    train.classes = named or train.classes
    settings = arguments.model_dump(exclude={"type"}, exclude_unset=True)
    model = MODELS[name](backbone, len(train.classes), **settings).to(device)
    if given.samples:
        train = Subset(
            train,
            np.sort(np.random.default_rng(0).permutation(len(train))[: given.samples]).tolist(),
        )
    text, copy = path.read_bytes(), out / "config.yaml"
    if not out.is_file() and (overwrite or not copy.exists()):
        out.mkdir(parents=True, exist_ok=True)
        with replacing(copy) as file:
            file.write(text)
    model.fit(train, out=out, overwrite=overwrite, **recipe.model_dump())
    return Trained(model, None if test is None else _accuracy(model, Indexed(test)))


def _require_labels(root: Path, train: Any, test: Any) -> None:
    if train is not None and not train.classes:  # a list of class numbers, or no labels at all
        train.classes = [str(c) for c in range(max(label for _, label in train.samples) + 1)]
    if train is None or not train.classes:
        raise DataError(f"{root} has no labelled training images. Give each class its own folder.")
    if test is not None and test.classes != train.classes:
        raise DataError(f"The training and test images of {root} have different class folders.")


def _model_settings(model: type) -> Any:
    """The keywords of a model's constructor, as settings."""
    fields: Any = {
        name: (parameter.annotation, parameter.default)
        for name, parameter in inspect.signature(model).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name != "layer"
    }
    return create_model("ModelConfig", __base__=Settings, type=(str, ...), **fields)


def _accuracy(model: CaseBasedModel, test: Indexed) -> float:
    dataset = test.dataset
    labels = [label for _, label in test.samples] if test.samples else dataset.labels
    return float((model.predict(test).label == labels).mean())
