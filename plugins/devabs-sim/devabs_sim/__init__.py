"""Simulated devices (``sim:0``, ``sim:1``, ...) on host tensors, for finding stream bugs without an accelerator."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from devabs.overrides import get_backend
from devabs.testing import observing
from devabs_sim.errors import Deadlock, SimError, UnorderedAccess, WrongDevice

__all__ = [
    "Deadlock",
    "SimError",
    "UnorderedAccess",
    "WrongDevice",
    "check_eager",
    "free_memory",
    "run_out_of_memory",
    "seed",
]


def seed(value: int) -> None:
    """Restart the choice of execution order. The same seed and program give the same order."""
    plugin: Any = get_backend("sim").plugin
    plugin.machine.random.seed(value)


@contextlib.contextmanager
def free_memory(size: int) -> Iterator[None]:
    """Return a context in which each device says that it has so many bytes free. Host tensors are made as ever."""
    plugin: Any = get_backend("sim").plugin
    previous, plugin.free = plugin.free, size
    try:
        yield
    finally:
        plugin.free = previous


def run_out_of_memory(size: int) -> NoReturn:
    """Fail as an allocation of so many bytes does that a device has no room for."""
    plugin: Any = get_backend("sim").plugin
    for failed in plugin.watchers:
        failed(size)
    raise torch.OutOfMemoryError(f"sim is out of memory, and cannot allocate {size} bytes")


def check_eager() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which this thread's eager operators are checked for races too, as work of the
    current stream.
    """
    return observing(get_backend("sim").observe)
