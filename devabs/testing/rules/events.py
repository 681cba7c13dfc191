"""Rules for events, and for waiting on the host."""

import time
from collections.abc import Callable

import torch

from devabs.testing.probe import DELAY, Probe
from devabs.testing.rules.rule import expect, rule


@rule("new_event")
def a_new_event_is_complete(p: Probe) -> None:
    """Nothing blocks on an event that was never recorded, and recording one event does not affect another."""
    first, second, stream, cell = p.ops.new_event(0, False), p.ops.new_event(0, False), p.stream(), p.cell()
    p.ops.wait_event(stream, first)
    p.ops.synchronize_event(first)
    expect(p.ops.query_event(first), "it is reported as incomplete")
    value = p.produce(stream, cell)
    p.ops.record_event(first, stream)
    p.ops.record_event(second, p.stream())
    p.ops.synchronize_event(first)
    expect(cell.item() == value, "recording a second event replaced the first one's record")


@rule("record_event synchronize_event")
def an_event_covers_earlier_work(p: Probe) -> None:
    """Once the host has waited for an event, the work queued before its record is done."""
    value = p.produce(stream := p.stream(), cell := p.cell())
    p.ops.synchronize_event(p.recorded(stream))
    expect(cell.item() == value, "the wait returned before the work was done")


@rule("record_event")
def a_record_replaces_the_last(p: Probe) -> None:
    """An event that is recorded again stands for the new record."""
    stream, cell = p.stream(), p.cell()
    p.ops.synchronize_event(event := p.recorded(stream))
    value = p.produce(stream, cell)
    p.ops.record_event(event, stream)
    p.ops.synchronize_event(event)
    expect(cell.item() == value, "it still stood for the first record")


@rule("wait_event")
def a_wait_orders_two_streams(p: Probe) -> None:
    """Work queued after a wait runs after the work before the event's record, through a third stream too."""
    for count in (2, 3):
        streams, cell, seen = [p.stream() for _ in range(count)], p.cell(), p.cell()
        value = p.produce(streams[0], cell)
        for earlier, later in zip(streams, streams[1:]):
            p.ops.wait_event(later, p.recorded(earlier))
        p.copy(streams[-1], cell, seen)
        p.finish(streams[-1])
        expect(seen.item() == value, f"the consumer ran before its producer, in a chain of {count} streams")


@rule("wait_event")
def a_later_record_does_not_move_a_wait(p: Probe) -> None:
    """A wait is for the record that the event had when the wait was queued."""
    producer, consumer, idle, cell, seen = p.stream(), p.stream(), p.stream(), p.cell(), p.cell()
    p.queue(producer, p.delay())
    value = p.produce(producer, cell)
    p.queue(consumer, p.delay())  # so that the wait is still queued when the event is recorded again
    p.ops.wait_event(consumer, event := p.recorded(producer))
    p.ops.record_event(event, idle)
    p.copy(consumer, cell, seen)
    p.finish(consumer)
    expect(seen.item() == value, "the wait followed a record that came after it")


@rule("synchronize_stream")
def the_host_waits_for_a_stream(p: Probe) -> None:
    """It returns once the stream's work is done."""
    value = p.produce(stream := p.stream(), cell := p.cell())
    p.ops.synchronize_stream(stream, 0)
    expect(cell.item() == value, "it returned before the work was done")


@rule("synchronize_device")
def the_host_waits_for_every_stream(p: Probe) -> None:
    """It returns once the work of all of the device's streams is done."""
    streams, cells = [p.stream(), p.stream()], [p.cell(), p.cell()]
    p.queue(streams[0], p.delay())
    values = [p.produce(stream, cell) for stream, cell in zip(streams, cells)]
    p.ops.synchronize_device(0)
    expect([cell.item() for cell in cells] == values, "it returned while a stream still had work")


def _polled(is_done: Callable[[], bool], cell: torch.Tensor, value: int) -> None:
    while not is_done():
        time.sleep(0.001)
    expect(cell.item() == value, "it answered True before the work was done")


@rule("query_event", needs="query")
def an_event_answers_truthfully(p: Probe) -> None:
    """The answer becomes True once the work is done, and no sooner."""
    value = p.produce(stream := p.stream(), cell := p.cell())
    event = p.recorded(stream)
    _polled(lambda: p.ops.query_event(event), cell, value)


@rule("query_stream")
def a_stream_answers_truthfully(p: Probe) -> None:
    """The answer becomes True once the stream is idle, and no sooner."""
    value = p.produce(stream := p.stream(), cell := p.cell())
    _polled(lambda: p.ops.query_stream(stream, 0), cell, value)


@rule("elapsed_time", needs="timing")
def time_is_in_milliseconds(p: Probe) -> None:
    """The time from one event to the next is that of the work between them, in milliseconds."""
    stream, delay = p.stream(), p.delay()
    began = time.perf_counter()
    start = p.recorded(stream, timing=True)
    p.queue(stream, delay)
    p.ops.synchronize_event(end := p.recorded(stream, timing=True))
    on_host, measured = (time.perf_counter() - began) * 1000, p.ops.elapsed_time(start, end)
    expect(DELAY * 5 < measured < 2 * on_host, f"it gave {measured!r} for work that took {on_host:.0f} ms on the host")
