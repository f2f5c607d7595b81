"""Classes from their names, for the image tower of a model like CLIP."""

import importlib.util
from collections import Counter
from collections.abc import Sequence
from itertools import batched

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcx.errors import DataError, ModelError
from pcx.model.hub import first_line
from pcx.model.towers import OpenClipTowers, Towers, TransformersTowers

_PROMPT = "a photo of a {}."
_TEXTS_AT_ONCE = 64


def can_read_text(model: nn.Module) -> bool:
    """Say whether `load_model` knows a text tower for this model. Nothing is loaded."""
    return isinstance(getattr(model, "text_tower", None), tuple)


def text_centres(model: nn.Module, names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Give `weight` and `bias` of the zero-shot logits `linear(normalize(embedding), ...)`.

    What all classes share is taken off. That leaves the softmax as it is, and keeps whatever makes
    an image "a photo" out of the explanations.
    """
    prompts = _prompts(names)
    towers = _towers_of(model)
    with torch.no_grad():
        parts = [
            towers.embed_texts(list(some))
            for some in batched(prompts, _TEXTS_AT_ONCE, strict=False)
        ]
        weight = towers.model.logit_scale.exp() * functional.normalize(torch.cat(parts).float())
    return weight - weight.mean(0), torch.zeros(len(weight))


def _prompts(names: Sequence[str]) -> list[str]:
    given = [names] if isinstance(names, str) else names
    phrases = [" ".join(str(name).replace("_", " ").split()) for name in given]
    if len(phrases) < 2 or not all(phrases):
        raise DataError(
            f"Zero-shot classes need at least two names, none of them empty, not {names!r}. To "
            'look for one thing, name what else there is, as in ["dog", "landscape"].'
        )
    phrase, times = Counter(map(str.lower, phrases)).most_common(1)[0]
    if times > 1:
        raise DataError(f"{times} classes are named {phrase!r}. Give each its own description.")
    return [_PROMPT.format(phrase) for phrase in phrases]


def _towers_of(model: nn.Module) -> Towers:
    if not can_read_text(model):
        raise ModelError(
            "pcx knows no text tower for this model. Load a CLIP or SigLIP by its name, such as "
            "timm/vit_base_patch32_clip_224.openai, with no weights file. Or give labelled samples."
        )
    library, name = vars(model)["text_tower"]
    if importlib.util.find_spec(library) is None:
        package = "open_clip_torch" if library == "open_clip" else library
        raise ModelError(f"Reading class names needs the package {package}. Install it with pip.")
    try:
        return OpenClipTowers(name) if library == "open_clip" else TransformersTowers(name)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise ModelError(f"Cannot load the text tower of {name}: {first_line(error)}") from error
