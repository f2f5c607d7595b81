"""The Ray backend."""

import importlib.util
import logging
import os
import sys
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from pcx.errors import PCXError
from pcx.support.pool import Pool, in_order

_RETRIES = 5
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
        if not ray.is_initialized():
            options: dict[str, Any] = {"address": address}
            if address in (None, "local"):
                stack.enter_context(loopback_only())
                options = {"address": "local", "include_dashboard": False}
            try:
                ray.init(**options, logging_level=logging.ERROR, log_to_driver=False)
            except (OSError, ValueError) as error:
                raise PCXError(
                    f"Cannot start or reach Ray ({error}). Check the address."
                ) from error
            stack.callback(ray.shutdown)
        yield RayPool()


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make a Ray that is started in this context talk to this machine alone.

    By default it listens on the network, and finds its address by a route to a public server. With
    dashboard and usage statistics off, it still starts the dashboard's process, which asks cloud
    providers' metadata services where it runs. No public option prevents that.
    """
    from ray._private import node, ray_constants

    if not (
        hasattr(ray_constants, "ENABLE_RAY_CLUSTER") and hasattr(node.Node, "start_api_server")
    ):
        raise PCXError("pcx cannot keep this Ray off the network. Start it, and give its address.")
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


class RayPool(Pool):
    is_local = False

    def map(
        self, function: Callable[[Any], Any], items: Iterable[Any], gpus: int = 0
    ) -> Generator[Any, None, None]:
        """Yield the results in order. `function` is sent once, and a lost job is run again."""
        import ray

        resources = ray.cluster_resources()
        if gpus > resources.get("GPU", 0):
            raise PCXError("Ray has no GPU. Start its nodes with some, or pass device='cpu'.")
        for name, module in list(sys.modules.items()):
            if name.startswith("_pcx_model_"):  # from FILE.py:FUNCTION, which workers cannot import
                ray.cloudpickle.register_pickle_by_value(module)
        try:
            sent = [ray.put(function)]  # in a list, so that it is fetched only when needed
        except TypeError as error:
            raise PCXError(
                f"Ray cannot send the model or the data to its workers: {error}"
            ) from error
        options: dict[str, Any] = {
            "num_cpus": 1,
            "num_gpus": gpus,
            "max_retries": _RETRIES,
            "max_calls": 0,  # Ray would otherwise end a GPU worker after each job
        }
        task = ray.remote(**options)(_run)
        key = uuid.uuid4().hex
        workers = int(resources.get("GPU" if gpus else "CPU", 1))
        started = (partial(ray.get, task.remote(key, sent, item)) for item in items)
        try:
            yield from in_order(started, ahead=2 * workers + 1)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise PCXError(
                f"Ray lost a job for good ({type(error).__name__}). Check the workers' memory, "
                "then run again; finished work is kept."
            ) from error


def _run(key: str, sent: list[Any], item: Any) -> Any:
    import ray

    if key not in _RECEIVED:
        _RECEIVED.clear()
        _RECEIVED[key] = ray.get(sent[0])
    return _RECEIVED[key](item)
