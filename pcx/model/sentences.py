"""The encoders of sentence-transformers that average their tokens."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional


class SentenceEncoder(nn.Module):
    """Embeds a text as the mean of its tokens' last states."""

    def __init__(self, text_model: nn.Module, is_normalised: bool) -> None:
        super().__init__()
        self.text_model, self.is_normalised = text_model, is_normalised

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        output = self.text_model(input_ids=input_ids, attention_mask=attention_mask, **types)
        mask = attention_mask[..., None].to(output.last_hidden_state.dtype)
        mean = (output.last_hidden_state * mask).sum(1) / mask.sum(1).clamp(min=1)
        return functional.normalize(mean) if self.is_normalised else mean


def mean_pooling_of(name: str) -> tuple[bool, int | None] | None:
    """Read whether a repository normalises its mean, and its limit of tokens.

    None means that it is no sentence encoder, or has any other step.
    """
    steps = _read(name, "modules.json") or []
    kinds = [step["type"].rpartition(".")[2] for step in steps]
    if kinds[:2] != ["Transformer", "Pooling"] or kinds[2:] not in ([], ["Normalize"]):
        return None
    pooling = _read(name, f"{steps[1]['path']}/config.json") or {}
    modes = [
        on if key == "pooling_mode" else key for key, on in pooling.items() if "mode" in key and on
    ]
    settings = _read(name, "sentence_bert_config.json") or {}
    if modes not in (["pooling_mode_mean_tokens"], ["mean"]) or settings.get("do_lower_case"):
        return None
    return "Normalize" in kinds, settings.get("max_seq_length")


def _read(name: str, file: str) -> Any:
    from transformers.utils import cached_file

    try:
        path = cached_file(name, file)
    except OSError:
        return None
    return path and json.loads(Path(path).read_text("utf-8"))
