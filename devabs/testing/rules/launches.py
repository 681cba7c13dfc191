"""Rules for backends whose kernels run on the host."""

import time

from devabs.testing.probe import Probe
from devabs.testing.rules.rule import expect, rule


@rule("launch drain", needs="launch")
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


@rule("launch", needs="launch")
def an_exception_reaches_the_host(p: Probe) -> None:
    """A launch's exception is raised, once, by the next host wait that depends on it."""
    failing, waiting = p.stream(), p.stream()
    try:
        p.ops.launch(failing, lambda: 1 / 0)
        p.ops.wait_event(waiting, p.recorded(failing))
        p.finish(waiting)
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
