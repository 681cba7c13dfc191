"""Finds backends. Each entry point is loaded alone and on first need, so a broken one harms no other."""

import contextlib
import importlib
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import NoReturn

from devabs.errors import BackendUnavailable, DeviceError, PluginError
from devabs.overrides.contract import PROJECT
from devabs.overrides.ops import DeviceOpOverrides
from devabs.overrides.validate import check_wrapper, label

# The entry points of pyproject.toml, for a source tree that is used without being installed.
_OWN = {name: f"devabs.backends.{name}:{name.capitalize()}Backend" for name in ("cuda", "xpu", "mps", "cpu")}
_BY_HAND, _IMPLIED = "devabs.register", "torch.accelerator"


@dataclass(frozen=True)
class BackendStatus:
    """One row of ``list_backends()``. ``reason`` says why the backend is unavailable, and is None if it is not."""

    name: str
    origin: str
    devices: int
    capabilities: frozenset[str]
    reason: str | None

    @property
    def available(self) -> bool:
        return self.reason is None


_lock = threading.RLock()
_backends: dict[str, DeviceOpOverrides] = {}
_usable: dict[str, DeviceOpOverrides] = {}
_rejected: list[BackendStatus] = []
_wrappers: list[tuple[object, str]] = []
_tried: set[str] = set()  # These are torch's accelerators.
_unloaded: list[EntryPoint] | None = None
on_change: list[Callable[[], None]] = []  # Each is called when a backend comes into use, goes, or is wrapped.


