"""`describe` and `search`: one pass of an encoder over the samples behind the factors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.preprocessing import normalize

from pcx.concepts.factors.factors import Factors
from pcx.concepts.names.choice import ClassWord, name_factors, name_group, plain_word
from pcx.concepts.names.encoders import DEFAULT_ENCODER, Encoder, load_encoder
from pcx.concepts.names.patches import view_of
from pcx.concepts.names.vocabulary import Vocabulary, as_words, embed_words
from pcx.data.images import SUFFIXES, read_image
from pcx.errors import DataError, ModelError
from pcx.run.members import group_key
from pcx.support.progress import progress_bar

Findings = Callable[[], pd.DataFrame]  # the audit, which is made only if it is needed
_PICTURES_AT_ONCE = 16
_FINDINGS, _SAMPLES_OF_A_FINDING = 20, 10


class Names:
    """Keeps its results in the run: by class in `fit.factors`, and the rest in `fit.naming`."""

    def __init__(self, factors: Factors) -> None:
        self._factors, self._fit, self._store = factors, factors.fit, factors.store
        self._encoders: dict[str, Encoder] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_encoders": {}}

    def describe(self, given: str | Encoder | None, words: Sequence[str], audit: Findings) -> None:
        """Name all factors, and the gravest findings."""
        words = [words] if isinstance(words, str) else list(words)
        if not all(isinstance(word, str) and word.strip() for word in words):
            raise DataError(f"words must be a list of phrases, not {words!r:.80}.")
        self._require_images()
        given = DEFAULT_ENCODER if given is None else given
        title, encoder = _title(given), self._encoder(given)
        labels, findings = self._factors.fit_all(), audit().head(_FINDINGS)
        vocabulary = Vocabulary.of(encoder, words)
        class_words = [as_words(self._store.classes.names[label]) for label in labels]
        embedded = normalize(embed_words(encoder, class_words) - vocabulary.centre)
        own = dict(zip(labels, map(ClassWord, class_words, embedded, strict=True), strict=True))
        views, finding_names = {}, {}
        for label in progress_bar("Naming", self._factors.model.progress, labels):
            rows = self._factors.rows(label)
            patches = self._patches(encoder, rows)
            views[label] = view_of(self._factors.of(label), patches, vocabulary, own[label])
            for samples in findings.loc[findings["label"] == label, "samples"]:
                others = patches[~np.isin(self._store.indices[rows], samples)]
                members = self._store.indices.searchsorted(samples[:_SAMPLES_OF_A_FINDING])
                groups = self._patches(encoder, members), others
                inside, outside = (_word_scores(each, vocabulary) for each in groups)
                finding_names[group_key(label, samples)] = name_group(inside, outside, vocabulary)

        centre = np.mean([view.mean_patch for view in views.values()], axis=0)
        for label, view in views.items():
            factors, embeddings = self._factors.of(label), _unit(view.embeddings - centre)
            shares = factors.of_class(self._factors.members(label))[:-1]
            plain = plain_word(embeddings[0], shares, vocabulary, own[label])
            context = view.context_shares[vocabulary.kinds[plain]]
            names, is_context = name_factors(embeddings, context, plain, vocabulary, own[label])
            factors = replace(factors, names=names, named_by=title, embeddings=embeddings[0])
            if not self._store.has("samples/box"):  # a box itself says what its context is
                factors = replace(factors, is_context=is_context, context_shares=context)
            self._fit.factors[label] = factors
        self._fit.naming = {
            "encoder": title,
            "words": words,
            "patch_centre": centre,
            "word_centre": vocabulary.centre,
            "findings": finding_names,
        }

    def search(self, query: Any, given: str | Encoder | None, audit: Findings) -> pd.DataFrame:
        """Rank all factors by their cosine to some words, or to a picture."""
        if not (
            isinstance(query, Path | Image.Image) or (isinstance(query, str) and query.strip())
        ):
            raise DataError(f"Search for words, a PIL image or a Path, not for {query!r:.60}.")
        if isinstance(query, str) and Path(query).suffix.lower() in SUFFIXES:
            query = Path(query)
        labels, kept = list(self._fit.prototypes.mixtures_), self._fit.factors
        asked = given or self._fit.naming.get("encoder", DEFAULT_ENCODER)
        if not self.are_from(asked):
            self.describe(asked, self._fit.naming.get("words", ()), audit)
        encoder = self._encoder(asked)
        if isinstance(query, str):
            target = embed_words(encoder, [query]) - self._fit.naming["word_centre"]
        else:
            image = read_image(query) if isinstance(query, Path) else query
            patches = _unit(encoder.embed_patches([np.asarray(image.convert("RGB")) / 255]))
            target = patches.mean((1, 2)) - self._fit.naming["patch_centre"]
        tables = [
            self._factors.table(label)[["factor", "name", "share"]].assign(
                label=label,
                class_name=self._store.classes.names[label],
                score=kept[label].embeddings @ normalize(target)[0],
            )
            for label in labels
        ]
        for table in tables:
            table.attrs = {}
        columns = ["label", "class_name", "factor", "score", "name", "share"]
        return pd.concat(tables)[columns].sort_values("score", ascending=False, ignore_index=True)

    def are_from(self, encoder: str | Encoder | None) -> bool:
        """Whether every class has names from this encoder; with None, from any."""
        title, kept = self._fit.naming.get("encoder"), self._fit.factors
        if title is None or (encoder is not None and _title(encoder) != title):
            return False
        return all(c in kept and kept[c].named_by == title for c in self._fit.prototypes.mixtures_)

    def _require_images(self) -> None:
        training = self._factors.training
        inputs = training.source.example()
        if not (training.can_draw(inputs) and getattr(training.picture(inputs), "ndim", 0) == 3):
            raise DataError(
                "An encoder can only name the factors of images. Give your own names with "
                "name_factor."
            )

    def _encoder(self, given: str | Encoder) -> Encoder:
        if isinstance(given, Encoder):
            self._encoders[_title(given)] = given
        elif not isinstance(given, str):
            raise ModelError(
                "encoder= takes a hub name, or an object with the methods embed_patches and "
                f"embed_texts, not {type(given).__name__}."
            )
        elif given not in self._encoders:
            if given.startswith("your "):
                raise ModelError(f"The run was described with {given}. Pass it as encoder=.")
            self._encoders[given] = load_encoder(given, self._device())
        return self._encoders[_title(given)]

    def _device(self) -> Any:
        model = self._factors.model
        weights = next(iter(getattr(model.model, "parameters", list)()), None)
        return model.device or getattr(weights, "device", "cpu")

    def _patches(self, encoder: Encoder, rows: np.ndarray) -> np.ndarray:
        """Embed the patches of stored rows, as (rows, *grid, width) of unit length."""
        batches = np.split(rows, range(_PICTURES_AT_ONCE, len(rows), _PICTURES_AT_ONCE))
        pictures = (list(map(np.asarray, self._factors.training.pictures(x))) for x in batches)
        patches = np.concatenate([encoder.embed_patches(each) for each in pictures])
        if patches.ndim != 4:
            raise ModelError(
                f"embed_patches must give (pictures, rows, columns, width), not {patches.shape}."
            )
        return _unit(patches)


def _title(encoder: str | Encoder) -> str:
    """What an encoder's names are credited to."""
    return encoder if isinstance(encoder, str) else f"your {type(encoder).__name__}"


def _unit(embeddings: np.ndarray) -> np.ndarray:
    return embeddings / np.linalg.norm(embeddings, axis=-1, keepdims=True).clip(1e-12)


def _word_scores(patches: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    """Each picture's best patch for each word."""
    return (patches @ vocabulary.embeddings.T).max((1, 2))
