"""The Ray backend."""

import importlib.util
import logging
import os
import signal
import sys
import threading
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from pcx.errors import PCXError
from pcx.support.pool import Pool, in_order

_RETRIES = 5
_SECONDS_FOR_A_GPU_NODE = 600
_RECEIVED: dict[str, Callable[[Any], Any]] = {}  # in a worker: the function that it is running


@contextmanager
def open_pool(backend: str, address: str | None) -> Iterator[Pool]:
    """Open a backend's workers. A Ray that is running already is used, and left running."""
    if backend not in ("local", "ray") or (address and backend != "ray"):
        raise PCXError(f"backend is 'local', or 'ray' with or without an address; not {backend!r}.")
    if backend == "local":
        yield Pool()
        return
    if importlib.util.find_spec("ray") is None:
        raise PCXError('backend="ray" needs Ray. In a clone of pcx: pip install ".[ray]"')
    import ray

    with ExitStack() as stack:
        can_grow = True
        if not ray.is_initialized():
            options: dict[str, Any] = {"address": address}
            if address in (None, "local"):
                stack.enter_context(loopback_only())
                options = {"address": "local", "include_dashboard": False}
                can_grow = False
            try:
                with _kept_sigterm_handler():
                    ray.init(**options, logging_level=logging.ERROR, log_to_driver=False)
            except (OSError, ValueError) as error:
                raise PCXError(
                    f"Cannot start or reach Ray ({error}). Check the address."
                ) from error
            stack.callback(ray.shutdown)
        yield RayPool(can_grow)


@contextmanager
def _kept_sigterm_handler() -> Iterator[None]:
    """`ray.init` replaces the handler, with which the caller may save its work."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make a Ray that is started in this context talk to this machine alone.

    By default it listens on the network, and finds its address by a route to a public server. With
    dashboard and usage statistics off, it still starts the dashboard's process, which asks cloud
    providers' metadata services where it runs. No public option prevents that.
    """
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    replaced = {
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
        "ray._private.node.Node.start_api_server": lambda *_, **__: None,
    }
    with ExitStack() as stack:
        try:
            for name, value in replaced.items():
                stack.enter_context(mock.patch(name, value))
        except (ImportError, AttributeError) as error:
            raise PCXError(
                "pcx cannot keep this Ray off the network. Start it, and give its address."
            ) from error
        stack.enter_context(mock.patch.dict(os.environ, settings))
        yield


class RayPool(Pool):
    """Workers on a Ray cluster. One that `can_grow` may start nodes when they are asked for."""

    is_local = False

    def __init__(self, can_grow: bool) -> None:
        self._can_grow = can_grow

    def map(
        self, function: Callable[[Any], Any], items: Iterable[Any], on_gpus: bool = False
    ) -> Generator[Any]:
        """Yield the results in order. `function` is sent once, and a lost job is run again."""
        import ray

        sent = _send(function)
        key = uuid.uuid4().hex
        with ExitStack() as stack:
            if on_gpus:
                actors = stack.enter_context(closing(_GpuActors()))
                actors.require_gpu(_SECONDS_FOR_A_GPU_NODE if self._can_grow else 0)
                submit = actors.submit
            else:
                submit = ray.remote(num_cpus=1, max_retries=_RETRIES)(_run).remote
            workers = max(1, _cluster_count("GPU" if on_gpus else "CPU"))
            started = (partial(ray.get, submit(key, sent, item)) for item in items)
            try:
                yield from in_order(started, ahead=2 * workers + 1)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from error
            except ray.exceptions.RayError as error:
                raise PCXError(
                    f"Ray lost a job for good ({type(error).__name__}). Check the workers' memory, "
                    "then run again; finished work is kept."
                ) from error


class _GpuActors:
    """A process for each GPU.

    Ray may give a task's process another GPU for its next task, but CUDA stays on the first.
    """

    def __init__(self) -> None:
        self._by_last_job: dict[Any, Any] = {}

    def require_gpu(self, seconds: float) -> None:
        """Wait for a cluster that has no GPU yet. A waiting actor makes its autoscaler add one."""
        import ray

        if _cluster_count("GPU"):
            return
        if seconds:
            warnings.warn(f"Ray has no GPU. Waiting {seconds} s for a node with one.", stacklevel=2)
            self._add_actors()
            ready, _ = ray.wait(list(self._by_last_job), timeout=seconds)
            if ready:
                return
        raise PCXError("Ray has no GPU. Start its nodes with some, or pass device='cpu'.")

    def submit(self, *job: Any) -> Any:
        """Give a job to the first free actor. One whose GPU is taken by others never gets any."""
        import ray

        self._add_actors()
        (finished,), _ = ray.wait(list(self._by_last_job), fetch_local=False)
        actor = self._by_last_job.pop(finished)
        result = actor.run.remote(*job)
        self._by_last_job[result] = actor
        return result

    def close(self) -> None:
        """End the processes, which frees their GPUs."""
        import ray

        for actor in self._by_last_job.values():
            ray.kill(actor)

    def _add_actors(self) -> None:
        import ray

        options: dict[str, Any] = {
            "num_cpus": 1,
            "num_gpus": 1,
            "max_restarts": -1,  # without end: it is the job's retries that are counted
            "max_task_retries": _RETRIES,
        }
        for _ in range(max(1, _cluster_count("GPU")) - len(self._by_last_job)):
            actor = ray.remote(**options)(_Actor).remote()
            self._by_last_job[actor.start.remote()] = actor  # type: ignore[attr-defined]


class _Actor:
    def start(self) -> None:
        """Do nothing. That this has finished shows that the actor has its GPU."""

    def run(self, key: str, sent: list[Any], item: Any) -> Any:
        return _run(key, sent, item)


def _cluster_count(resource: str) -> int:
    import ray

    return int(ray.cluster_resources().get(resource, 0))


def _send(function: Callable[[Any], Any]) -> list[Any]:
    """Put a function in Ray's store. In a list, its reference is fetched only when needed."""
    import ray

    for name, module in list(sys.modules.items()):
        if name.startswith("_pcx_model_"):  # from FILE.py:FUNCTION, which workers cannot import
            ray.cloudpickle.register_pickle_by_value(module)
    try:
        return [ray.put(function)]
    except TypeError as error:
        raise PCXError(f"Ray cannot send the model or the data to its workers: {error}") from error


def _run(key: str, sent: list[Any], item: Any) -> Any:
    import ray

    if key not in _RECEIVED:
        _RECEIVED.clear()
        _RECEIVED[key] = ray.get(sent[0])
    return _RECEIVED[key](item)
