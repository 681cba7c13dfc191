"""Rules for the current device, and for backends that have several."""

import contextlib

from devabs.testing.controls import without
from devabs.testing.probe import Probe, in_new_thread
from devabs.testing.rules.rule import expect, rule


@rule("set_device current_device")
def each_device_can_be_current(p: Probe) -> None:
    """Each device that device_count counts is current once it is set."""
    for index in reversed(range(p.ops.device_count())):
        p.ops.set_device(index)
        expect(p.ops.current_device() == index, f"{index} was set, and {p.ops.current_device()!r} is current")


@rule("device_guard")
def a_guard_lets_exceptions_through(p: Probe) -> None:
    """A guard makes its device current, and hides no exception."""
    with contextlib.suppress(LookupError):
        with p.ops.device_guard(0):
            expect(p.ops.current_device() == 0, "another device is current inside it")
            raise LookupError
        expect(False, "it swallowed an exception")


@rule("device_guard", needs="two_devices")
def a_guard_restores_the_device(p: Probe) -> None:
    """Guards nest, and each restores the previous device however it is left."""
    with p.ops.device_guard(1):
        expect(p.ops.current_device() == 1, "its device is not current inside it")
        with p.ops.device_guard(0):
            expect(p.ops.current_device() == 0, "an inner guard's device is not current")
        expect(p.ops.current_device() == 1, "an inner guard did not restore the outer one's device")
    expect(p.ops.current_device() == 0, "it did not restore the device")
    with contextlib.suppress(LookupError), p.ops.device_guard(1):
        raise LookupError
    expect(p.ops.current_device() == 0, "it did not restore the device after an exception")


@rule("set_device current_device", needs="two_devices")
def each_thread_has_its_current_device(p: Probe) -> None:
    """set_device affects its own thread alone."""
    p.ops.set_device(0)
    in_new_thread(lambda: p.ops.set_device(1))
    expect(p.ops.current_device() == 0, "another thread's set_device changed this thread's device")


@rule("new_stream set_stream current_stream", needs="two_devices")
def each_device_has_its_current_stream(p: Probe) -> None:
    """A stream belongs to the device that it was made for, and setting it leaves other devices' streams alone."""
    before, stream = p.ops.current_stream(0), p.ops.new_stream(1, 0)
    p.ops.set_stream(stream)
    expect(p.ops.current_stream(1) == stream, "it is not current on its device")
    expect(p.ops.current_stream(0) == before, "it became current on another device")


@rule("wait_event synchronize_device", needs="two_devices", control=without("wait_event"))
def a_wait_orders_two_devices(p: Probe) -> None:
    """A stream can wait for an event of another device, and the host for either device."""
    producer, consumer, cell = p.stream(0), p.stream(1), p.cell()
    value = p.produce(producer, cell)
    p.ops.wait_event(consumer, p.recorded(producer))
    p.ops.synchronize_device(1)
    expect(cell.item() == value, "the second device was idle before the work that it waited for was done")
