"""Streams whose work runs only when the host waits, in an order chosen to expose missing waits."""

from __future__ import annotations

import itertools
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from devabs_sim.errors import Deadlock

Clock = dict[int, int]  # For each stream's number, a clock says how many of its accesses are known to be done.

_numbers = itertools.count()


def merge(into: Clock, other: Clock) -> None:
    into.update({stream: count for stream, count in other.items() if count > into.get(stream, 0)})


@dataclass(eq=False)
class Mark:
    """A point in a stream's work."""

    stream: Stream | None
    clock: Clock | None = None  # This is set once it is reached.
    errors: list[list[BaseException]] = field(default_factory=list)
    time: float = 0.0
    polls: int = 0


@dataclass(eq=False)
class Item:
    issued: int
    host: Clock  # This is what the host had waited for when it issued this.
    launch: Callable[[], object] | None = None
    record: Mark | None = None
    wait: Mark | None = None


class Stream:
    def __init__(self, device: int) -> None:
        self.device, self.number = device, next(_numbers)
        self.queue: deque[Item] = deque()
        self.clock: Clock = {}
        self.errors: list[list[BaseException]] = []  # Each is in a list, which whoever raises it empties.
        self.thread: int | None = None  # This is who is running its launch.
        self.polled = -1  # This is when its last item had been issued, at the last query.

    def __repr__(self) -> str:
        return f"stream {self.number} of sim:{self.device}"


class Local(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.current: dict[int, Stream] = {}
        self.running: tuple[Stream, ...] = ()


class Machine:
    def __init__(self, seed: int) -> None:
        self.random, self.local = random.Random(seed), Local()
        self.lock = threading.Condition()
        # One clock for all threads, since we cannot see them synchronise with each other.
        self.host: Clock = {}
        self.unfinished: dict[Stream, None] = {}
        self.unsynchronized: dict[Stream, None] = {}
        self._issued = itertools.count()

    def is_running(self, stream: Stream) -> bool:
        return stream in self.local.running

    def issue(self, stream: Stream, **what: object) -> None:
        with self.lock:
            self.unsynchronized[stream] = None
            item = Item(next(self._issued), dict(self.host), **what)  # type: ignore[arg-type]
            inline = self.is_running(stream)
            idle = not stream.queue and stream.thread is None
            if not inline and not (idle and item.launch is None and self._can_start(item)):
                stream.queue.append(item)
                self.unfinished[stream] = None
                return
        if item.wait:
            self.finish(item.wait)
        if item.launch:
            item.launch()
        else:
            with self.lock:
                self._pass(stream, item)

    def mark(self, stream: Stream) -> Mark:
        self.issue(stream, record=(mark := Mark(stream)))
        return mark

    def finish(self, mark: Mark) -> None:
        """Run work until the mark is reached."""
        with self.lock:
            while mark.clock is None:
                if not self.step(mark):
                    busy = any(s.thread not in (None, threading.get_ident()) for s in self._needed_for(mark))
                    if not busy:
                        raise Deadlock(
                            f"Deadlock: the host waits for {mark.stream}, which waits for the launch that is "
                            "doing the waiting. Move that wait out of the launch."
                        )
                    self.lock.wait(0.1)

    def step(self, towards: Mark) -> bool:
        """Run one item. Mostly it is the one issued last, so that consumers overtake their producers."""
        # Inside a launch, only what it waits for: anything else would run on top of it, and might wait for it.
        streams = self._needed_for(towards) if self.local.running else self.unfinished
        ready = [s for s in streams if s.thread is None and s.queue and self._can_start(s.queue[0])]
        if not ready:
            return False
        latest = max(ready, key=lambda s: s.queue[0].issued)
        stream = latest if self.random.random() < 0.75 else self.random.choice(ready)
        item = stream.queue.popleft()
        self._pass(stream, item)
        if item.launch:
            self._launch(stream, item.launch)
        if not stream.queue:
            self.unfinished.pop(stream, None)
        self.lock.notify_all()
        return True

    def _needed_for(self, mark: Mark) -> list[Stream]:
        found: dict[Stream, None] = {}
        pending, seen = [mark], set()
        while pending:
            if (goal := pending.pop()) in seen or goal.clock is not None or goal.stream is None:
                continue
            seen.add(goal)
            found[goal.stream] = None
            ahead = itertools.takewhile(lambda item: item.record is not goal, goal.stream.queue)
            pending += [item.wait for item in ahead if item.wait]
        return list(found)

    def _can_start(self, item: Item) -> bool:
        return item.wait is None or item.wait.clock is not None

    def _pass(self, stream: Stream, item: Item) -> None:
        merge(stream.clock, item.host)
        if item.wait:
            merge(stream.clock, item.wait.clock or {})
            stream.errors += [error for error in item.wait.errors if error and error not in stream.errors]
        if item.record:
            stream.errors = [error for error in stream.errors if error]
            item.record.errors, item.record.time = list(stream.errors), time.perf_counter()
            item.record.clock, item.record.stream = dict(stream.clock), None

    def _launch(self, stream: Stream, fn: Callable[[], object]) -> None:
        local = self.local
        saved = local.device, local.current, local.running
        local.device, local.current = stream.device, {**local.current, stream.device: stream}
        local.running, stream.thread = (*local.running, stream), threading.get_ident()
        self.lock.release()
        try:
            fn()
        except Exception as error:
            stream.errors.append([error])
        finally:
            self.lock.acquire()
            stream.thread = None
            local.device, local.current, local.running = saved

    def synchronize(self, mark: Mark, orders: bool = True) -> None:
        """Wait on the host. Unless it ``orders``, later work on other streams learns nothing from that."""
        self.finish(mark)
        with self.lock:
            if orders:
                merge(self.host, mark.clock or {})
            for error in mark.errors:
                if error:
                    raise error.pop()
