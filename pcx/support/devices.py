"""What differs between the CPU and an accelerator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
# MPS, CUDA's libraries and the CPU's allocator raise a plain RuntimeError.
_SIGNS_OF_NO_MEMORY = (
    "out of memory",
    "Invalid buffer size",
    "_STATUS_ALLOC_FAILED",
    "can't allocate memory",
    "not enough memory",
)


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether torch raised this for lack of memory, on any device."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    is_torchs = isinstance(error, RuntimeError)
    return is_torchs and any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY)


def image_layout(device: torch.device) -> torch.memory_format:
    """Choose the layout of images and of convolutions' weights.

    Channels-last is faster on the CPU. On CUDA and MPS, torch's gradients of pooling and BatchNorm
    are silently wrong for it (pytorch#188344, #175189).
    """
    return torch.channels_last if device.type == "cpu" else torch.contiguous_format


def host_array(values: Any) -> np.ndarray:
    """Do as `np.asarray`, also for tensors on a device or with a gradient, and lists of them."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    if isinstance(values, list | tuple):
        return np.asarray([host_array(value) for value in values])
    return np.asarray(values)


@contextmanager
def forked_generators(device: torch.device) -> Iterator[None]:
    """Afterwards put back the state of each generator that `seed_generators` seeds."""
    if device.type == "cpu":
        fork = torch.random.fork_rng(devices=[])
    else:
        count = torch.get_device_module(device).device_count()
        fork = torch.random.fork_rng(range(count), device_type=device.type)
    with fork:
        yield


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed what work on `device` draws from. Work on the CPU leaves all accelerators alone."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(int(seed))
    else:
        torch.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Draw from this seed, and leave the caller's generators as they were."""
    with forked_generators(device):
        seed_generators(seed, device)
        yield
