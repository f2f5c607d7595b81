"""Copying the next batch to a GPU while it works on this one."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from pcx.data.batches import Batch, map_tensors


def sent_ahead(batches: Iterable[Batch], device: torch.device) -> Iterator[tuple[Batch, Batch]]:
    """Yield each batch as it was loaded, together with a copy whose inputs are on a CUDA device."""
    if device.type != "cuda":
        yield from ((batch, batch) for batch in batches)
        return
    copying = torch.cuda.Stream(device)
    working = torch.cuda.current_stream(device)

    def send(x: Tensor) -> Tensor:
        if x.is_cpu:
            with torch.cuda.stream(copying):
                pinned = x if x.is_pinned() else x.contiguous().pin_memory()
                x = pinned.to(device, non_blocking=True)
            x.record_stream(working)
        return x

    def start(batch: Batch) -> tuple[Batch, Batch, torch.cuda.Event]:
        sent = batch._replace(inputs=map_tensors(batch.inputs, send))
        return batch, sent, copying.record_event()

    started = map(start, batches)
    upcoming = next(started, None)
    while upcoming is not None:
        loaded, sent, arrived = upcoming
        upcoming = next(started, None)  # it is copied while the caller works on this one
        working.wait_event(arrived)
        yield loaded, sent
