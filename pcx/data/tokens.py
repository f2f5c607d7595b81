"""Text as tokens, and tokens as words to look at."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from pcx.errors import DataError

_LONGEST = 512  # tokens, where the tokenizer names no limit
_NO_LIMIT = 1_000_000  # Hugging Face's stands for none from here on


@dataclass(frozen=True, eq=False)
class Passage:
    """A text, with a piece for each token. Special tokens are empty, and padding is None."""

    pieces: list[str | None]
    weights: np.ndarray | None = None  # of each piece, for highlighting

    def __str__(self) -> str:
        return "".join(piece or "" for piece in self.pieces).strip()

    def padded(self, values: np.ndarray) -> np.ndarray:
        """Spread values over the tokens that are no padding. Any further values are dropped."""
        real = np.flatnonzero([piece is not None for piece in self.pieces])[: len(values)]
        heatmap = np.zeros(len(self.pieces))
        heatmap[real] = values[: len(real)]
        return heatmap

    def with_heatmap(self, heatmap: np.ndarray) -> Self:
        """Give each token, padding included, a value."""
        return replace(self, weights=np.asarray(heatmap, float))

    def words(self) -> list[tuple[str, float]]:
        """Each word with the space before it, and the largest weight among its tokens."""
        weights = np.zeros(len(self.pieces)) if self.weights is None else self.weights
        words: list[tuple[str, float]] = []
        for piece, weight in zip(self.pieces, weights.tolist(), strict=True):
            if piece and words and _continues(words[-1][0], piece):
                start, earlier = words.pop()
                words.append((start + piece, max(earlier, weight, key=abs)))
            elif piece:
                words.append((piece, weight))
        return words

    def strongest_word(self) -> tuple[str, float]:
        word, weight = max(self.words() or [("", 0.0)], key=lambda x: x[1])
        return word.strip(), weight


def _continues(word: str, piece: str) -> bool:
    """Scripts without spaces, which have no letter case either, keep their tokens apart."""
    return all(sign.isdigit() or sign.lower() != sign.upper() for sign in (word[-1], piece[0]))


class Tokenizer:
    """A Hugging Face tokenizer, as the preprocessing of text."""

    __slots__ = ("tokenizer",)

    def __init__(self, tokenizer: Any) -> None:
        if not is_tokenizer(tokenizer):
            raise DataError(
                f"tokenizer= takes a Hugging Face tokenizer, not {type(tokenizer).__name__}. With "
                "another one, pass its tensors as the data."
            )
        self.tokenizer = tokenizer

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a model may carry it, and its copies need none of their own

    @property
    def can_pad(self) -> bool:
        return self.tokenizer.pad_token is not None

    @property
    def longest(self) -> int:
        limit = self.tokenizer.model_max_length
        return limit if limit < _NO_LIMIT else _LONGEST

    def __call__(self, texts: list[str]) -> dict[str, Tensor]:
        """Make one batch. A model's positions count from the left, so padding is on the right."""
        tokens = self.tokenizer(
            texts,
            padding=self.can_pad,
            padding_side="right",
            truncation=True,
            max_length=self.longest,
            return_tensors="pt",
        )
        if tokens["input_ids"].shape[1] >= self.longest:
            warnings.warn(f"Texts are cut after {self.longest} tokens.", stacklevel=1)
        if not tokens["input_ids"].numel():
            raise DataError("A text is empty, and has no tokens. Remove it.")
        return dict(tokens)

    def passage(self, ids: Tensor) -> Passage:
        """Turn one sample's tokens back into text, with the spaces that decoding would give."""
        tokenizer = self.tokenizer
        hidden = set(tokenizer.all_special_tokens) - {tokenizer.unk_token}
        pieces: list[str | None] = []
        before: list[str] = []  # the tokens of the last piece
        waiting: list[str] = []  # those of a character that is not complete yet
        for token in tokenizer.convert_ids_to_tokens(ids.tolist()):
            if token in hidden:
                pieces.append(None if token == tokenizer.pad_token else "")
                continue
            waiting.append(token)
            known = tokenizer.convert_tokens_to_string(before) if before else ""
            piece = tokenizer.convert_tokens_to_string(before + waiting)[len(known) :]
            if piece.endswith("\N{REPLACEMENT CHARACTER}") and len(waiting) < 4:
                pieces.append("")
            else:
                pieces.append(piece)
                before, waiting = waiting, []
        return Passage(pieces)


def is_tokenizer(value: object) -> bool:
    return hasattr(value, "convert_ids_to_tokens")
