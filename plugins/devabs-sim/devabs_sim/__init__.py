"""Simulated devices (``sim:0``, ``sim:1``, ...) on host tensors, for finding stream bugs without an accelerator."""

import contextlib
from typing import Any

from devabs.overrides import get_backend
from devabs.testing import observing
from devabs_sim.errors import Deadlock, SimError, UnorderedAccess, WrongDevice

__all__ = ["Deadlock", "SimError", "UnorderedAccess", "WrongDevice", "check_eager", "seed"]


def seed(value: int) -> None:
    """Restart the choice of execution order. The same seed and program give the same order."""
    plugin: Any = get_backend("sim").plugin
    plugin.machine.random.seed(value)


def check_eager() -> contextlib.AbstractContextManager[Any]:
    """A context in which this thread's eager operators are checked for races too, as work of the current stream."""
    return observing(get_backend("sim").observe)
