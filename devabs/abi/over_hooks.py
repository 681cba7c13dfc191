"""A table whose functions call a backend's Python hooks. It needs no compiler."""

import atexit
import ctypes
import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from devabs.abi.layout import FAILED, FUNCTIONS, INVALID_ARGUMENT, OK, VERSION, Table, for_good
from devabs.errors import DeviceError, UsageError
from devabs.overrides import DeviceOpOverrides
from devabs.runtime import streams
from devabs.runtime.device import check_index
from devabs.runtime.opaque import never_a_frame

_numbers = itertools.count(1)
_messages: dict[int, Any] = {}  # by thread. A native thread's locals would not outlast the call.
_GIL_WAS_HELD = 0


def remembered(error: BaseException) -> int:
    """Keep an error's text as this thread's last, and return its address."""
    _messages[threading.get_ident()] = text = ctypes.create_string_buffer(
        (str(error) or repr(error)).encode(errors="replace")
    )
    return ctypes.addressof(text)


class _Changes(threading.local):
    """What a thread has made current through the ABI.

    Python forgets a thread that it did not start after each call, its current device and stream too. So while the
    thread has changed either, we hold its state.
    """

    def __init__(self) -> None:
        self.held: dict[object, Any] = {}

    def begin(self, key: object, before: Any = None) -> None:
        if key not in self.held:
            self.held[key] = before
            ctypes.pythonapi.PyGILState_Ensure()

    def end(self, key: object) -> None:
        del self.held[key]
        ctypes.pythonapi.PyGILState_Release(_GIL_WAS_HELD)


_changes = _Changes()


class _Held(NamedTuple):
    kind: str
    device: int
    value: Any


class _Functions:
    """One method for each function of the table. What it returns goes to ``out``."""

    def __init__(self, ops: DeviceOpOverrides) -> None:
        self._ops = ops
        self._handles: dict[int | None, _Held] = {}

    def _new(self, kind: str, index: int, value: Any) -> int:
        self._handles[number := next(_numbers)] = _Held(kind, index, value)
        return number

    def _get(self, kind: str, handle: int | None) -> _Held:
        if (held := self._handles.get(handle)) is None or held.kind != kind:
            raise UsageError(f"This is no live {kind} of the {self._ops.name} backend. Pass one that its table gave.")
        return held

    def _own_guard(self, guard: int) -> Any:
        held = self._get("guard", guard)
        if guard not in _changes.held:
            raise UsageError("This guard was made by another thread. Use and delete it there.")
        return held.value

    def current_device(self) -> int:
        return self._ops.current_device()

    def guard_create(self, index: int) -> int:
        (guard := self._ops.device_guard(check_index(self._ops, index))).__enter__()
        _changes.begin(handle := self._new("guard", index, guard))
        return handle

    def guard_set_index(self, guard: int, index: int) -> None:
        self._own_guard(guard)
        self._ops.set_device(check_index(self._ops, index))

    def guard_delete(self, guard: int) -> None:
        context = self._own_guard(guard)
        del self._handles[guard]
        _changes.end(guard)
        context.__exit__(None, None, None)

    def current_stream(self, index: int) -> int:
        return self._new("stream", index, self._ops.current_stream(check_index(self._ops, index)))

    def stream_from_id(self, index: int, number: int) -> int:
        return self._new("stream", index, streams.with_id(self._ops, check_index(self._ops, index), number))

    def set_stream(self, stream: int) -> None:
        ops, (_, index, handle) = self._ops, self._get("stream", stream)
        key, before = (ops, index), ops.current_stream(index)
        with ops.device_guard(index):
            ops.set_stream(handle)
        _changes.begin(key, before)
        if _changes.held[key] == handle:
            _changes.end(key)
        streams.settle(ops, index, handle)

    def stream_device(self, stream: int) -> int:
        return self._get("stream", stream).device

    def stream_id(self, stream: int) -> int:
        return streams.id_of(self._ops, self._get("stream", stream).value)

    def stream_native_handle(self, stream: int) -> int:
        return self._ops.native_handle(self._get("stream", stream).value)

    def stream_delete(self, stream: int) -> None:
        self._get("stream", stream)
        del self._handles[stream]

    def event_create(self, index: int) -> int:
        return self._new("event", index, self._ops.new_event(check_index(self._ops, index), False))

    def event_record(self, event: int, stream: int) -> None:
        marker, on = self._get("event", event), self._get("stream", stream)
        if marker.device != on.device:
            raise DeviceError(f"This event is for device {marker.device}, not {on.device}. Make one for each device.")
        self._ops.record_event(marker.value, on.value)

    def event_wait(self, event: int, stream: int) -> None:
        _, index, handle = self._get("stream", stream)
        self._ops.wait_event(handle, self._get("event", event).value)
        streams.settle(self._ops, index, handle)

    def event_delete(self, event: int) -> None:
        self._get("event", event)
        del self._handles[event]


def _with_status(method: Callable[..., Any], gives: bool) -> Callable[..., int]:
    @never_a_frame
    def function(table: int, *args: Any) -> int:
        try:
            if not gives:
                method(*args)
            elif not args[-1]:
                raise UsageError("out is NULL. Pass the address for the result.")
            else:
                args[-1][0] = method(*args[:-1])
        except BaseException as error:  # It cannot cross C, so the caller gets it as a status.
            remembered(error)
            return INVALID_ARGUMENT if isinstance(error, UsageError | DeviceError) else FAILED
        return OK

    return function


@never_a_frame
def _last_error(table: int) -> int:
    text = _messages.get(threading.get_ident())
    return ctypes.addressof(text) if text else remembered(UsageError("No call has failed on this thread."))


def table_over_hooks(ops: DeviceOpOverrides) -> int:
    """Make a table, and return its address."""
    functions, types = _Functions(ops), dict[str, Any](Table._fields_)  # type: ignore[arg-type]
    table = for_good(Table(ctypes.sizeof(Table), VERSION, ops.name.encode(), True, 0, types["last_error"](_last_error)))
    for name, taken in FUNCTIONS.items():
        gives = issubclass(taken[-1], ctypes._Pointer)
        setattr(table, name, for_good(types[name](_with_status(getattr(functions, name), gives))))
        if name.endswith("_delete"):  # A static object is destroyed after Python is, and must then call nothing of it.
            atexit.register(setattr, table, name, ctypes.cast(ctypes.CDLL(None).sched_yield, types[name]))
    return ctypes.addressof(table)
