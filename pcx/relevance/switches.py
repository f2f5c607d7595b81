"""torch's switches for the whole process, which pcx holds while any of its passes runs."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import CheckpointFunction

T = TypeVar("T")

# Whether the calling thread is inside one of pcx's forward passes.
INTERPRETING: ContextVar[bool] = ContextVar("interpreting", default=False)


class Switch:
    """A context for any number of threads. The first to enter sets it, and the last restores it."""

    def __init__(self, turn: Callable[[ExitStack], None]) -> None:
        self._turn = turn
        self._undo = ExitStack()
        self._lock = threading.Lock()
        self._holders = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._turn(self._undo)
            self._holders += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._undo.close()


def _turn_off_tf32(undo: ExitStack) -> None:
    """Set both the old flags and the new ones, since reading one fails if they disagree."""
    cudnn = torch.backends.cudnn
    in_cudnn: list[Any] = [cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    in_matmul: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]

    allowed = _old_flag(lambda: cudnn.allow_tf32, True)
    if allowed or _has_tf32(in_cudnn):
        _restore_later(undo, in_cudnn)
        undo.callback(setattr, cudnn, "allow_tf32", allowed)
        cudnn.allow_tf32 = False
        for backend in in_cudnn:
            backend.fp32_precision = "ieee"

    precision = _old_flag(torch.get_float32_matmul_precision, "highest")
    if precision != "highest" or _has_tf32(in_matmul):
        _restore_later(undo, in_matmul)
        undo.callback(torch.set_float32_matmul_precision, precision)
        torch.set_float32_matmul_precision("highest")


def _old_flag[T](read: Callable[[], T], default: T) -> T:
    try:
        return read()
    except RuntimeError:  # the caller has set only the new flags
        return default


def _has_tf32(backends: list[Any]) -> bool:
    return any(backend.fp32_precision == "tf32" for backend in backends)


def _restore_later(undo: ExitStack, backends: list[Any]) -> None:
    for backend in backends:
        undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)


def _bypass_reentrant_checkpoints(undo: ExitStack) -> None:
    """Such a checkpoint hides its operations in one autograd node, and torch has no hook for it."""
    checkpointed = CheckpointFunction.apply

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if INTERPRETING.get():
            return function(*args)
        return checkpointed(function, preserve_rng_state, *args)

    CheckpointFunction.apply = staticmethod(apply)  # type: ignore[method-assign,assignment]
    undo.callback(delattr, CheckpointFunction, "apply")


NO_TF32 = Switch(_turn_off_tf32)
NO_REENTRANT_CHECKPOINTS = Switch(_bypass_reentrant_checkpoints)
