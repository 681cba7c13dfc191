"""Streams and events.

On a torch accelerator each object is also an instance of torch's own class, so that torch accepts it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, cast

import torch

from devabs.compat.tensors import as_stored
from devabs.errors import DeviceError, UsageError
from devabs.overrides import DeviceOpOverrides, registry
from devabs.runtime.device import (
    DeviceLike,
    chosen_backend,
    default_backend,
    enter_device,
    exit_device,
    name_of,
    resolve,
)
from devabs.runtime.opaque import opaque
from devabs.runtime.tasks import carried


@functools.cache
def _also(ours: Any, native: Any) -> type:
    body = {"__module__": ours.__module__, "__doc__": ours.__doc__, "_is_devabs_mix": True}
    if getattr(ours, "stream_id", None) is Stream.stream_id:
        body["stream_id"] = native.stream_id  # torch reads it on every switch, and its own is faster.
    return type(ours.__name__, (ours, native), body)


def _identity(native: Any) -> dict[str, int]:
    return {"stream_id": native.stream_id, "device_index": native.device_index, "device_type": native.device_type}


def wrap_stream(ops: DeviceOpOverrides, index: int, handle: Any, cls: Any = None) -> Stream:
    """Return the public object for one of a backend's streams."""
    cls = cls or Stream
    if types := ops.native_types():
        new: Any = types[0].__new__
        self = new(cls if issubclass(cls, types[0]) else _also(cls, types[0]), **_identity(handle))
        self._cycle = self  # torch 2.11's deallocator leaves weak references dangling; the collector does not.
    else:
        self = object.__new__(cls)
    self._ops, self._index, self._handle = ops, index, handle
    return self


def as_stream(value: object) -> Stream:
    """Accept one of our streams or one of torch's."""
    return value if isinstance(value, Stream) else wrap_stream(*locate(value))


def locate(value: object) -> tuple[DeviceOpOverrides, int, Any]:
    """Return the backend, the device index and the backend's object for one of our streams or one of torch's."""
    if isinstance(value, Stream):
        return value._ops, value._index, value._handle
    if not isinstance(value, torch.Stream):
        raise UsageError(f"Expected a stream but got {type(value).__name__}. Make one with devabs.Stream().")
    ops = registry.get_backend(value.device.type)
    index, types = max(value.device_index, 0), ops.native_types()
    if types is None:  # torch's streams on such a device are placeholders, and its operators run at once.
        return ops, index, ops.current_stream(index)
    return ops, index, value if isinstance(value, types[0]) else types[0](**_identity(value))


def is_event(value: object) -> bool:
    return isinstance(value, Event | torch.Event)


def event_handle(event: Any, ops: DeviceOpOverrides, index: int) -> Any:
    """Return the backend's object for one of our events or one of torch's. The first use settles its backend."""
    if isinstance(event, Event):
        if event._ops is not ops:
            event._bind(ops, index)
        return event._handle
    if not is_event(event):
        raise UsageError(f"Expected an event but got {type(event).__name__}. Make one with devabs.Event().")
    if ops.native_types() is None:
        raise DeviceError(f"A torch event cannot be used with a {ops.name} stream. Use a devabs.Event.")
    return event


def settle(ops: DeviceOpOverrides, index: int, handle: Any) -> None:
    """Eager operators on host-queued backends run inline, so the current stream must never hold queued work."""
    if ops.queues_on_host and ops.current_stream(index) == handle:
        ops.drain(handle, index)


def _settle(stream: Stream) -> None:
    settle(stream._ops, stream._index, stream._handle)


# The objects whose stream_id has been read, by backend and device, then by their own identity.
_identified: dict[tuple[DeviceOpOverrides, int], weakref.WeakValueDictionary[int, Stream]] = {}


def id_of(ops: DeviceOpOverrides, handle: Any) -> int:
    if ops.native_types():
        return handle.stream_id
    return ops.native_handle(handle) if "native_handle" in ops.capabilities else id(handle)


