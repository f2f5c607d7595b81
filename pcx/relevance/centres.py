"""A head for a model that has none: each class is a direction among its embeddings."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pcx.errors import ModelError
from pcx.relevance.signature import parts_of, select_logits

_EMBEDDINGS = ("image_embeds", "pooler_output")  # as transformers names them, the best first


@dataclass(frozen=True, eq=False)
class Centres:
    """Turns an embedding `z` into the logits `linear(normalize(z), weight, bias)`."""

    weight: Tensor  # (classes, width)
    bias: Tensor  # (classes,)

    def __post_init__(self) -> None:
        if self.weight.ndim != 2 or self.bias.shape != self.weight.shape[:1]:
            raise ModelError(
                "Centres need a weight (classes, width) and a bias (classes,), not "
                f"{tuple(self.weight.shape)} and {tuple(self.bias.shape)}."
            )

    def placed(self, device: torch.device, dtype: torch.dtype) -> "Centres":
        """A copy as parameters, by which a composite knows its layers."""
        with torch.inference_mode(False):
            copies = (x.detach().to(device, dtype, copy=True) for x in (self.weight, self.bias))
            return Centres(*(nn.Parameter(x, requires_grad=False) for x in copies))

    def logits(self, embeddings: Tensor) -> Tensor:
        embeddings = embeddings.reshape(len(embeddings), -1)
        if embeddings.shape[1] != self.weight.shape[1]:
            raise ModelError(
                f"The model's embeddings have {embeddings.shape[1]} values, but the centres have "
                f"{self.weight.shape[1]}. Use the model that the centres were made with."
            )
        return nn.functional.linear(nn.functional.normalize(embeddings), self.weight, self.bias)


def select_embeddings(output: Any, key: int | str | None, samples: int) -> tuple[int | str, Tensor]:
    """Find the part of the output that holds the embeddings. Return its key and them."""
    if key is None:
        key = next((name for name in _EMBEDDINGS if name in parts_of(output)), None)
    return select_logits(output, key, samples)
