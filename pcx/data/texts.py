"""Strings as data, in the forms in which users hold them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

from pcx.data.adapters import feature_names
from pcx.data.batches import LABEL_KEYS, Batch
from pcx.data.checksums import content_checksums
from pcx.data.labels import as_array, given_labels
from pcx.data.lists import text_list
from pcx.data.samplers import drawable_indices
from pcx.data.sources import Indexed
from pcx.data.tokens import Tokenizer
from pcx.errors import DataError

_TEXT_KEYS = ("text", "sentence")
_TOKENS_AT_ONCE = {"cpu": 1_000, "other": 16_000}


class Texts(Indexed):
    """Strings, which are tokenised batch by batch."""

    is_random = False
    _draws = False

    def __init__(
        self,
        texts: Sequence[str],
        labels: Any,
        tokenizer: Tokenizer,
        indices: np.ndarray | None = None,
    ) -> None:
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise DataError(f"Text {index} is {text!r:.40}, not a string. Remove or fill it.")
        self.tokenizer = tokenizer
        self._labels = None if labels is None else as_array(labels)
        if self._labels is not None and self._labels.shape[:1] != (len(texts),):
            raise DataError(f"There are {len(texts)} texts, but {len(self._labels)} labels.")
        super().__init__([str(text) for text in texts], indices)

    def some_labels(self, count: int) -> np.ndarray | None:
        return None if self._labels is None else self._labels[self.spread(count)]

    def labels(self) -> Iterator[np.ndarray]:
        if self._labels is not None:
            yield given_labels(Batch({}, self._labels[self.indices], self.indices))

    def _read(self, dataset: Any, indices: np.ndarray) -> list[Batch]:
        groups = [indices] if self.tokenizer.can_pad else np.split(indices, len(indices))
        return [
            Batch(
                self.tokenizer([dataset[index] for index in group]),
                None if self._labels is None else self._labels[group],
                group,
            )
            for group in groups
        ]

    def groups(self, indices: np.ndarray, device: torch.device) -> list[np.ndarray]:
        """Split `indices` so that no batch, padded to its longest text, has too many tokens."""
        budget = _TOKENS_AT_ONCE.get(device.type, _TOKENS_AT_ONCE["other"])
        starts, longest = [0], 0
        for place, index in enumerate(indices):
            tokens = min(2 + len(self.dataset[index].encode()) // 4, self.tokenizer.longest)
            longest = max(longest, tokens)
            if place > starts[-1] and (place + 1 - starts[-1]) * longest > budget:
                starts.append(place)
                longest = tokens
        return np.split(indices, starts[1:]) if len(indices) else []

    def checksums(self, batch: Batch) -> np.ndarray:
        """The tokens would depend on how a batch is padded."""
        texts = (self.dataset[index].encode() for index in batch.indices)
        return content_checksums(texts, batch.indices, batch.labels)


def open_texts(data: Any, tokenizer: Tokenizer) -> Texts | None:
    """Open data that holds strings, or give None. A string is a text, and never a path."""
    indices = None
    if isinstance(data, DataLoader) and hasattr(data.dataset, "__len__"):
        if data.collate_fn is not torch.utils.data.default_collate:
            return None  # it may tokenise in its own way
        data, indices = data.dataset, drawable_indices(data)
    found = _texts_and_labels(data)
    if found is None:
        return None
    source = Texts(*found, tokenizer, indices)
    source.class_names = feature_names(data)
    return source


def _texts_and_labels(data: Any) -> tuple[list[Any], Any] | None:
    if isinstance(data, list) and data and all(isinstance(each, Path) for each in data):
        if len(data) > 1:
            return [text for path in data for text in text_list(path)[0]], None
        data = data[0]
    if isinstance(data, str | Path):
        return text_list(data) if isinstance(data, Path) else ([data], None)
    if isinstance(data, pd.DataFrame):
        data = {name: data[name].tolist() for name in data}
    if isinstance(data, Mapping):
        is_row = any(isinstance(value, str) for value in data.values())
        return _of_columns({key: [value] for key, value in data.items()} if is_row else data)
    if isinstance(data, pd.Series):
        data = data.tolist()
    if not (hasattr(data, "__getitem__") and hasattr(data, "__len__") and len(data)):
        return None
    first = data[0]
    if isinstance(data, tuple) and len(data) == 2 and _are_strings(first):
        return list(first), data[1]
    rows = (data[index] for index in range(len(data)))
    if isinstance(first, str):
        return list(rows), None
    if isinstance(first, tuple | list) and len(first) == 2 and isinstance(first[0], str):
        texts, labels = zip(*rows, strict=True)
        return list(texts), list(labels)
    if isinstance(first, Mapping) and _of_columns({key: [x] for key, x in first.items()}):
        table = list(rows)
        return _of_columns({key: [row[key] for row in table] for key in first})
    return None


def _of_columns(columns: Mapping[str, Any]) -> tuple[list[Any], Any] | None:
    strings = [key for key, values in columns.items() if _are_strings(values)]
    strings = [key for key in strings if key not in LABEL_KEYS]
    if not strings or "input_ids" in columns:
        return None
    named = [key for key in strings if str(key).lower() in _TEXT_KEYS] or strings
    if len(named) > 1:
        raise DataError(
            f"The columns {named} all hold text. Call the model's input 'text'; for pairs of "
            "sentences, pass the tokenizer's tensors."
        )
    labels = next((columns[key] for key in LABEL_KEYS if key in columns), None)
    return list(columns[named[0]]), labels


def _are_strings(values: Any) -> bool:
    is_column = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    return is_column and getattr(values, "ndim", 1) == 1 and isinstance(next(iter(values), 0), str)