def with_id(ops: DeviceOpOverrides, index: int, number: int) -> Any:
    """Return the backend's object for the stream that has this ``stream_id``."""
    current = ops.current_stream(index)
    if types := ops.native_types():
        return types[0](**{**_identity(current), "stream_id": number})
    if id_of(ops, current) == number:
        return current
    for stream in list(_identified.get((ops, index), {}).values()):
        if id_of(ops, stream._handle) == number:
            return stream._handle
    raise UsageError(f"No stream of {name_of(ops, index)} has the id {number}. Keep its devabs.Stream alive.")


@opaque
class Stream:
    """An ordered queue of work on one device, with the methods of ``torch.cuda.Stream``."""

    _ops: DeviceOpOverrides
    _index: int
    _handle: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Stream:
        # torch's class is fixed at allocation, so a subclass with a signature of its own is settled in __init__.
        device, priority = _placement(*args, **kwargs) if cls.__init__ is Stream.__init__ else (kwargs.get("device"), 0)
        ops, index = resolve(device)
        return wrap_stream(ops, index, _new_handle(ops, index, priority), cls)

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        if type(self).__init__ is Stream.__init__ or (resolve(device), priority) == ((self._ops, self._index), 0):
            return
        if isinstance(self, torch.Stream):
            raise UsageError(
                f"On {self._ops.name}, a stream's device and priority are fixed before __init__ runs. "
                f"Have {type(self).__name__} pass them to super().__new__ and define no __init__."
            )
        self._ops, self._index = resolve(device)
        self._handle = _new_handle(self._ops, self._index, priority)

    @property
    def device(self) -> Any:
        """This is the stream's device: a ``torch.device`` on a torch accelerator, else a name that equals one."""
        return self._handle.device if isinstance(self, torch.Stream) else name_of(self._ops, self._index)

    @property
    def priority(self) -> int:
        return getattr(self._handle, "priority", 0)

    @property
    def native_handle(self) -> int:
        """This is the integer by which kernels name this stream, such as a ``cudaStream_t``.

        It is 0 for a host's thread.
        """
        return self._ops.native_handle(self._handle)

    @property
    def stream_id(self) -> int:
        """This is what ``Stream::id()`` gives in C++. On a torch accelerator it is torch's."""
        _identified.setdefault((self._ops, self._index), weakref.WeakValueDictionary())[id(self)] = self
        return id_of(self._ops, self._handle)

    def wait_event(self, event: Event | torch.Event) -> None:
        """Hold this stream's later work until the event is complete."""
        ops = self._ops
        ops.wait_event(self._handle, event_handle(event, ops, self._index))
        if ops.queues_on_host:
            _settle(self)

    def wait_stream(self, stream: Stream | torch.Stream) -> None:
        """Hold this stream's later work until the other stream has done what it holds now."""
        other, ops = as_stream(stream), self._ops
        check_same_backend(self, other)
        event = ops.new_event(other._index, False)
        ops.record_event(event, other._handle)
        ops.wait_event(self._handle, event)
        _settle(self)

    def record_event(self, event: Any = None) -> Any:
        """Record an event, a new one by default, and return it."""
        if event is None:
            event = Event()
        self._ops.record_event(event_handle(event, self._ops, self._index), self._handle)
        return event

    def query(self) -> bool:
        """Say whether all queued work is done."""
        return self._ops.query_stream(self._handle, self._index)

    def synchronize(self) -> None:
        """Wait for all queued work."""
        self._ops.synchronize_stream(self._handle, self._index)

    def launch(self, fn: Callable[..., object], *args: Any) -> None:
        """Run ``fn(*args)`` as this stream's next work.

        On the CPU it runs on the stream's thread, and an exception is raised by the next wait that depends on
        it. On an accelerator it is called at once with the stream current, and its operators queue there.
        """
        if not callable(fn):
            raise UsageError(f"launch takes a function, not {type(fn).__name__}.")
        if not self._ops.queues_on_host:
            with self:
                fn(*args)
            return
        enter_device(self._ops, self._index)
        try:
            self._ops.launch(self._handle, carried(lambda: fn(*args)))
        finally:
            exit_device()
        _settle(self)

    def __enter__(self) -> Stream:
        _enter(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        _exit()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stream):
            return isinstance(self, torch.Stream) and isinstance(other, torch.Stream) and self == as_stream(other)
        return self._ops is other._ops and self._handle == other._handle

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._handle)

    def __repr__(self) -> str:
        return f"<devabs.Stream {name_of(self._ops, self._index)} {id_of(self._ops, self._handle):#x}>"


