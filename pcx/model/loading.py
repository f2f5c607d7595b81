"""Models by name: from timm, torchvision, Hugging Face, or a Python file."""

import importlib.util
import pickle
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from pcx.data.preprocessing import Preprocessing
from pcx.errors import ModelError
from pcx.relevance.shift import restore_shifts

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FORMS = (
    "Give timm/NAME, a torchvision name such as resnet18, a Hugging Face name such as "
    "microsoft/resnet-50, or FILE.py:FUNCTION."
)


def load_model(
    name: str, weights: str | Path | None = None, *, pretrained: bool = True
) -> nn.Module:
    """Load a classifier by name, together with its preprocessing.

    Parameters
    ----------
    name : str
        `timm/NAME`, a torchvision name such as "resnet18", a Hugging Face `OWNER/NAME`, or
        `FILE.py:FUNCTION`. The last form runs that file and calls the function.
    weights : str, Path or None, default=None
        A state dict (`.pt` or `.safetensors`) to use in place of the pretrained weights.
    pretrained : bool, default=True
        Whether to download pretrained weights if `weights` is None. Without either, the weights
        of a timm or torchvision model are random.

    Returns
    -------
    torch.nn.Module
        The model, in evaluation mode. One from a hub knows how to preprocess its images.

    Raises
    ------
    ModelError
        If the model cannot be loaded, or the weights do not fit it.
    """
    state = None if weights is None else read_weights(Path(weights))
    file, _, function = name.rpartition(":")
    if file.endswith(".py"):
        model = _from_file(Path(file), function)
    else:
        model = _from_hub(name, state, pretrained and state is None)
    if state is not None:
        model = with_weights(model, state, weights, name)
    return model.eval()


def with_weights(model: nn.Module, state: Mapping[str, Tensor], path: Any, name: str) -> nn.Module:
    """Load a state dict into `model`. `path` and `name` only serve the error message."""
    try:
        restore_shifts(model, state)
        model.load_state_dict(state)
    except (RuntimeError, AttributeError) as error:
        raise ModelError(
            f"{path} does not fit {name}. Name the model that the weights were saved "
            f"from. {str(error)[:400]}"
        ) from error
    return model


def is_hub_name(name: object) -> bool:
    """Say whether loading this name runs no code but that of installed libraries."""
    return isinstance(name, str) and _HUB_NAME.fullmatch(name) is not None


def _from_hub(name: str, state: Mapping[str, Tensor] | None, download: bool) -> nn.Module:
    if not is_hub_name(name) or name.endswith(".py"):
        raise ModelError(f"{name!r} does not name a model. {_FORMS}")
    owner, _, short = name.rpartition("/")
    # A fine-tuned head has its own number of classes: that of the last matrix in the weights.
    matrices = [tensor for tensor in (state or {}).values() if tensor.ndim > 1]
    classes = {"num_classes": len(matrices[-1])} if matrices else {}
    try:
        if owner == "timm":
            model = _from_timm(short, classes, download)
        elif owner in ("", "torchvision"):
            model = _from_torchvision(short, classes, download)
        else:
            model = _from_hugging_face(name, classes)
    except ModelError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ModelError(
            f"Cannot load {name}: {cause} Check the name and the network, or pass a weights "
            f"file. {_FORMS}"
        ) from error
    model.hub_name = name  # type: ignore[assignment]  # torch types new attributes as tensors
    return model


def _from_timm(name: str, classes: dict[str, int], download: bool) -> nn.Module:
    import timm.data

    model = timm.create_model(name, pretrained=download, **classes)
    subset = timm.data.infer_imagenet_subset(model) if download else None
    if subset:
        descriptions = timm.data.ImageNetInfo(subset).label_descriptions()
        model.class_names = [text.split(",")[0] for text in descriptions]
    return model


