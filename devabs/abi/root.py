"""Finds each backend's table, for native code and for us."""

import ctypes
from typing import Any

from devabs.abi.layout import FAILED, NO_BACKEND, OK, VERSION, Root, for_good
from devabs.abi.over_hooks import remembered, table_over_hooks
from devabs.errors import DeviceError, PluginError
from devabs.overrides import DeviceOpOverrides, get_backend, registry
from devabs.runtime.device import default_backend
from devabs.runtime.opaque import never_a_frame

_tables: dict[tuple[DeviceOpOverrides, bool], int] = {}
_published: dict[str, int] = {}


def table_of(ops: DeviceOpOverrides) -> int:
    """Return the address of a backend's table: its native one, unless that would go round a plugin that wraps its
    hooks.
    """
    if (key := (ops, ops.streams_are_wrapped)) not in _tables:
        _tables.setdefault(key, (not key[1] and ops.abi_table()) or table_over_hooks(ops))
    return _tables[key]


def _publish(only: int | None) -> None:
    """Native threads read these without a lock, so each list is new, and none is ever freed."""
    _root.known = ctypes.addressof(for_good((ctypes.c_void_p * (len(_published) + 1))(*_published.values())))
    _root.only = only


def _withdraw() -> None:
    _published.clear()
    _publish(None)


@never_a_frame
def _find(name: bytes | None, out: Any, message: Any) -> int:
    try:
        ops = default_backend() if name is None else get_backend(name.decode(errors="replace"))
        table_of(ops)  # It may build a library, which no lock should wait for.
        with registry.unchanging() as in_use:
            out[0] = table = table_of(ops)
            only = table if name is None and in_use == [ops] else _root.only
            if (_published.get(ops.name), _root.only) != (table, only):
                _published[ops.name] = table
                _publish(only)
    except BaseException as error:  # It cannot cross C, so the caller gets it as a status.
        message[0] = remembered(error)
        return NO_BACKEND if isinstance(error, DeviceError | PluginError) else FAILED
    return OK


_root = for_good(Root(ctypes.sizeof(Root), VERSION, None, None, dict[str, Any](Root._fields_)["find"](_find)))  # type: ignore[arg-type]
_withdraw()
registry.on_change.append(_withdraw)

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
capsule = _new_capsule(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(_root), for_good(b"devabs._abi"), None)
