"""Graph capture, with CUDA's rules: other streams enter by waiting for the first, and must be joined again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from devabs_sim.errors import SimError
from devabs_sim.machine import Machine, Mark, Stream


@dataclass(eq=False)
class Point:
    """What an event stands for while it is recorded inside a capture."""

    graph: "Graph"
    launches: frozenset[int]  # These come before it.


class Graph:
    def __init__(self, streams: Sequence[Stream]) -> None:
        self._lanes = {stream: Stream(stream.device) for stream in streams}  # This is what a replay runs on.
        self._origin = streams[0]
        self._after: dict[Stream, frozenset[int]] = {streams[0]: frozenset()}
        self._nodes: list[tuple[str, Stream, object]] = []

    def _add(self, kind: str, stream: Stream, what: object) -> None:
        if stream not in self._after:
            raise SimError(f"{stream} is used in a capture that it has not entered. Make it wait for the first stream.")
        self._nodes.append((kind, self._lanes[stream], what))

    def launch(self, stream: Stream, fn: Callable[[], object]) -> None:
        self._add("launch", stream, fn)
        self._after[stream] |= {len(self._nodes)}

    def record(self, stream: Stream) -> Point:
        self._add("record", stream, point := Point(self, self._after.get(stream, frozenset())))
        return point

    def wait(self, stream: Stream, point: object) -> None:
        if not (isinstance(point, Point) and point.graph is self):
            raise SimError("A captured stream waits for an event from outside the capture. Wait before capturing.")
        self._after[stream] = self._after.get(stream, frozenset()) | point.launches
        self._add("wait", stream, point)

    def check_joined(self) -> None:
        for stream, launches in self._after.items():
            if not launches <= self._after[self._origin]:
                raise SimError(f"The capture ends with work unjoined on {stream}. Make the first stream wait for it.")

    def run(self, machine: Machine, stream: Stream) -> None:
        """Run as the current launch of ``stream``."""
        origin, marks = self._lanes[self._origin], dict[object, Mark]()
        machine.issue(origin, wait=machine.mark(stream))
        for kind, target, what in self._nodes:
            if kind == "record":
                marks[what] = machine.mark(target)
            else:
                machine.issue(target, **{kind: marks[what] if kind == "wait" else what})
        machine.issue(stream, wait=machine.mark(origin))