def _from_torchvision(name: str, classes: dict[str, int], download: bool) -> nn.Module:
    from torchvision import models

    default = models.get_model_weights(name).DEFAULT
    model = models.get_model(name, weights=default if download else None, **classes)
    if download:
        model.class_names = default.meta["categories"]
    preset = default.transforms()
    (side,) = preset.crop_size
    model.preprocessing = Preprocessing(
        (side, side), preset.resize_size[0], preset.mean, preset.std, preset.interpolation.value
    )
    return model


def _from_hugging_face(name: str, classes: dict[str, int]) -> nn.Module:
    if importlib.util.find_spec("transformers") is None:
        raise ModelError(f"{name} needs the package transformers. Install it with pip.")
    import transformers

    transformers.logging.disable_progress_bar()
    head = {}
    if classes:
        head = {"num_labels": classes["num_classes"], "ignore_mismatched_sizes": True}
    model = transformers.AutoModelForImageClassification.from_pretrained(
        name, trust_remote_code=False, use_safetensors=True, **head
    )
    if not classes:
        model.class_names = [
            text.split(",")[0] for _, text in sorted(model.config.id2label.items())
        ]
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    model.preprocessing = _from_image_processor(processor)
    return model


def _from_image_processor(processor: Any) -> Preprocessing:
    """Translate the settings of a Hugging Face image processor."""
    size = {key: value for key, value in dict(processor.size).items() if value}
    resize: int | tuple[int, int] = size.get("shortest_edge") or (size["height"], size["width"])
    final = resize if isinstance(resize, tuple) else (resize, resize)
    if getattr(processor, "do_center_crop", False):
        final = (processor.crop_size["height"], processor.crop_size["width"])
    elif getattr(processor, "crop_pct", None) and isinstance(resize, int):
        resize = int(resize / processor.crop_pct) if resize < 384 else final
    method = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}[int(processor.resample)]
    if not processor.do_normalize:
        return Preprocessing(final, resize, (0, 0, 0), (1, 1, 1), method)
    mean, std = tuple(processor.image_mean), tuple(processor.image_std)
    return Preprocessing(final, resize, mean, std, method)


def _from_file(path: Path, function: str) -> nn.Module:
    spec = importlib.util.spec_from_file_location(f"_pcx_model_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ModelError(f"There is no file {path}. {_FORMS}")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.insert(0, str(path.parent))  # as when the file is run, so it finds its neighbours
    try:
        spec.loader.exec_module(module)
        model = getattr(module, function)()
    except Exception as error:
        raise ModelError(
            f"Calling {function}() from {path} failed with {type(error).__name__}: {error}. It "
            "must take no arguments and return an nn.Module."
        ) from error
    finally:
        sys.path.remove(str(path.parent))
    if not isinstance(model, nn.Module):
        raise ModelError(f"{function}() must return an nn.Module, not {type(model).__name__}.")
    return model


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a state dict from a file, without running any code from it."""
    if not path.is_file():
        raise ModelError(f"There is no weights file {path}. Check the path.")
    remedy = "Save them with torch.save(model.state_dict(), path)."
    try:
        if path.suffix.lower() == ".safetensors":
            state = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except (
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        OSError,
        KeyError,
        SafetensorError,
    ) as error:
        raise ModelError(
            f"{path} is damaged, or holds objects whose loading could run code. pcx reads only "
            f"plain weights. {remedy}"
        ) from error
    for key in ("state_dict", "model_state_dict", "model"):  # a training checkpoint
        inner = state.get(key) if isinstance(state, Mapping) else None
        if isinstance(inner, Mapping):
            state = dict(inner)
    if not isinstance(state, Mapping) or not all(isinstance(v, Tensor) for v in state.values()):
        raise ModelError(f"{path} does not hold a model's weights. {remedy}")
    for wrapper in ("module.", "_orig_mod."):
        if all(key.startswith(wrapper) for key in state):
            state = {key.removeprefix(wrapper): value for key, value in state.items()}
    return dict(state)
