"""Naming devices, and the current one."""

import contextlib
import functools
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from devabs.errors import DeviceError, UsageError
from devabs.overrides import DeviceOpOverrides, get_backend, registry
from devabs.runtime.opaque import opaque

DeviceLike = str | torch.device | None

# The backend that device=None means. Its own current_device hook gives the index.
chosen_backend: ContextVar[DeviceOpOverrides | None] = ContextVar("devabs_backend", default=None)
_split = re.compile(r"(\w+)(?::([0-9]+))?").fullmatch
_fallback_backend = functools.cache(registry.first_available)


class Device(str):
    """A device's name, such as ``"sim:1"``. It equals any spelling of the same device, a ``torch.device`` too."""

    __slots__ = ()

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    @property
    def index(self) -> int:  # type: ignore[override]
        return int(self.partition(":")[2])

    @property
    def torch_device(self) -> torch.device:
        """Return where this device's tensors live. A simulator's are on the CPU."""
        kind = registry.find_backend(self.type).info.torch_device
        return torch.device(kind) if kind == "cpu" else torch.device(kind, self.index)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str | torch.device):
            return NotImplemented
        return str.__str__(self) in (str(other), f"{other}:0")

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def name_of(ops: DeviceOpOverrides, index: int) -> Device:
    return Device(f"{ops.name}:{index}")


def default_backend() -> DeviceOpOverrides:
    return chosen_backend.get() or _fallback_backend()


def backend_running(torch_device: str, chosen: DeviceOpOverrides | None) -> DeviceOpOverrides | None:
    """Return the backend for tensors of a torch device type: the chosen one if they can be its, else torch's own."""
    return chosen if chosen and chosen.info.torch_device == torch_device else registry.backend_of(torch_device)


def parse(device: object) -> tuple[DeviceOpOverrides, int | None]:
    """Return the backend that a device names, and its index if it has one."""
    if device is None:
        return default_backend(), None
    if isinstance(device, int) and not isinstance(device, bool):
        ops, index = default_backend(), device
    elif isinstance(device, str | torch.device):
        match = _split(str(device))
        if match is None:
            raise DeviceError(f"{device!r} is not a device. Write 'name' or 'name:index', as in 'cuda:0'.")
        ops = get_backend(match[1])
        if match[2] is None:
            return ops, None
        index = int(match[2])
    else:
        raise UsageError(f"A device is a string such as 'cuda:0' or a torch.device, not {type(device).__name__}.")
    return ops, check_index(ops, index)


def is_torchs_alone(device: object) -> bool:
    """Say whether it is a device that torch has, and that no backend drives."""
    kind = str(device).partition(":")[0]
    if kind in registry.loaded_names():
        return False
    is_there = kind == "meta" or (kind == torch._C._get_privateuse1_backend_name() and hasattr(torch, kind))
    is_there = is_there or kind == str(torch.accelerator.current_accelerator())
    return is_there and kind not in registry.known_names() and not registry.backend_of(kind)


def check_index(ops: DeviceOpOverrides, index: int) -> int:
    if not 0 <= index < (count := ops.devices):
        raise DeviceError(f"There is no {ops.name}:{index}. Use an index from 0 to {count - 1}.")
    return index


def resolve(device: object) -> tuple[DeviceOpOverrides, int]:
    ops, index = (default_backend(), None) if device is None else parse(device)
    return ops, ops.current_device() if index is None else index


@opaque
def current_device() -> Device:
    """Return this thread's current device: what ``device=None`` means."""
    return name_of(*resolve(None))


@opaque
def set_device(device: DeviceLike) -> None:
    """Make a device this thread's current one."""
    ops, index = resolve(device)
    ops.set_device(index)
    chosen_backend.set(ops)


@opaque
def device_count(device: DeviceLike = None) -> int:
    """Count a backend's devices: 0 if it is known but unavailable."""
    ops = default_backend() if device is None else registry.find_backend(str(device).partition(":")[0])
    return 0 if ops.why_unavailable() else ops.device_count()


@opaque
def synchronize(device: DeviceLike = None) -> None:
    """Wait for all work on all of a device's streams."""
    ops, index = resolve(device)
    ops.synchronize_device(index)


@opaque
class device_guard:
    """A context in which a device is current for this thread, and so the default for every ``device=None``."""

    def __init__(self, device: DeviceLike) -> None:
        self._ops, self._index = resolve(device)
        self._device = name_of(self._ops, self._index)

    def __enter__(self) -> None:
        enter_device(self._ops, self._index)

    def __exit__(self, *exception: Any) -> None:
        exit_device()


# Kept outside the context objects, so that one can be re-entered and shared between threads.
_guards: ContextVar[Any] = ContextVar("devabs_guards", default=None)


def enter_device(ops: DeviceOpOverrides, index: int) -> None:
    guard = ops.device_guard(index)
    guard.__enter__()
    _guards.set((guard, chosen_backend.get(), _guards.get()))
    chosen_backend.set(ops)


def exit_device() -> None:
    guard, backend, outer = _guards.get()
    _guards.set(outer)
    chosen_backend.set(backend)
    guard.__exit__(None, None, None)


@contextlib.contextmanager
def choosing(ops: DeviceOpOverrides) -> Iterator[None]:
    token = chosen_backend.set(ops)
    try:
        yield
    finally:
        chosen_backend.reset(token)
