"""Copy-on-write for the tensors that autograd saves, so that any in-place code can be explained."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from pcx.relevance.redirect import detached


class SavedTensors:
    def __init__(self) -> None:
        self._boxes: dict[int, list[list[Any]]] = defaultdict(list)

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def protect(self, tensor: Tensor) -> None:
        """Copy what autograd has saved of `tensor`, which is about to be overwritten."""
        for box in self._boxes.pop(tensor.untyped_storage().data_ptr(), ()):
            box[:] = box[0].clone(), None

    def release(self) -> None:
        self._boxes.clear()

    def _pack(self, tensor: Tensor) -> list[Any]:
        box = [detached(tensor), tensor._version]
        self._boxes[tensor.untyped_storage().data_ptr()].append(box)
        return box


def _unpack(box: list[Any]) -> Tensor:
    tensor, version = box
    if version is not None and tensor._version != version:
        raise RuntimeError("The model overwrote a tensor that relevance depends on.")
    return tensor
