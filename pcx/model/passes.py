"""Working through batches with what memory the device has."""

import gc
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from pcx.data.batches import Batch
from pcx.errors import DataError
from pcx.relevance.order import ReorderedBatchError
from pcx.support.devices import is_out_of_memory

T = TypeVar("T")


class BatchLimit:
    """After the device has run out of memory, this and all later batches are done in pieces.

    A batch that the model reorders is done one sample at a time.
    """

    def __init__(self) -> None:
        self._largest = sys.maxsize

    def pieces(self, batch: Batch, work: Callable[[Batch], T]) -> Iterator[tuple[slice, T]]:
        """The result of `work` for each piece of the batch, with the piece's rows."""
        start, count = 0, len(batch.indices)
        piece = count
        while start < count:
            size = min(count - start, piece, self._largest)
            rows = slice(start, start + size)
            try:
                result = work(batch if size == count else batch.rows(rows))
            except ReorderedBatchError:
                piece = 1
                continue
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise DataError(
                        "The device has too little memory for one sample. Use smaller inputs, a "
                        "later layer, precision='bfloat16' or device='cpu'."
                    ) from error
                self._largest = size // 2
            else:
                start += size
                yield rows, result
                continue
            gc.collect()  # only now has the error let go of the failed pass
            torch.cuda.empty_cache()
