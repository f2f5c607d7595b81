"""Models by name: from timm, torchvision, Hugging Face, or a Python file."""

import importlib.util
import re
import sys
from pathlib import Path

from torch import nn

from pcx.errors import ModelError
from pcx.model.checkpoints import Checkpoint, read_weights
from pcx.model.hub import first_line
from pcx.model.hugging_face import DENSE_HEADS, from_hugging_face, labels_in
from pcx.model.timm_models import from_timm
from pcx.model.torchvision_models import from_torchvision
from pcx.model.towers import ImageTower, without_text_tower
from pcx.model.weights import with_weights

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FORMS = (
    "Give timm/NAME, a torchvision name such as resnet18, a Hugging Face name such as "
    "microsoft/resnet-50, or FILE.py:FUNCTION."
)


def load_model(
    name: str, weights: str | Path | None = None, *, pretrained: bool = True
) -> nn.Module:
    """Load a model by name, together with its preprocessing.

    It may be a classifier, a detector, a segmenter, a backbone without a head, or a sentence
    encoder. Of a CLIP or SigLIP, this gives the tower that embeds images.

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
        if isinstance(model, ImageTower):
            checkpoint = without_text_tower(checkpoint)
        model = with_weights(model, checkpoint, weights, name)
    return model.eval()


def is_hub_name(name: object) -> bool:
    """Say whether loading this name runs no code but that of installed libraries."""
    return isinstance(name, str) and _HUB_NAME.fullmatch(name) is not None


def class_names_in(model: nn.Module) -> list[str] | None:
    """Find a model's name for each output: its `class_names`, or Hugging Face's `id2label`.

    The latter counts for text models, detectors and segmenters. A detector's "no object" has none.
    """
    if hasattr(model, "class_names"):
        return getattr(model, "class_names", None)
    config = getattr(model, "config", None)
    is_dense = any(kind.__name__.endswith(DENSE_HEADS) for kind in type(model).__mro__)
    return labels_in(config) if is_dense or hasattr(config, "vocab_size") else None


def _from_hub(name: str, checkpoint: Checkpoint | None, download: bool) -> nn.Module:
    if not is_hub_name(name) or name.endswith(".py"):
        raise ModelError(f"{name!r} does not name a model. {_FORMS}")
    owner, _, short = name.rpartition("/")
    try:
        if owner == "timm":
            model = from_timm(short, checkpoint, download)
        elif owner in ("", "torchvision"):
            model = from_torchvision(short, checkpoint, download)
        else:
            model = from_hugging_face(name, checkpoint)
    except ModelError:
        raise
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise ModelError(
            f"Cannot load {name}: {first_line(error)} Check the name and the network, or pass a "
            f"weights file. {_FORMS}"
        ) from error
    model.hub_name = name  # type: ignore[assignment]  # torch types new attributes as tensors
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
