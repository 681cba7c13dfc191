"""A multi-stream compiler for PyTorch, over pluggable device backends."""

import importlib
from typing import TYPE_CHECKING, Any

from devabs.building import get_include, shared_library
from devabs.errors import (
    BackendUnavailable,
    CompileError,
    DevabsError,
    DeviceError,
    ExportError,
    MiscompileWarning,
    PerformanceWarning,
    PluginError,
    ReplayError,
    StreamRaceError,
    StreamRaceWarning,
    UsageError,
)
from devabs.overrides import BackendInfo, hookimpl, list_backends, register, unregister

if TYPE_CHECKING:
    from devabs.api import compile, declare_op, explain, export, load, set_replay_limit
    from devabs.execution.finding import freeze, release, stats
    from devabs.execution.warming import warm_up
    from devabs.runtime.device import current_device, device_count, device_guard, set_device, synchronize
    from devabs.runtime.streams import Event, Stream, current_stream, default_stream, record_stream, set_stream, stream

__version__ = "0.1.0"

__all__ = [
    "BackendInfo",
    "BackendUnavailable",
    "CompileError",
    "DevabsError",
    "DeviceError",
    "Event",
    "ExportError",
    "MiscompileWarning",
    "PerformanceWarning",
    "PluginError",
    "ReplayError",
    "Stream",
    "StreamRaceError",
    "StreamRaceWarning",
    "UsageError",
    "compile",
    "current_device",
    "current_stream",
    "declare_op",
    "default_stream",
    "device_count",
    "device_guard",
    "explain",
    "export",
    "freeze",
    "get_include",
    "hookimpl",
    "list_backends",
    "load",
    "record_stream",
    "register",
    "release",
    "set_device",
    "set_replay_limit",
    "set_stream",
    "shared_library",
    "stats",
    "stream",
    "synchronize",
    "unregister",
    "warm_up",
]


def __getattr__(name: str) -> Any:
    # The rest imports torch, which the pytest plugin and the command line must not pay for.
    if name == "_abi":  # abi.h asks for this.
        return importlib.import_module("devabs.abi.root").capsule
    if name not in __all__:
        raise AttributeError(f"module 'devabs' has no attribute {name!r}")
    for home in ("devabs.runtime.device", "devabs.runtime.streams", "devabs.api"):
        found = vars(importlib.import_module(home))
        globals().update({public: found[public] for public in __all__ if public in found})
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
