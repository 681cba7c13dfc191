"""Rules for what a backend is, and for making, naming and setting streams."""

import torch

from devabs.errors import DeviceError
from devabs.runtime.streams import id_of
from devabs.testing.controls import without
from devabs.testing.probe import Probe, in_new_thread
from devabs.testing.rules.rule import Inapplicable, expect, rule


@rule("describe device_count")
def the_backend_is_what_it_says(p: Probe) -> None:
    """The backend's answers do not change, and each device that it counts has tensors and a current stream."""
    count = p.ops.device_count()
    expect(type(count) is int and count == p.ops.device_count(), f"device_count gave {count!r}")
    expect(p.ops.describe() == p.ops.info, "describe gave two different answers")
    for index in range(count):
        p.cell(index)
        p.ops.current_stream(index)


@rule("codegen_imports")
def the_imports_run(p: Probe) -> None:
    """The text is Python that runs by itself."""
    exec(p.ops.codegen_imports(), {})


@rule("new_stream", needs="streams")
def a_new_stream_is_new(p: Probe) -> None:
    """A new stream differs from the current one and from the last, is hashable, and does not become current."""
    before = p.ops.current_stream(0)
    first, second = p.ops.new_stream(0, 0), p.ops.new_stream(0, 0)
    expect(len({before, first, second}) == 3, "two of three streams are equal")
    expect(p.ops.current_stream(0) == before, "making a stream changed the current one")


@rule("set_stream current_stream")
def the_stream_set_is_current(p: Probe) -> None:
    """After set_stream, current_stream equals that stream and hashes like it."""
    for stream in (p.stream(), p.stream(), p.ops.current_stream(0)):
        p.ops.set_stream(stream)
        current = p.ops.current_stream(0)
        expect(current == stream, f"{stream!r} was set, and {current!r} is current")
        expect(hash(current) == hash(stream), "equal streams have different hashes")


@rule("set_stream current_stream")
def each_thread_has_its_current_stream(p: Probe) -> None:
    """A new thread starts on the default stream, and set_stream affects its own thread alone."""
    default, mine, theirs = p.ops.current_stream(0), p.stream(), p.stream()
    p.ops.set_stream(mine)
    expect(in_new_thread(lambda: p.ops.current_stream(0)) == default, "a new thread started on another stream")
    in_new_thread(lambda: p.ops.set_stream(theirs))
    expect(p.ops.current_stream(0) == mine, "another thread's set_stream changed this thread's stream")


@rule("default_stream", needs="default_stream")
def the_default_stream_stays(p: Probe) -> None:
    """The default stream is the one that a thread starts on, whichever is current."""
    first = p.ops.current_stream(0)
    p.ops.set_stream(p.stream())
    expect(p.ops.default_stream(0) == first, "it is not the stream that this thread started on")


@rule("current_stream")
def a_stream_has_one_id(p: Probe) -> None:
    """Without a native_handle, current_stream gives the very object that was set."""
    p.ops.set_stream(stream := p.stream())
    expect(id_of(p.ops, p.ops.current_stream(0)) == id_of(p.ops, stream), "one stream has two ids")


@rule("native_handle", needs="native_handle streams")
def a_handle_names_one_stream(p: Probe) -> None:
    """A handle is an integer, equal for equal streams and different for others. If there is none, it raises."""
    first, second = p.stream(), p.stream()
    p.ops.set_stream(first)
    try:
        handle = p.ops.native_handle(first)
    except DeviceError as reason:
        raise Inapplicable(str(reason)) from reason
    expect(type(handle) is int, f"it gave {handle!r}")
    expect(handle == p.ops.native_handle(p.ops.current_stream(0)), "one stream has two handles")
    expect(handle != p.ops.native_handle(second), "two streams share a handle")


@rule("native_types", needs="native")
def streams_and_events_are_torchs(p: Probe) -> None:
    """The backend's streams and events are of the classes that it names, and torch shares its current stream."""
    stream_type, event_type = p.ops.native_types()
    p.ops.set_stream(stream := p.stream())
    expect(isinstance(stream, stream_type) and isinstance(stream, torch.Stream), f"a stream is a {type(stream)}")
    expect(isinstance(p.event(), event_type), "an event is of another class")
    theirs = getattr(getattr(torch, p.ops.info.torch_device), "current_stream", torch.accelerator.current_stream)
    expect(theirs(0).stream_id == stream.stream_id, "torch has another current stream")


@rule("priority_range", needs="priorities")
def each_priority_makes_a_stream(p: Probe) -> None:
    """The range is two integers, and a stream of either priority runs work."""
    least, most = p.ops.priority_range()
    for priority in (least, most):
        expect(type(priority) is int, f"it gave {priority!r}")
        value = p.produce(stream := p.ops.new_stream(0, priority), cell := p.cell())
        p.finish(stream)
        expect(cell.item() == value, f"a stream of priority {priority} did not run its work")


@rule("side_stream", needs="streams")
def side_streams_differ_and_run_work(p: Probe) -> None:
    """Each side stream is distinct from the others and from the current stream, and runs work."""
    sides = [p.ops.side_stream(0) for _ in range(8)]
    expect(len({*sides, p.ops.current_stream(0)}) == 9, "two of nine streams are equal")
    value = p.produce(sides[0], cell := p.cell())
    p.finish(sides[0])
    expect(cell.item() == value, "the work did not run")


@rule("auto_streams")
def the_stream_budget_is_a_count(p: Probe) -> None:
    """The answer is a whole number from 1."""
    for replayed in (False, True):
        count = p.ops.auto_streams(replayed)
        expect(type(count) is int and count >= 1, f"it gave {count!r}")


@rule("library_streams")
def the_library_budget_is_a_count(p: Probe) -> None:
    """The answer is None or a whole number from 1."""
    count = p.ops.library_streams(0)
    expect(count is None or (type(count) is int and count >= 1), f"it gave {count!r}")


@rule("record_stream", needs="record_stream streams", control=without("record_stream"))
def recorded_memory_is_not_reused_early(p: Probe) -> None:
    """A freed tensor keeps its memory until the recorded stream has done its work."""
    side, seen = p.stream(), p.cell()
    tensor = p.cell().fill_(7)
    tensor.item()
    p.produce(side, p.cell())
    p.copy(side, tensor, seen)
    p.ops.record_stream(tensor, side)
    del tensor
    others = [torch.full((1,), -1.0, device=p.place()) for _ in range(64)]
    p.finish(side)
    expect(seen.item() == 7, f"its memory went to one of {len(others)} later tensors while the stream still needed it")