def _placement(device: DeviceLike = None, priority: int = 0) -> tuple[DeviceLike, int]:
    return device, priority


def _new_handle(ops: DeviceOpOverrides, index: int, priority: int) -> Any:
    if not isinstance(priority, int):
        raise UsageError(f"A stream's priority is an integer, not {priority!r}.")
    low, high = sorted(ops.priority_range())
    return ops.new_stream(index, min(max(priority, low), high))


def check_same_backend(stream: Stream, other: Stream) -> None:
    if stream._ops is not other._ops:
        raise DeviceError(
            f"A {stream._ops.name} stream cannot wait for a {other._ops.name} stream. "
            "Make both on one backend, or wait on the host with synchronize()."
        )


def check_one_backend(first: tuple[DeviceOpOverrides, int], second: tuple[DeviceOpOverrides, int]) -> None:
    if first[0] is not second[0]:
        raise DeviceError(
            f"An event of the {first[0].name} backend cannot be used with a {second[0].name} stream. "
            "Make one event for each backend."
        )


def is_timed(event: Any) -> bool:
    """Say whether an event may be a timing event. torch's do not say, but refuse to be timed before all else."""
    if isinstance(event, Event):
        return event.enable_timing
    notes = getattr(event, "__dict__", {})
    if "_devabs_timed" not in notes:
        try:
            event.elapsed_time(event)
            notes["_devabs_timed"] = True
        except (RuntimeError, ValueError) as refusal:
            notes["_devabs_timed"] = "enable_timing" not in str(refusal)
    return notes["_devabs_timed"]


@opaque
class Event:
    """A marker in a stream's work, with the methods of ``torch.cuda.Event``."""

    _ops: DeviceOpOverrides | None = None
    _handle: Any = None
    enable_timing: bool = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Event:
        types = default_backend().native_types()
        if types is None:
            return object.__new__(cls)
        # A subclass's own signature hides the flag, which torch fixes at allocation.
        timing = cls.__init__ is not Event.__init__ or bool(args[0] if args else kwargs.get("enable_timing"))
        new: Any = types[1].__new__
        self = new(cls if issubclass(cls, types[1]) else _also(cast(Any, cls), types[1]), enable_timing=timing)
        # This gives torch's methods on this very object. It is also a cycle, as streams have.
        self._native = super(Event, self)
        return self

    def __init__(self, enable_timing: bool = False) -> None:
        self.enable_timing = bool(enable_timing)

    def _bind(self, ops: DeviceOpOverrides, index: int) -> None:
        if self._ops is not None:
            check_one_backend((self._ops, index), (ops, index))
        types = ops.native_types()
        native = getattr(self, "_native", None) if types and isinstance(self, types[1]) else None
        self._handle = native or ops.new_event(index, self.enable_timing)
        self._ops = ops

    def record(self, stream: Stream | torch.Stream | None = None) -> None:
        """Stand for the work queued so far on a stream, the current one by default."""
        if stream is None:
            ops = default_backend()
            index = ops.current_device()
            handle = ops.current_stream(index)
        else:
            on = stream if isinstance(stream, Stream) else as_stream(stream)
            ops, index, handle = on._ops, on._index, on._handle
        if self._ops is not ops:
            self._bind(ops, index)
        ops.record_event(self._handle, handle)

    def wait(self, stream: Stream | torch.Stream | None = None) -> None:
        """Hold a stream's later work, the current one's by default, until this event is complete."""
        on = current_stream() if stream is None else stream if isinstance(stream, Stream) else as_stream(stream)
        ops = on._ops
        if self._ops is not ops:
            self._bind(ops, on._index)
        ops.wait_event(on._handle, self._handle)
        if ops.queues_on_host:
            _settle(on)

    def query(self) -> bool:
        """Say whether the event is complete."""
        return self._ops is None or self._ops.query_event(self._handle)

    def synchronize(self) -> None:
        """Wait until the event is complete."""
        if self._ops is not None:
            self._ops.synchronize_event(self._handle)

    def elapsed_time(self, end_event: Event | torch.Event) -> float:
        """Return the milliseconds from this event to another. Both must be timing events, and complete."""
        check_timing(self, end_event)
        if self._ops is None or getattr(end_event, "_ops", self._ops) is None:
            raise UsageError("elapsed_time needs two recorded events. Call record() on both first.")
        return self._ops.elapsed_time(self._handle, event_handle(end_event, self._ops, 0))

    def __repr__(self) -> str:
        return f"<devabs.Event {self._ops.name if self._ops else 'unused'}>"


