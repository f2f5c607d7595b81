"""The option `--method`: interpretation methods by name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import nn

from pcx import interpretation
from pcx.casebased.inspection.localise import LOCALISATIONS
from pcx.cli import options
from pcx.data.classes import Classes
from pcx.errors import PCXError
from pcx.interpretation.attribution import KINDS
from pcx.model.concept_model import ConceptModel

_MAKERS: dict[str, Callable[..., interpretation.Method]] = {
    "pcx": interpretation.Concepts,
    "vebi": lambda model, layer, classes: interpretation.VEBI(model, classes=classes),
    "topics": interpretation.Topics,
    "particul": interpretation.Particul,
    **{kind: partial(interpretation.Attribution, kind=kind) for kind in KINDS},
}


def open_methods(
    names: list[str],
    model: nn.Module | ConceptModel | None,
    layer: str | None,
    classes: Classes,
    device: str | None,
) -> dict[str, interpretation.Method]:
    """Open the method that each value of `--method` names.

    A method's name explains `model`. `CHECKPOINT` or `CHECKPOINT:LOCALISATION` explains itself.
    """
    methods = {}
    for text in names:
        path, _, localisation = text.rpartition(":")
        if localisation not in LOCALISATIONS or not path:
            path, localisation = text, "upsampling"
        name = text.lower().replace("-", "").replace("integratedg", "integrated_g")
        if name in _MAKERS:
            if model is None:
                raise PCXError(f"--method {text} explains a model. Name it with --model.")
            methods[text] = _MAKERS[name](model, layer=layer, classes=classes)
        elif Path(path).exists():
            case_based = options.open_checkpoint(Path(path), None, device)
            methods[text] = interpretation.Patches(case_based, localisation)
        else:
            raise PCXError(
                f"--method takes a checkpoint or one of {', '.join(_MAKERS)}, not {text!r}."
            )
    return methods
