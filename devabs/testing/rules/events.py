"""Rules for events, and for waiting on the host."""

import time
from collections.abc import Callable
from typing import Any

import torch

from devabs.testing.controls import instead, without
from devabs.testing.probe import Probe
from devabs.testing.rules.rule import expect, rule

_TRIES = 5


@rule("new_event", control=without("synchronize_event"))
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


@rule("record_event synchronize_event", control=without("synchronize_event"))
def an_event_covers_earlier_work(p: Probe) -> None:
    """Once the host has waited for an event, the work queued before its record is done."""
    value = p.produce(stream := p.stream(), cell := p.cell())
    p.ops.synchronize_event(p.recorded(stream))
    expect(cell.item() == value, "the wait returned before the work was done")


@rule("record_event", control=without("record_event"))
def a_record_replaces_the_last(p: Probe) -> None:
    """An event that is recorded again stands for the new record."""
    stream, cell = p.stream(), p.cell()
    p.ops.synchronize_event(event := p.recorded(stream))
    value = p.produce(stream, cell)
    p.ops.record_event(event, stream)
    p.ops.synchronize_event(event)
    expect(cell.item() == value, "it still stood for the first record")


@rule("wait_event", needs="streams", control=without("wait_event"))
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


@rule("wait_event", needs="streams", control=without("wait_event"))
def a_later_record_does_not_move_a_wait(p: Probe) -> None:
    """A wait is for the record that the event had when the wait was queued."""
    producer, consumer, idle, cell, seen = p.stream(), p.stream(), p.stream(), p.cell(), p.cell()
    p.queue(producer, p.delay())
    value = p.produce(producer, cell)
    p.queue(consumer, p.delay())  # The wait is then still queued when the event is recorded again.
    p.ops.wait_event(consumer, event := p.recorded(producer))
    p.ops.record_event(event, idle)
    p.copy(consumer, cell, seen)
    p.finish(consumer)
    expect(seen.item() == value, "the wait followed a record that came after it")


@rule("synchronize_stream", control=without("synchronize_stream"))
def the_host_waits_for_a_stream(p: Probe) -> None:
    """It returns once the stream's work is done."""
    value = p.produce(stream := p.stream(), cell := p.cell())
    p.ops.synchronize_stream(stream, 0)
    expect(cell.item() == value, "it returned before the work was done")


@rule("synchronize_device", control=without("synchronize_device"))
def the_host_waits_for_every_stream(p: Probe) -> None:
    """It returns once all of the device's work is done: on the default stream, on side streams and on dropped ones."""
    kept = {"an older": p.stream(), "a side": p.ops.side_stream(0), "the default": p.ops.current_stream(0)}
    for kind in (*kept, "a dropped"):
        value = p.produce(kept[kind] if kind in kept else p.stream(), cell := p.cell())
        p.ops.synchronize_device(0)
        expect(p.read(cell) == value, f"it returned while {kind} stream still had work")


def _polled(is_done: Callable[[], bool], cell: torch.Tensor, value: int) -> None:
    while not is_done():
        time.sleep(0.001)
    expect(cell.item() == value, "it answered True before the work was done")


@rule("query_event", needs="query", control=without("query_event", True))
def an_event_answers_truthfully(p: Probe) -> None:
    """The answer becomes True once the work is done, and no sooner."""
    value = p.produce(stream := p.stream(), cell := p.cell())
    event = p.recorded(stream)
    _polled(lambda: p.ops.query_event(event), cell, value)


@rule("query_stream", control=without("query_stream", True))
def a_stream_answers_truthfully(p: Probe) -> None:
    """The answer becomes True once the stream is idle, and no sooner."""
    value = p.produce(stream := p.stream(), cell := p.cell())
    _polled(lambda: p.ops.query_stream(stream, 0), cell, value)


def _at_once(p: Probe, ask: Callable[[Any, Any], object]) -> None:
    """The best of several tries, since the host may be held up in one."""
    for _ in range(_TRIES):
        stream, delay = p.stream(), p.delay()
        began = time.perf_counter()
        p.queue(stream, delay)
        event, asked = p.recorded(stream), time.perf_counter()
        ask(stream, event)
        took = time.perf_counter() - asked
        p.finish(stream)
        if took < max(0.003, (time.perf_counter() - began) / 3):
            return
    expect(False, f"it blocked for {took * 1000:.0f} ms, until the work was done")


@rule("query_event", needs="query", control=instead(query_event=lambda p, event: p.plain.synchronize_event(event)))
def an_event_answers_at_once(p: Probe) -> None:
    """A query does not wait for the work."""
    _at_once(p, lambda stream, event: p.ops.query_event(event))


@rule("query_stream", needs="query", control=instead(query_stream=lambda p, stream, index: p.finish(stream)))
def a_stream_answers_at_once(p: Probe) -> None:
    """A query does not wait for the work."""
    _at_once(p, lambda stream, event: p.ops.query_stream(stream, 0))


@rule("elapsed_time", needs="timing")
def time_is_in_milliseconds(p: Probe) -> None:
    """The time from one event to the next is that of the work between them, in milliseconds."""
    stream, delay = p.stream(), p.delay()
    for _ in range(_TRIES):
        began = time.perf_counter()
        start = p.recorded(stream, timing=True)
        p.queue(stream, delay)
        p.ops.synchronize_event(end := p.recorded(stream, timing=True))
        on_host, measured = (time.perf_counter() - began) * 1000, p.ops.elapsed_time(start, end)
        if on_host / 4 < measured < 1.5 * on_host:
            return
    expect(False, f"it gave {measured!r} for work that took {on_host:.0f} ms on the host")
