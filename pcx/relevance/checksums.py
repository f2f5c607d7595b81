"""Checksums of whole tensors, computed on the device where they are."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import xxhash
from torch import Tensor
from torch.nn import functional

_PIECE = 2**22  # values that a device sums at once
_ROW = 1021  # a prime, so that rows do not line up with a weight's axes


def checksum(tensors: Iterable[Tensor]) -> int:
    """Compute a number that changes with any value. It holds for one device and one process."""
    digest = xxhash.xxh3_64()
    on_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            continue
        bits = _bits(tensor)
        if bits.is_cpu:
            digest.update(bits.numpy().data)
        else:
            on_device[bits.device] += bits.split(_PIECE)
    for pieces in on_device.values():
        sums = torch.cat([_sums(group) for group in _groups(pieces)])
        digest.update(sums.cpu().numpy().data)
    return digest.intdigest()


def _bits(tensor: Tensor) -> Tensor:
    """Read a tensor as flat integers, with no copy if it is dense in memory."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    flat = tensor.contiguous().resolve_conj().as_strided((tensor.numel(),), (1,))
    return flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))


def _groups(pieces: list[Tensor]) -> Iterable[list[Tensor]]:
    """Gather small pieces, because on a GPU each operation costs more than its values do."""
    group: list[Tensor] = []
    size = 0
    for piece in pieces:
        if group and size + len(piece) > _PIECE:
            yield group
            group, size = [], 0
        group.append(piece)
        size += len(piece)
    yield group


def _sums(group: list[Tensor]) -> Tensor:
    """Sum exactly by rows and by columns, which also shows values that have only moved."""
    flat = torch.cat(group)
    table = functional.pad(flat, (0, -len(flat) % _ROW)).view(-1, _ROW)
    return torch.cat([table.sum(0), table.sum(1)])
