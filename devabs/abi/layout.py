"""The header's tables, as ctypes sees them."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_uint32, c_void_p
from typing import Any, TypeVar

from devabs.errors import DeviceError

T = TypeVar("T")

VERSION = 1
OK, NO_BACKEND, INVALID_ARGUMENT, FAILED = 0, 2, 3, 4

_OUT = POINTER(c_void_p)
# What each function takes after the table itself.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "current_device": (POINTER(c_int32),),
    "guard_create": (c_int32, _OUT),
    "guard_set_index": (c_void_p, c_int32),
    "guard_delete": (c_void_p,),
    "current_stream": (c_int32, _OUT),
    "stream_from_id": (c_int32, c_int64, _OUT),
    "set_stream": (c_void_p,),
    "stream_device": (c_void_p, POINTER(c_int32)),
    "stream_id": (c_void_p, POINTER(c_int64)),
    "stream_native_handle": (c_void_p, _OUT),
    "stream_delete": (c_void_p,),
    "event_create": (c_int32, _OUT),
    "event_record": (c_void_p, c_void_p),
    "event_wait": (c_void_p, c_void_p),
    "event_delete": (c_void_p,),
}


class Table(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("version", c_uint32),
        ("name", c_char_p),
        ("takes_gil", c_uint32),
        ("context", c_int32),
        ("last_error", CFUNCTYPE(c_void_p, c_void_p)),
        *((name, CFUNCTYPE(c_int32, c_void_p, *taken)) for name, taken in FUNCTIONS.items()),
    )


class Root(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("version", c_uint32),
        ("known", c_void_p),
        ("only", c_void_p),
        ("find", CFUNCTYPE(c_int32, c_char_p, _OUT, _OUT)),
    )


def for_good(value: T) -> T:
    """Native code may hold this object's address for as long as the process runs."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def call(address: int, function: str, *args: Any) -> Any:
    """Call a function of the table at this address, and return what it gives."""
    table, last = Table.from_address(address), FUNCTIONS[function][-1]
    out = [last._type_()] if issubclass(last, ctypes._Pointer) else []
    if getattr(table, function)(address, *args, *map(ctypes.byref, out)):
        raise DeviceError(ctypes.string_at(table.last_error(address)).decode(errors="replace"))
    return out[0].value or 0 if out else None
