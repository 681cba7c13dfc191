"""Streams and events made of threads and futures."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from devabs.errors import UsageError


@dataclass(eq=False)
class _Failure:
    """An exception on its way, along records and waits, to the first host wait that depends on it."""

    error: BaseException
    raised: bool = False


Mark = Future[tuple[float, tuple[_Failure, ...]]]


class _Local(threading.local):
    current: ThreadStream | None = None
    worker_of: ThreadStream | None = None


local = _Local()
_lock = threading.Lock()
_streams: weakref.WeakSet[ThreadStream] = weakref.WeakSet()
_failed: set[ThreadStream] = set()  # These are kept alive, so that a device synchronize still finds their exceptions.


def streams() -> list[ThreadStream]:
    with _lock:
        return list(_streams)


def idle_workers() -> list[threading.Thread]:
    """Return the threads of the streams that have no work."""
    return [thread for stream in streams() if stream._ready() for thread in stream._worker._threads]


class ThreadStream:
    """A queue with one worker, which starts on first use and ends with the stream."""

    def __init__(self) -> None:
        self._reset()
        with _lock:
            _streams.add(self)

    def _reset(self) -> None:
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="devabs-stream")
        self._order = threading.Lock()
        self._last: Future[None] | Mark | None = None
        self._failures: tuple[_Failure, ...] = ()

    def _ready(self) -> bool:
        """Say whether work queued now would be next: the queue is empty, or the caller is its running work."""
        return local.worker_of is self or self._last is None or self._last.done()

    def _queue(self, fn: Callable[[], object]) -> Future:
        with self._order:
            self._last = future = self._worker.submit(fn)  # type: ignore[assignment]
        return future

    def launch(self, fn: Callable[[], object]) -> None:
        if local.worker_of is self:
            fn()
        else:
            self._queue(lambda: self._run(fn))

    def _run(self, fn: Callable[[], object]) -> None:
        local.current = local.worker_of = self
        try:
            fn()
        except BaseException as error:
            self._failures += (_Failure(error),)
            _failed.add(self)
        finally:
            local.current = local.worker_of = None

    def _stamp(self) -> tuple[float, tuple[_Failure, ...]]:
        if self._failures and all(failure.raised for failure in self._failures):
            self._failures = ()
            _failed.discard(self)
        return time.perf_counter(), self._failures

    def mark(self) -> Mark:
        if not self._ready():
            return self._queue(self._stamp)
        done: Mark = Future()
        done.set_result(self._stamp())
        return done

    def wait(self, mark: Mark) -> None:
        def inherit() -> None:
            if fresh := [f for f in mark.result()[1] if not f.raised and f not in self._failures]:
                self._failures += tuple(fresh)

        if local.worker_of is self or (mark.done() and self._ready()):
            inherit()
        else:
            self._queue(inherit)


@dataclass(eq=False)
class ThreadEvent:
    mark: Mark | None = None

    def finish(self) -> None:
        if self.mark is not None:
            self.mark.result()

    def synchronize(self) -> None:
        for failure in self.mark.result()[1] if self.mark else ():
            if not failure.raised:
                failure.raised = True
                raise failure.error

    def query(self) -> bool:
        if self.mark is not None and not self.mark.done():
            return False
        self.synchronize()
        return True

    def time(self) -> float:
        if self.mark is None or not self.mark.done():
            raise UsageError("elapsed_time needs two complete events. Record both, then synchronize the later one.")
        return self.mark.result()[0]


def _after_fork() -> None:
    """A child process has the parent's queues but none of its threads."""
    global _lock
    _lock = threading.Lock()
    for stream in _streams:
        stream._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
