"""The simulator's hooks."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from devabs import BackendInfo, BackendUnavailable, UsageError, hookimpl
from devabs.overrides import Bindings, DeviceOpOverrides
from devabs_sim.bound_graph import SimBoundGraph
from devabs_sim.checker import Checker
from devabs_sim.errors import SimError, WrongDevice
from devabs_sim.graphs import Graph, Point
from devabs_sim.machine import Machine, Mark, Stream, merge

MEMORY = 64 << 30  # This counts bytes.


@dataclass(eq=False)
class Event:
    mark: Mark | Point | None = None


def _setting(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.strip().isdigit():
        raise BackendUnavailable(f"{name}={text!r} is not a whole number. Set it to one, or unset it")
    return int(text)


class SimBackend:
    def __init__(self) -> None:
        self.machine, self._checker = Machine(_setting("DEVABS_SIM_SEED", 0)), Checker()
        self._defaults = [Stream(index) for index in range(_setting("DEVABS_SIM_DEVICES", 2))]
        self._captures: dict[Stream, Graph] = {}
        self.free = MEMORY  # The program has set this for each device.
        self.watchers: list[Callable[[int], None]] = []

    @hookimpl
    def describe(self) -> BackendInfo:
        return BackendInfo(
            "sim", torch_device="cpu", contract=1, multi_stream_capture=True, binds=("draws", "relocation", "resizing")
        )

    @hookimpl
    def device_count(self) -> int:
        return len(self._defaults)

    @hookimpl
    def current_device(self) -> int:
        return self.machine.local.device

    @hookimpl
    def set_device(self, index: int) -> None:
        self.machine.local.device = index

    @hookimpl
    def new_stream(self, index: int) -> Stream:
        return Stream(index)

    @hookimpl
    def default_stream(self, index: int) -> Stream:
        return self._defaults[index]

    @hookimpl
    def current_stream(self, index: int) -> Stream:
        return self.machine.local.current.get(index) or self._defaults[index]

    @hookimpl
    def set_stream(self, stream: Stream) -> None:
        self.machine.local.current[stream.device] = stream

    @hookimpl
    def auto_streams(self) -> int:
        return 8

    @hookimpl
    def library_streams(self) -> int:
        return 4

    @hookimpl
    def launch(self, stream: Stream, fn: Callable[[], object]) -> None:
        if stream.device != self.current_device():
            raise WrongDevice(
                f"A launch on {stream} while sim:{self.current_device()} is current. "
                f"Put it under device_guard('sim:{stream.device}')."
            )
        if stream in self._captures:
            self._captures[stream].launch(stream, fn)
        else:
            self.machine.issue(stream, launch=fn)

    @hookimpl
    def drain(self, stream: Stream) -> None:
        self.machine.synchronize(self._mark(stream), orders=False)

    @hookimpl
    def observe(self, name: str, reads: Sequence[torch.Tensor], writes: Sequence[torch.Tensor], waits: bool) -> None:
        machine, stream = self.machine, self.current_stream(self.current_device())
        with machine.lock:
            if not machine.is_running(stream):
                merge(stream.clock, machine.host)
                machine.unsynchronized[stream] = None
            self._checker.observe(stream, name, reads, writes)
            if waits:
                merge(machine.host, stream.clock)

    def _mark(self, stream: Stream) -> Mark:
        if stream in self._captures:
            raise SimError(f"The host waits for {stream} while it is being captured. Wait after the capture.")
        return self.machine.mark(stream)

    @hookimpl
    def new_event(self) -> Event:
        return Event()

    @hookimpl
    def record_event(self, event: Event, stream: Stream) -> None:
        event.mark = self._captures[stream].record(stream) if stream in self._captures else self._mark(stream)

    @hookimpl
    def wait_event(self, stream: Stream, event: Event) -> None:
        if stream in self._captures:
            self._captures[stream].wait(stream, event.mark)
        elif event.mark is not None:
            self.machine.issue(stream, wait=_outside_capture(event.mark))

    @hookimpl
    def synchronize_event(self, event: Event) -> None:
        if event.mark is not None:
            self.machine.synchronize(_outside_capture(event.mark))

    @hookimpl
    def query_event(self, event: Event) -> bool:
        if event.mark is not None and (mark := _outside_capture(event.mark)).clock is None:
            mark.polls += 1
            with self.machine.lock:
                if mark.polls > 1:  # The first answer is always no, but a polling loop must end.
                    self.machine.step(mark)
            return False
        self.synchronize_event(event)
        return True

    @hookimpl
    def query_stream(self, stream: Stream) -> bool:
        with self.machine.lock:
            if stream.queue:
                if stream.polled == stream.queue[-1].issued:  # As for an event, the first answer runs nothing.
                    self.machine.step(Mark(stream))
                else:
                    stream.polled = stream.queue[-1].issued
                return False
        return self.query_event(Event(self._mark(stream)))

    @hookimpl
    def elapsed_time(self, start: Event, end: Event) -> float:
        marks = [event.mark for event in (start, end) if isinstance(event.mark, Mark) and event.mark.clock is not None]
        if len(marks) < 2:
            raise UsageError("elapsed_time needs two complete events. Record both, then synchronize the later one.")
        return (marks[1].time - marks[0].time) * 1000

    @hookimpl
    def synchronize_device(self, index: int) -> None:
        machine = self.machine
        with machine.lock:
            streams = [stream for stream in machine.unsynchronized if stream.device == index]
            marks = [machine.mark(stream) for stream in streams]
        for mark in marks:
            machine.finish(mark)
        for stream, mark in zip(streams, marks):
            machine.synchronize(mark)
            with machine.lock:
                if not stream.queue and stream.clock == mark.clock:
                    machine.unsynchronized.pop(stream, None)

    @hookimpl
    def capture(self, fn: Callable[[], object], streams: Sequence[Stream], index: int) -> Graph:
        graph, previous = Graph(streams), self.current_stream(index)
        self._captures.update(dict.fromkeys(streams, graph))
        self.set_stream(streams[0])
        try:
            fn()
        finally:
            self.set_stream(previous)
            for stream in streams:
                del self._captures[stream]
        graph.check_joined()
        return graph

    @hookimpl
    def replay(self, graph: Graph, stream: Stream) -> None:
        self.launch(stream, lambda: graph.run(self.machine, stream))

    @hookimpl
    def bind_graph(self, ops: DeviceOpOverrides, graph: Graph, bindings: Bindings, index: int) -> SimBoundGraph:
        return SimBoundGraph(ops, graph, bindings, index)

    @hookimpl
    def memory_info(self) -> tuple[int, int]:
        return self.free, MEMORY

    @hookimpl
    def watch_memory(self, failed: Callable[[int], None]) -> None:
        self.watchers.append(failed)

    @hookimpl
    def is_capturing(self, stream: Stream) -> bool:
        return stream in self._captures


def _outside_capture(mark: Mark | Point) -> Mark:
    if isinstance(mark, Point):
        raise SimError("This event was last recorded inside a capture, so it stands for nothing. Record it again.")
    return mark
