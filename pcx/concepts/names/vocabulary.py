"""The words that a factor may be called by."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml
from sklearn.preprocessing import normalize

from pcx.concepts.names.encoders import Encoder

_TEMPLATES = ("a photo of a {}.", "a close-up of {}.")
_TEXTS_AT_ONCE = 128


def built_in_words() -> dict[str, str]:
    """Give each word's kind: people, scene, artifact, part, material, colour or thing."""
    lists = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text("utf-8"))
    return {word.strip(): kind for kind, words in lists.items() for word in words.split(",")}


def embed_words(encoder: Encoder, words: Sequence[str]) -> np.ndarray:
    """Embed each word as the mean over a few sentences about it, with unit length."""
    texts = [template.format(word) for word in words for template in _TEMPLATES]
    order = np.argsort([len(text) for text in texts], kind="stable")  # little padding
    batches = np.split(order, range(_TEXTS_AT_ONCE, len(order), _TEXTS_AT_ONCE))
    embedded = np.vstack([encoder.embed_texts([texts[i] for i in batch]) for batch in batches])
    embedded = normalize(embedded[np.argsort(order)].astype(np.float32))
    return normalize(embedded.reshape(len(words), len(_TEMPLATES), -1).mean(1))