def check_timing(*events: object) -> None:
    for event in events:
        if not is_event(event):
            raise UsageError(f"elapsed_time takes an event, not {type(event).__name__}.")
        if isinstance(event, Event) and not event.enable_timing:
            raise UsageError("elapsed_time needs timing events. Make both with Event(enable_timing=True).")


_entered: ContextVar[Any] = ContextVar("devabs_streams", default=None)


def _enter(stream: Stream) -> None:
    ops, index = stream._ops, stream._index
    if ops.queues_on_host:
        ops.drain(stream._handle, index)
    enter_device(ops, index)
    _entered.set((ops, index, ops.current_stream(index), _entered.get()))
    ops.set_stream(stream._handle)


def _exit() -> None:
    ops, index, previous, outer = _entered.get()
    _entered.set(outer)
    ops.set_stream(previous)
    exit_device()
    if ops.queues_on_host:
        ops.drain(previous, index)


@opaque
class stream:
    """A context in which a stream, and its device, are current. ``stream(None)`` changes nothing."""

    def __init__(self, stream: Stream | torch.Stream | None) -> None:
        self._stream = None if stream is None else as_stream(stream)

    def __enter__(self) -> None:
        if self._stream is not None:
            _enter(self._stream)

    def __exit__(self, *exception: Any) -> None:
        if self._stream is not None:
            _exit()


_last_native: Stream | None = None


@opaque
def current_stream(device: DeviceLike = None) -> Stream:
    """Return this thread's current stream on a device."""
    global _last_native
    ops, index = resolve(device)
    handle, last = ops.current_stream(index), _last_native
    if last is not None and last._handle is handle:
        return last
    wrapped = wrap_stream(ops, index, handle)
    if isinstance(wrapped, torch.Stream):  # It is costly to make, and never the owner of anything.
        _last_native = wrapped
    return wrapped


@opaque
def default_stream(device: DeviceLike = None) -> Stream:
    """Return the stream that every thread starts on."""
    ops, index = resolve(device)
    return wrap_stream(ops, index, ops.default_stream(index))


@opaque
def set_stream(stream: Stream | torch.Stream | None) -> None:
    """Make a stream, and its device, current for this thread. None changes nothing."""
    if stream is None:
        return
    target = as_stream(stream)
    ops = target._ops
    if ops.queues_on_host:
        ops.drain(target._handle, target._index)
    ops.set_device(target._index)
    ops.set_stream(target._handle)
    chosen_backend.set(ops)


def check_on_device(tensor: object, stream: Stream) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"record_stream takes a tensor first, not {type(tensor).__name__}.")
    if tensor.device.type != stream._ops.info.torch_device:
        raise DeviceError(
            f"A tensor on {tensor.device} cannot be used by a {stream._ops.name} stream. "
            "Use a stream of the tensor's device."
        )


@opaque
def record_stream(tensor: torch.Tensor, stream: Stream | torch.Stream) -> None:
    """Keep a tensor's memory from reuse, once it is freed, until the stream has done what it holds by then."""
    target = as_stream(stream)
    check_on_device(tensor, target)
    target._ops.record_stream(as_stored(tensor), target._handle)
