"""The words that a factor may be called by."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import yaml
from sklearn.preprocessing import normalize

from pcx.concepts.names.encoders import Encoder

ANY_KIND = "surface"
_TEMPLATES = ("a photo of a {}.", "a close-up of {}.")
_TEXTS_AT_ONCE = 128


@dataclass(frozen=True)
class Vocabulary:
    """Embedded words. What all words share has been taken off."""

    names: list[str]  # what each word is shown as
    kinds: np.ndarray  # such as "animal" or "scene"
    is_part: np.ndarray
    embeddings: np.ndarray  # (words, width), of unit length
    centre: np.ndarray

    @classmethod
    def of(cls, encoder: Encoder, extra: Sequence[str] = ()) -> Self:
        """Embed pcx's words, and the user's. Those may name the class's object, or its context."""
        lists = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text("utf-8"))
        entries = [
            (word, entry.strip().split("/")[0], kind, role == "parts")
            for kind, roles in lists.items()
            for role, text in roles.items()
            for entry in text.split(",")
            for word in entry.strip().split("/")
        ]
        words, names, kinds, is_part = zip(
            *entries, *((x, x, ANY_KIND, True) for x in extra), strict=True
        )
        embeddings = embed_words(encoder, words)
        centre = embeddings[: len(entries)].mean(0)
        return cls(
            list(names), np.array(kinds), np.array(is_part), normalize(embeddings - centre), centre
        )

    @property
    def kinds_of_things(self) -> list[str]:
        return list(dict.fromkeys(self.kinds[~self.is_part].tolist()))


def as_words(class_name: str) -> str:
    """Turn a folder's name, such as "001.Black_footed_Albatross", into words. Ids give ""."""
    words = re.split(r"[\W_]+", class_name)
    kept = [word for word in words if word.isalpha() and word.lower() not in ("class", "label")]
    return " ".join(kept) if len("".join(kept)) > 1 else ""


def embed_words(encoder: Encoder, words: Sequence[str]) -> np.ndarray:
    """Embed each word as the mean over a few sentences about it, with unit length."""
    texts = [template.format(word) for word in words for template in _TEMPLATES]
    order = np.argsort([len(text) for text in texts], kind="stable")  # little padding
    batches = np.split(order, range(_TEXTS_AT_ONCE, len(order), _TEXTS_AT_ONCE))
    embedded = np.vstack([encoder.embed_texts([texts[i] for i in batch]) for batch in batches])
    embedded = normalize(embedded[np.argsort(order)].astype(np.float32))
    return normalize(embedded.reshape(len(words), len(_TEMPLATES), -1).mean(1))
