"""Rules for backends whose kernels run on the host."""

import contextlib
import time

from devabs.testing.controls import without
from devabs.testing.probe import Probe
from devabs.testing.rules.rule import expect, rule


@rule("launch drain", needs="launch", control=without("drain"))
def launches_run_in_order(p: Probe) -> None:
    """A stream runs each launch once, one after another, and all are done when drain returns."""
    stream, order = p.stream(), list[int]()

    def work(number: int) -> None:
        time.sleep(0.01 * (4 - number))
        order.append(number)

    for number in range(4):
        p.ops.launch(stream, lambda number=number: work(number))
    p.ops.drain(stream, 0)
    expect(order == [0, 1, 2, 3], f"four launches had run as {order}")


@rule("launch", needs="launch")
def a_launch_has_its_stream_current(p: Probe) -> None:
    """Inside a launch its stream and device are current, and the caller's stay as they were."""
    index = p.ops.device_count() - 1
    stream, before, seen = p.stream(index), p.ops.current_stream(index), []
    p.ops.set_device(index)
    p.ops.launch(stream, lambda: seen.append((p.ops.current_device(), p.ops.current_stream(index))))
    p.finish(stream, index)
    expect(seen == [(index, stream)], f"a launch on {stream!r} saw {seen}")
    expect(p.ops.current_stream(index) == before, "it changed the caller's stream")


@rule("launch", needs="launch")
def a_launch_can_use_its_own_stream(p: Probe) -> None:
    """Where a launch uses its own stream, that work happens at once."""
    stream, order = p.stream(), list[str]()

    def outer() -> None:
        p.ops.launch(stream, lambda: order.append("inner"))
        p.ops.drain(stream, 0)
        order.append("outer")

    p.ops.launch(stream, outer)
    p.finish(stream)
    expect(order == ["inner", "outer"], f"they ran as {order}")


@rule("launch", needs="launch streams", control=without("wait_event"))
def a_launch_can_use_another_stream(p: Probe) -> None:
    """A launch can queue work on another stream and wait for it, while the host waits for that launch."""
    outer, inner, cell, seen = p.stream(), p.stream(), p.cell(), []

    def work() -> None:
        time.sleep(0.01)  # The host is then waiting.
        p.ops.launch(inner, lambda: seen.append(p.ops.current_stream(0) == inner))
        value = p.produce(inner, cell)
        p.ops.wait_event(outer, p.recorded(inner))
        seen.append(cell.item() == value)
        p.finish(inner)

    p.ops.launch(outer, work)
    p.finish(outer)
    expect(seen == [True, True], "that work did not run on the other stream, or the wait for it returned early")


@rule("launch synchronize_device", needs="launch")
def an_exception_reaches_a_device_wait(p: Probe) -> None:
    """A wait for the device raises a launch's exception, once."""
    with contextlib.suppress(ZeroDivisionError):
        p.ops.launch(stream := p.stream(), lambda: 1 / 0)
        p.ops.synchronize_device(0)
        expect(False, f"the exception on {stream!r} was lost")


@rule("launch synchronize_event", needs="launch")
def an_exception_reaches_the_host(p: Probe) -> None:
    """A launch's exception is raised, once, by the next host wait that depends on it."""
    failing, waiting = p.stream(), p.stream()
    try:
        p.ops.launch(failing, lambda: 1 / 0)
        p.ops.wait_event(waiting, p.recorded(failing))
        p.ops.synchronize_event(p.recorded(waiting))
    except ZeroDivisionError:
        value = p.produce(failing, cell := p.cell())
        p.finish(failing)
        expect(cell.item() == value, "the stream ran nothing afterwards")
    else:
        expect(False, "the exception was lost")


@rule("observe", needs="observe")
def ordered_accesses_are_accepted(p: Probe) -> None:
    """Accesses that an event orders are not reported, and the tensors are left alone."""
    first, second, cell = p.stream(), p.stream(), p.cell()
    p.queue(first, lambda: p.ops.observe("write", [], [cell], False))
    p.ops.wait_event(second, p.recorded(first))
    p.queue(second, lambda: p.ops.observe("read", [cell], [], False))
    p.finish(second)
    expect(cell.item() == 0, "it changed a tensor")
