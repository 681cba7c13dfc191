"""The contract between devabs and a backend. This package is all that a plugin needs to import."""

from devabs.errors import BackendUnavailable
from devabs.overrides.bound_graph import Bindings, BoundGraph, KernelUpdate
from devabs.overrides.contract import CONTRACT_VERSION, BackendInfo, hookimpl
from devabs.overrides.ops import DeviceOpOverrides
from devabs.overrides.registry import BackendStatus, get_backend, list_backends, register, unregister

__all__ = [
    "CONTRACT_VERSION",
    "BackendInfo",
    "BackendStatus",
    "BackendUnavailable",
    "Bindings",
    "BoundGraph",
    "DeviceOpOverrides",
    "KernelUpdate",
    "get_backend",
    "hookimpl",
    "list_backends",
    "register",
    "unregister",
]
