"""Models by name: from timm, torchvision, Hugging Face, or a Python file."""

import importlib.util
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pcx.data.preprocessing import Preprocessing
from pcx.data.tokens import Tokenizer
from pcx.errors import ModelError
from pcx.model.checkpoints import Checkpoint, read_weights
from pcx.model.hub import safe_hub_options
from pcx.model.processors import from_image_processor
from pcx.model.timm_models import from_timm
from pcx.model.weights import weights_for, with_weights

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# The last layers of the heads that only serve these networks' training.
_AUXILIARY_HEADS = {"inception_v3": ["AuxLogits.fc"], "googlenet": ["aux1.fc2", "aux2.fc2"]}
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
        A state dict or a training checkpoint (`.pt`, `.ckpt` or `.safetensors`) to use in place
        of the pretrained weights. `FILE:PREFIX` picks one of several networks in it.
    pretrained : bool, default=True
        Whether to download pretrained weights if `weights` is None. Without either, the weights
        of a timm or torchvision model are random.

    Returns
    -------
    torch.nn.Module
        The model, in evaluation mode. One from a hub knows how to preprocess its images or
        its text.

    Raises
    ------
    ModelError
        If the model cannot be loaded, or the weights do not fit it.
    """
    checkpoint = None if weights is None else read_weights(Path(weights))
    file, _, function = name.rpartition(":")
    if file.endswith(".py"):
        model = _from_file(Path(file), function)
    else:
        model = _from_hub(name, checkpoint, pretrained and checkpoint is None)
    if checkpoint is not None:
        model = with_weights(model, checkpoint, weights, name)
    return model.eval()


def is_hub_name(name: object) -> bool:
    """Say whether loading this name runs no code but that of installed libraries."""
    return isinstance(name, str) and _HUB_NAME.fullmatch(name) is not None


def class_names_in(model: nn.Module) -> list[str] | None:
    """Find a model's name for each output: its `class_names`, or a text model's `id2label`."""
    config = getattr(model, "config", None)
    labels = getattr(config, "id2label", None) if hasattr(config, "vocab_size") else None
    if hasattr(model, "class_names") or not labels or labels.get(0) == "LABEL_0":
        return getattr(model, "class_names", None)
    return [name for _, name in sorted(labels.items())]


def _from_hub(name: str, checkpoint: Checkpoint | None, download: bool) -> nn.Module:
    if not is_hub_name(name) or name.endswith(".py"):
        raise ModelError(f"{name!r} does not name a model. {_FORMS}")
    if checkpoint is None:
        return _build(name, {}, download)
    # A fine-tuned head has its own number of classes: most often that of the last matrix.
    matrices = [tensor for tensor in checkpoint.largest.values() if tensor.ndim > 1]
    model = _build(name, {"num_classes": len(matrices[-1])} if matrices else {}, download)
    state = weights_for(model, checkpoint).state
    _fit_auxiliary_heads(model, name, state)
    classes = _other_class_count(model, state)
    if classes is not None:
        model = _build(name, {"num_classes": classes}, download)
        _fit_auxiliary_heads(model, name, state)
    if getattr(model, "transform_input", False) and len(state.get("fc.weight", ())) != 1000:
        warnings.warn(
            f"A weights file does not say whether {name} had transform_input. It is on, as in a "
            "network that was fine-tuned from torchvision's weights. If yours was trained from "
            "scratch, build it in FILE.py:FUNCTION.",
            stacklevel=3,
        )
    return model


def _other_class_count(model: nn.Module, state: dict[str, Tensor]) -> int | None:
    """Find the number of classes in the weights, if the model's head has another."""
    for key, tensor in reversed(model.state_dict().items()):
        saved = state.get(key, tensor)
        if tensor.ndim > 1 and saved.shape[1:] == tensor.shape[1:] and len(saved) != len(tensor):
            return len(saved)
    return None


def _fit_auxiliary_heads(model: Any, name: str, state: dict[str, Tensor]) -> None:
    """Remove the heads that the weights lack. The others may have kept ImageNet's classes."""
    for layer in _AUXILIARY_HEADS.get(name.removeprefix("torchvision/").lower(), ()):
        head, last = layer.split(".")
        weight = state.get(f"{layer}.weight")
        if weight is None:
            setattr(model, head, None)
            model.aux_logits = False
        else:
            setattr(getattr(model, head), last, nn.Linear(weight.shape[1], len(weight)))


def _build(name: str, classes: dict[str, int], download: bool) -> nn.Module:
    owner, _, short = name.rpartition("/")
    try:
        if owner == "timm":
            model = from_timm(short, classes, download)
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


def _from_torchvision(name: str, classes: dict[str, int], download: bool) -> nn.Module:
    from torchvision import models

    default = models.get_model_weights(name).DEFAULT
    options = {}
    if name.lower() in _AUXILIARY_HEADS and not download:
        # torchvision transforms the input only if it loads the weights itself.
        options = {"transform_input": True, "init_weights": not classes}
    model = models.get_model(name, weights=default if download else None, **classes, **options)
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
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    is_for_text = hasattr(config, "vocab_size") and not hasattr(config, "image_size")
    kind = transformers.AutoModelForImageClassification
    if is_for_text:
        kind = transformers.AutoModelForSequenceClassification
        if not classes and not any("Classification" in x for x in config.architectures or ()):
            raise ModelError(f"{name} has no trained classifier. Pass its fine-tuned weights.")
    with safe_hub_options() as options:
        model = kind.from_pretrained(name, **options, **head)
    if is_for_text:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model.preprocessing = Tokenizer(tokenizer)
        return model
    if not classes:
        model.class_names = [
            text.split(",")[0] for _, text in sorted(model.config.id2label.items())
        ]
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    model.preprocessing = from_image_processor(processor)
    return model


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