def origin_of(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else PROJECT


def installed() -> list[EntryPoint]:
    """Return every entry point, ours first so that no plugin can take their names. Imports nothing."""
    found = {(entry.name, entry.value): entry for entry in entry_points(group=PROJECT)}
    own = [found.pop(pair, EntryPoint(*pair, PROJECT)) for pair in _OWN.items()]
    return own + [found[key] for key in sorted(found)]


def known_names() -> list[str]:
    """Return the names of the installed and the registered backends. Imports nothing."""
    return sorted({entry.name for entry in installed()} | loaded_names())


def loaded_names() -> set[str]:
    return set(_backends)


def _pending() -> list[EntryPoint]:
    global _unloaded
    if _unloaded is None:
        _unloaded = installed()
    return _unloaded


def _load(entry: EntryPoint) -> None:
    _pending().remove(entry)
    try:
        with _exit_raises():
            plugin = _instance(entry.load())
        _add(plugin, origin_of(entry))
    except PluginError as error:
        _reject(entry, str(error))
    except (Exception, SystemExit) as error:
        _reject(entry, f"Loading {entry.value} raised {error!r}. Fix or uninstall {origin_of(entry)}.")


@contextlib.contextmanager
def _exit_raises() -> Iterator[None]:
    """Some vendors' packages call ``os._exit`` when they are imported beside the wrong torch."""
    real, loader = os._exit, (os.getpid(), threading.get_ident())
    loading = True

    def leave(status: int) -> NoReturn:
        if loading and (os.getpid(), threading.get_ident()) == loader:
            raise SystemExit(status)
        real(status)

    os._exit = leave
    try:
        yield
    finally:
        os._exit, loading = real, False


def _reject(entry: EntryPoint, reason: str) -> None:
    _rejected.append(BackendStatus(entry.name, origin_of(entry), 0, frozenset(), reason))


def _instance(plugin: object) -> object:
    return plugin() if inspect.isclass(plugin) else plugin


def _load_named(name: str) -> None:
    while name not in _backends and (entry := next((e for e in _pending() if e.name == name), None)):
        _load(entry)


def _add(plugin: object, origin: str) -> DeviceOpOverrides:
    ops = DeviceOpOverrides(plugin, origin)
    if origin == _BY_HAND or _OWN.get(ops.name, "").replace(":", ".") not in ("", label(plugin)):
        _load_named(ops.name)  # An installed backend keeps its name, whichever is asked for first.
    if ops.name in _backends and _backends[ops.name].origin == _IMPLIED:  # That one gives way to any plugin.
        _remove(ops.name)
    if ops.name in _backends:
        raise PluginError(
            f"The plugin {label(plugin)} claims the name {ops.name!r}, which "
            f"{_backends[ops.name].origin} has taken. Give it another name."
        )
    _rebind(ops)
    _backends[ops.name] = ops
    return ops


def _remove(name: str) -> None:
    del _backends[name]
    _usable.pop(name, None)
    _tried.discard(name)


def _imply() -> bool:
    """Add a backend for torch's accelerator, unless one has its name. A vendor's package can bring it at any time."""
    accelerator = importlib.import_module("devabs.backends.accelerator")
    name = accelerator.device_type()
    if not name or name in _tried or name in _backends or any(status.name == name for status in _rejected):
        return False
    _tried.add(name)
    if plugin := accelerator.backend_for(name):
        _add(plugin, _IMPLIED)
    return plugin is not None


def _rebind(ops: DeviceOpOverrides) -> None:
    ops.bind([plugin for plugin, target in _wrappers if target in ("*", ops.name)])
    _changed()


def _changed() -> None:
    for listener in on_change:
        listener()


@contextlib.contextmanager
def unchanging() -> Iterator[list[DeviceOpOverrides]]:
    """Hold every change off, and give the backends that are in use."""
    with _lock:
        yield list(_usable.values())


def _all() -> Iterator[DeviceOpOverrides]:
    """Yield every backend, loading no more entry points than the consumer gets to."""
    seen: set[str] = set()
    while True:
        with _lock:
            fresh = [ops for name, ops in _backends.items() if name not in seen]
            if not fresh and _pending():
                _load(_pending()[0])
            elif not fresh and not _imply():
                return
        for ops in fresh:
            seen.add(ops.name)
            yield ops


def register(plugin: object, *, wraps: str | None = None) -> object:
    """Add a backend, or with ``wraps`` (a backend's name, or ``"*"``) a plugin that wraps other backends' hooks.

    A class is instantiated. Returns the plugin object, which ``unregister`` takes.
    """
    plugin = _instance(plugin)
    with _lock:
        if wraps is None:
            _add(plugin, _BY_HAND)
            return plugin
        check_wrapper(plugin)
        if wraps != "*":
            find_backend(wraps)
        _wrappers.append((plugin, wraps))
        for ops in _backends.values():
            _rebind(ops)
    return plugin


def unregister(plugin: object) -> None:
    """Remove what ``register`` added."""
    with _lock:
        names = [name for name, ops in _backends.items() if ops.plugin is plugin]
        if not names and all(wrapper is not plugin for wrapper, _ in _wrappers):
            raise PluginError(f"The plugin {label(plugin)} is not registered. Pass the object that register returned.")
        for name in names:
            _remove(name)
        _wrappers[:] = [pair for pair in _wrappers if pair[0] is not plugin]
        for ops in _backends.values():
            _rebind(ops)


def find_backend(name: str) -> DeviceOpOverrides:
    """Return the named backend, whether or not it has a device."""
    with _lock:
        _load_named(name)
        if name in _backends:
            return _backends[name]
        for status in _rejected:
            if status.name == name:
                raise PluginError(f"The {name!r} backend cannot be used. {status.reason}")
        for ops in _all():
            if ops.name == name:
                return ops
        raise DeviceError(
            f"Unknown device {name!r}. Use one of {', '.join(sorted(_backends))}, "
            "or install the plugin that provides it; `devabs backends` lists them."
        )


def get_backend(name: str) -> DeviceOpOverrides:
    """Return the named backend's bound hooks, or raise an error that says why it cannot be used."""
    if name in _usable:
        return _usable[name]
    ops = find_backend(name)
    if reason := ops.why_unavailable():
        raise BackendUnavailable(
            f"The {name!r} backend is unavailable: {reason.rstrip('.')}. "
            "Fix that, or choose another device; `devabs backends` lists them."
        )
    ops.devices = ops.device_count()
    with _lock:
        _usable[name] = ops
        _changed()
    return ops


def backend_of(torch_device: str) -> DeviceOpOverrides | None:
    """Return the available backend that is this kind of torch device. Never a simulator."""
    if torch_device in _usable:
        return _usable[torch_device]
    with _lock:
        _load_named(torch_device)
    for ops in _all():
        if ops.name == ops.info.torch_device == torch_device:
            return None if ops.why_unavailable() else get_backend(ops.name)
    return None


def first_available() -> DeviceOpOverrides:
    """Return the first accelerator that has a device, else the host's backend. Never a simulator."""
    for ops in _all():
        if ops.info.torch_device != "cpu" and not ops.why_unavailable():
            return get_backend(ops.name)
    return get_backend("cpu")


def list_backends() -> list[BackendStatus]:
    """Describe every backend, including those that are unavailable or failed to load."""
    rows = []
    for ops in list(_all()):
        reason = ops.why_unavailable()
        rows.append(BackendStatus(ops.name, ops.origin, 0 if reason else ops.device_count(), ops.capabilities, reason))
    return sorted(rows + _rejected, key=lambda row: row.name)
