"""Copying the next batch to a GPU while it works on this one."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor

from pcx.data.batches import Batch, map_tensors


def sent_ahead(batches: Iterable[Batch], device: torch.device) -> Iterator[tuple[Batch, Batch]]:
    """Each batch as it was loaded, and with its inputs on a CUDA device."""
    if device.type != "cuda":
        yield from ((batch, batch) for batch in batches)
        return
    copying, working = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def send(x: Tensor) -> Tensor:
        if x.is_cpu:
            with torch.cuda.stream(copying):
                x = (x if x.is_pinned() else x.contiguous().pin_memory()).to(
                    device, non_blocking=True
                )
            x.record_stream(working)
        return x

    def start(batch: Batch) -> Any:
        return batch, batch._replace(inputs=map_tensors(batch.inputs, send)), copying.record_event()

    started: Any = chain(map(start, batches), [None])
    for (loaded, sent, arrived), _ in pairwise(started):
        working.wait_event(arrived)
        yield loaded, sent
