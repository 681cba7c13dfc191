"""Happens-before in a placed program, as it is issued."""

from collections import defaultdict
from collections.abc import Sequence

from devabs.ir.trace import DeviceKey, Op


class Clocks:
    """A point in time is the set of work known to be done, as the bits of an integer."""

    def __init__(self, devices: Sequence[DeviceKey], host_streams: frozenset[int] = frozenset()) -> None:
        self._devices, self._host_streams = devices, host_streams
        self._streams: dict[int | None, int] = defaultdict(int)
        self._events: dict[int | None, int] = defaultdict(int)
        self._host = 0  # What the host has waited for precedes all that it issues.

    def now(self, stream: int | None) -> int:
        return self._streams[stream] | self._host

    def learn(self, stream: int | None, done: int) -> None:
        self._streams[stream] |= done

    def issue(self, op: Op, bit: int, host_waits: bool = True) -> None:
        if op.operation == "record":
            self._events[op.event] = self.now(op.stream)
        elif op.operation == "wait":
            self.learn(op.stream, self._events[op.event])
        elif op.work is not None:
            self.learn(op.stream, bit)
            if op.stream is None or (host_waits and (op.work.waits or op.stream in self._host_streams)):
                self._host |= self.now(op.stream)
            if host_waits and op.work.holds_streams:  # It may join any stream, so no race past it is provable.
                for done in self._streams.values():
                    self._host |= done
        elif op.operation == "synchronize_device" and op.stream is not None:
            for stream, device in enumerate(self._devices):
                self._host |= self._streams[stream] if device == self._devices[op.stream] else 0
        elif op.operation.startswith(("synchronize", "query")):
            # After a query, the program may know that the work is done. No race past one is provable.
            self._host |= self._events[op.event] if op.stream is None else self._streams[op.stream]
