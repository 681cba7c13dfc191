"""Rules for what a backend offers to native code."""

import contextlib
import functools

from devabs.abi.layout import Table, call
from devabs.abi.root import table_of
from devabs.errors import DeviceError
from devabs.runtime.streams import id_of, wrap_stream
from devabs.testing.probe import Probe
from devabs.testing.rules.rule import expect, rule


@rule("abi_table", needs="native_abi")
def the_table_agrees_with_the_hooks(p: Probe) -> None:
    """It has the backend's name, sees and sets what the hooks do, and refuses a device that is not there."""
    ops, last = p.ops, p.ops.device_count() - 1
    c = functools.partial(call, address := table_of(ops))
    expect(Table.from_address(address).name.decode() == ops.name, "it has another name")
    guard = c("guard_create", 0)
    c("guard_set_index", guard, last)
    expect(ops.current_device() == c("current_device") == last, "the guard's device is not current")
    c("guard_delete", guard)
    expect(ops.current_device() == 0, "the guard did not restore the device")
    with p.on(stream := p.stream(last), last):
        handle = c("current_stream", last)
    found = [c(f"stream_{what}", handle) for what in ("device", "id")]
    expect(found == [last, id_of(ops, stream)], "it describes the current stream otherwise")
    with contextlib.suppress(DeviceError):  # There is none.
        expect(ops.native_handle(stream) == (c("stream_native_handle", handle) or 0), "it gives another native handle")
    with p.on(p.stream(last), last), ops.device_guard(0):
        c("set_stream", handle)
        expect(ops.current_stream(last) == stream, "the stream that it set is not current")
        expect(ops.current_device() == 0, "setting a stream changed the device")
    c("stream_delete", handle)
    with contextlib.suppress(DeviceError):
        c("guard_create", last + 1)
        expect(False, "it made a guard for a device that is not there")


@rule("abi_table", needs="native_abi streams", control="a_wait_orders_two_streams")
def the_tables_events_order_streams(p: Probe) -> None:
    """A wait holds a stream until the record is reached, even if the event is deleted before that."""
    c, source, target = functools.partial(call, table_of(p.ops)), p.cell(), p.cell()
    producer, consumer = (wrap_stream(p.ops, 0, p.stream()) for _ in range(2))
    handles, event = [c("stream_from_id", 0, s.stream_id) for s in (producer, consumer)], c("event_create", 0)
    value = p.produce(producer._handle, source)
    c("event_record", event, handles[0])
    c("event_wait", event, handles[1])
    c("event_delete", event)
    p.copy(consumer._handle, source, target)
    p.finish(consumer._handle)
    expect(target.item() == value, "the consumer ran before the producer")
    for handle in handles:
        c("stream_delete", handle)
