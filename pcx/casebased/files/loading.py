"""Telling which tool wrote a checkpoint."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from pcx.casebased import checkpoint
from pcx.casebased.files import cabrnet, originals
from pcx.casebased.files.pickles import read_pickle
from pcx.casebased.model import CaseBasedModel
from pcx.casebased.models.catalogue import SIMILARITIES, build_model
from pcx.casebased.parts.backbone import Backbone
from pcx.data.preprocessing import Preprocessing
from pcx.errors import ModelError, PCXError, StoreError

# What to open in a folder, in this order. CaBRNet's training folder has the last three.
_CANDIDATES = (
    checkpoint.MODEL_FILE,
    cabrnet.ARCHITECTURE,
    "model.pth",
    "tree.pkl",
    "model_state.pth",
    *(f"{stage}/{cabrnet.ARCHITECTURE}" for stage in ("final", "best", "latest")),
)


def load_checkpoint(
    path: str | Path, data: Any = None, *, backbone: nn.Module | None = None
) -> CaseBasedModel:
    """Open a model of pcx or CaBRNet, or an original ProtoPNet or ProtoTree.

    No code from the file is run.

    Parameters
    ----------
    path : str or Path
        A checkpoint file, or the folder that holds it.
    data : (images, labels), Dataset, DataLoader or path, optional
        The training images, in which the prototypes' source patches are then found. Files of other
        tools hold no images.
    backbone : Module, optional
        A module like the one that the model was built on, if that was not given by name.

    Returns
    -------
    CaseBasedModel
        The model, on the CPU and in evaluation mode.
    """
    file = path = Path(path)
    if path.is_dir():
        file = next((path / name for name in _CANDIDATES if (path / name).is_file()), path)
    if not file.is_file():
        raise StoreError(
            f"There is no model at {path}. Give a checkpoint or its folder, or finish the training."
        )
    try:
        with torch.random.fork_rng(devices=[]):  # building a model draws its first weights
            model = _read(file, backbone).eval()
        _require_consistent(model)
    except PCXError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise StoreError(
            f"{file} does not describe a whole model ({type(error).__name__}: {error!s:.400}). "
            "Restore it from a copy."
        ) from error
    return model if data is None else model.find_sources(data)


def _read(file: Path, backbone: nn.Module | None) -> CaseBasedModel:
    if file.suffix.lower() == ".safetensors":
        return _read_safetensors(file, backbone)
    is_of_cabrnet = file.name in (cabrnet.ARCHITECTURE, "model_state.pth")
    if is_of_cabrnet and file.with_name(cabrnet.ARCHITECTURE).is_file():
        return cabrnet.load(file.parent)
    return originals.convert(read_pickle(file), file)


def _read_safetensors(file: Path, network: nn.Module | None) -> CaseBasedModel:
    header, tensors = checkpoint.read(file)
    options = header["backbone"]
    if network is not None:
        options["network"] = network
    if options["network"] is None:
        raise ModelError(
            f"{file} was built on a module whose code it cannot hold. Pass such a module: "
            "load_checkpoint(path, backbone=module)."
        )
    if options["preprocessing"]:
        options["preprocessing"] = Preprocessing(**options["preprocessing"])
    backbone = Backbone(**options, pretrained=False)
    model = build_model(header["model"], backbone, **header["settings"])
    settings = header["similarity"]
    if settings["type"] != type(model.similarity).__name__:
        model.similarity = SIMILARITIES[settings["type"]](model.similarity.prototypes.detach())
    for name in ("activation", "epsilon", "rounding"):
        setattr(model.similarity, name, settings[name])
    checkpoint.restore(model, header, tensors)
    return model


def _require_consistent(model: CaseBasedModel) -> None:
    with torch.no_grad():
        shape = model.judge(torch.zeros(1, model.channels, 1, 1))[0].shape
    if shape != (1, model.n_classes) or len(model.members) != model.n_prototypes:
        raise ValueError("its prototypes, head and classes do not agree")
