"""Training from a YAML file."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from pydantic import PositiveInt, create_model
from torch.utils.data import Subset

from pcx.casebased.model import CaseBasedModel
from pcx.casebased.models.catalogue import MODELS, build_model
from pcx.casebased.parts.backbone import Backbone
from pcx.casebased.training.folder import ConfiguredFolder, require_run_folder
from pcx.data.classes import class_names_of
from pcx.data.layouts import open_split
from pcx.data.preprocessing import Preprocessing
from pcx.data.sources import Indexed
from pcx.errors import DataError, PCXError
from pcx.support.devices import seeded
from pcx.support.settings import Settings, read_yaml


class Config(Settings):
    """The sections of a config."""

    model: dict[str, Any]
    backbone: dict[str, Any]
    data: dict[str, Any]
    training: dict[str, Any] | None = None


class BackboneConfig(Settings):
    """The section `backbone`: arguments of `Backbone`."""

    network: str
    layer: str | None = None
    pretrained: bool = True
    weights: Path | None = None
    keep_resolution_above: PositiveInt | None = None


class DataConfig(Settings):
    """The section `data`: where the images are, and how they are preprocessed."""

    path: Path
    samples: PositiveInt | None = None
    class_names: list[str] | Path | None = None
    size: PositiveInt | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


class Trained(NamedTuple):
    """A trained model, and its accuracy if the data has a test split."""

    model: CaseBasedModel
    test_accuracy: float | None


def train_from_config(
    path: Path, out: Path, data: Path | None, device: str, overwrite: bool
) -> Trained:
    """Train the model that a config describes, into the run folder `out`.

    Paths in the file count from its folder. `data` takes the place of its `data.path`.
    """
    config = Config.checked(read_yaml(path))
    name = str(config.model.get("type")).lower().replace("-", "")
    if name not in MODELS:
        raise PCXError(f"model.type must be one of {', '.join(MODELS)}, not {name!r}.")
    arguments = _model_settings(MODELS[name]).checked(config.model, "model")
    recipe = MODELS[name].recipe.checked(config.training or {}, "training")
    network = BackboneConfig.checked(config.backbone, "backbone")
    data_settings = config.data | {"path": data.absolute()} if data else config.data
    data_config = DataConfig.checked(data_settings, "data")
    root = path.parent / data_config.path.expanduser()
    open_split(root, "train", Preprocessing())  # a wrong path should not cost a download
    folder = ConfiguredFolder(out)
    folder.config = path.read_bytes()
    weights = [path.parent / network.weights.expanduser()] if network.weights else []
    require_run_folder(out, folder.config, weights)

    with seeded(recipe.random_state):
        backbone = _backbone(network, data_config, path.parent)
        train, test = _open_splits(root, cast(Preprocessing, backbone.preprocessing))
        train.classes = _class_names(data_config, path.parent, train.classes)
        settings = arguments.model_dump(exclude={"type"}, exclude_unset=True)
        model = build_model(name, backbone, n_classes=len(train.classes), **settings).to(device)
    if data_config.samples:
        chosen = np.random.default_rng(0).permutation(len(train))[: data_config.samples]
        train = Subset(train, np.sort(chosen).tolist())
    model.fit(train, out=folder, overwrite=overwrite, **recipe.model_dump())
    return Trained(model, None if test is None else _accuracy(model, Indexed(test)))


def _backbone(config: BackboneConfig, data: DataConfig, folder: Path) -> Backbone:
    """Build the backbone, whose preprocessing the data's settings may change."""
    weights = folder / config.weights.expanduser() if config.weights else None
    backbone = Backbone(**config.model_dump(exclude={"weights"}), weights=weights)
    changes = data.model_dump(include={"mean", "std"}, exclude_none=True)
    if data.size:
        changes |= {"size": data.size, "resize": data.size}
    backbone.preprocessing = replace(backbone.preprocessing or Preprocessing(), **changes)
    return backbone


def _class_names(config: DataConfig, folder: Path, found: list[str]) -> list[str]:
    """Choose the config's class names if it has any, and else those found in the data."""
    given = config.class_names
    names = class_names_of(folder / given if isinstance(given, Path) else given)
    if names and len(names) != len(found):
        raise DataError(f"data.class_names has {len(names)} names for {len(found)} classes.")
    return list(names or found)


def _open_splits(root: Path, preprocessing: Preprocessing) -> tuple[Any, Any]:
    """Open the labelled training images, and the test images if there are any."""
    train = open_split(root, "train", preprocessing)
    test = open_split(root, "test", preprocessing)
    if train is not None and not train.classes:  # a list of class numbers, or no labels at all
        highest = max(label for _, label in train.samples)
        train.classes = [str(label) for label in range(highest + 1)]
    if train is None or not train.classes:
        raise DataError(f"{root} has no labelled training images. Give each class its own folder.")
    if test is not None and test.classes != train.classes:
        raise DataError(f"The training and test images of {root} have different class folders.")
    return train, test


def _model_settings(model: type) -> type[Settings]:
    """The keywords of a model's constructor, as settings."""
    fields: dict[str, Any] = {
        name: (parameter.annotation, parameter.default)
        for name, parameter in inspect.signature(model).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name != "layer"
    }
    return create_model("ModelConfig", __base__=Settings, type=(str, ...), **fields)


def _accuracy(model: CaseBasedModel, test: Indexed) -> float:
    dataset = test.dataset
    labels = [label for _, label in test.samples] if test.samples else dataset.labels
    return float((model.predict(test).label == labels).mean())
