"""The interface of both backends, and the local one."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from threadpoolctl import threadpool_limits


class Pool:
    """Workers that are threads, since the numerical libraries release the interpreter's lock."""

    is_local = True

    def map(
        self, function: Callable[[Any], Any], items: Iterable[Any], on_gpus: bool = False
    ) -> Generator[Any]:
        """Yield the results in order. Items are taken only a little ahead, so they may be large.

        Close the iterator, or the process may be left with one thread.
        """
        workers = max(1, min(torch.get_num_threads(), os.cpu_count() or 1))
        with one_thread_each(), ThreadPoolExecutor(workers, initializer=_limit_openmp) as threads:
            started = (threads.submit(function, item).result for item in items)
            yield from in_order(started, ahead=workers + 1)


def in_order(started: Iterator[Callable[[], Any]], ahead: int) -> Iterator[Any]:
    """Yield the results of jobs in order, with at most `ahead` of them begun.

    Taking an item of `started` begins a job, and calling the item waits for its result.
    """
    waiting: deque[Callable[[], Any]] = deque()
    for job in started:
        waiting.append(job)
        if len(waiting) >= ahead:
            result = waiting.popleft()
            yield result()
    while waiting:
        result = waiting.popleft()
        yield result()


@contextmanager
def one_thread_each() -> Iterator[None]:
    """Give each job one thread, so that the number of cores changes no rounding."""
    before = torch.get_num_threads()
    with threadpool_limits(1):
        try:
            torch.set_num_threads(1)
            yield
        finally:
            torch.set_num_threads(before)


def _limit_openmp() -> None:
    torch.set_num_threads(1)
    threadpool_limits(1, "openmp")  # each thread has its own setting
