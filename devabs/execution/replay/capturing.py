"""Calls a backend's ``capture``, one at a time."""

import gc
import threading
from collections.abc import Callable, Sequence
from typing import Any

from devabs.overrides import DeviceOpOverrides

_one_at_a_time = threading.RLock()  # Captures share their streams.


def captured(
    ops: DeviceOpOverrides, fn: Callable[[], object], streams: Sequence[Any], index: int, pool: Any, uses_rng: bool
) -> Any:
    """A collection could destroy another graph, which drivers forbid while one is being captured."""
    with _one_at_a_time:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return ops.capture(fn, streams, index, pool, uses_rng)
        finally:
            if was_enabled:
                gc.enable()
