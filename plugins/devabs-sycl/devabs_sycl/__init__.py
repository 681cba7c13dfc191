"""The ``sycl`` backend: streams are in-order SYCL queues, events are their barriers, and kernels are host tasks."""

import atexit
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from devabs import BackendInfo, UsageError, hookimpl
from devabs_sycl.runtime import Runtime

# A launch's exception, in a list that the wait which raises it empties.
Failure = list[BaseException]


@dataclass(eq=False)
class Stream:
    queue: Any
    failures: list[Failure] = field(default_factory=list)  # These are its own, and those of what it has waited for.


@dataclass
class Record:
    barrier: Any = None
    failures: list[Failure] = field(default_factory=list)
    time: float | None = None


@dataclass(eq=False)
class Event:
    record: Record = field(default_factory=Record)


class _Local(threading.local):
    current: Stream | None = None
    running: Stream | None = None  # This is whose launch this thread is in.


class SyclBackend:
    def __init__(self) -> None:
        self._local, self._lock = _Local(), threading.RLock()
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._failed: list[Failure] = []

    @functools.cached_property
    def _sycl(self) -> Runtime:
        runtime = Runtime()
        atexit.register(self._finish)  # A host task must not outlive the interpreter.
        os.register_at_fork(after_in_child=lambda: atexit.unregister(self._finish))
        return runtime

    @hookimpl
    def describe(self) -> BackendInfo:
        return BackendInfo("sycl", torch_device="cpu", contract=1)

    @hookimpl
    def device_count(self) -> int:
        with self._lock:
            if not self._streams:
                self._default = self.new_stream()
        return 1

    @hookimpl
    def new_stream(self) -> Stream:
        with self._lock:
            self._streams.add(stream := Stream(self._sycl.new_queue()))
        return stream

    @hookimpl
    def default_stream(self) -> Stream:
        return self._default

    @hookimpl
    def current_stream(self) -> Stream:
        return self._local.current or self._default

    @hookimpl
    def set_stream(self, stream: Stream) -> None:
        self._local.current = stream

    @hookimpl
    def native_handle(self, stream: Stream) -> int:
        return stream.queue.addressof_ref()  # This is a sycl::queue*.

    @hookimpl
    def auto_streams(self) -> int:
        return 1  # The CPU's kernels already use every core.

    @hookimpl
    def launch(self, stream: Stream, fn: Callable[[], object]) -> None:
        def task() -> None:
            self._local.current = self._local.running = stream
            try:
                fn()
            except BaseException as error:
                stream.failures.append(failure := [error])
                with self._lock:
                    self._failed = [*filter(None, self._failed), failure]
            finally:
                self._local.current = self._local.running = None

        if self._local.running is stream:
            fn()
        else:
            self._sycl.submit(stream.queue, task)

    @hookimpl
    def new_event(self) -> Event:
        return Event()

    @hookimpl
    def record_event(self, event: Event, stream: Stream) -> None:
        def reached() -> None:
            stream.failures = [failure for failure in stream.failures if failure]
            record.failures, record.time = list(stream.failures), time.perf_counter()

        record = Record()
        self.launch(stream, reached)
        record.barrier = None if self._local.running is stream else stream.queue.submit_barrier()
        event.record = record

    @hookimpl
    def wait_event(self, stream: Stream, event: Event) -> None:
        record = event.record
        if self._local.running is stream:
            self._wait(record)
        elif record.barrier is not None:
            stream.queue.submit_barrier([record.barrier])
        self.launch(stream, lambda: stream.failures.extend(f for f in record.failures if f not in stream.failures))

    @hookimpl
    def query_event(self, event: Event) -> bool:
        return self._sycl.is_complete(event.record.barrier)

    @hookimpl
    def synchronize_event(self, event: Event) -> None:
        self._wait(record := event.record)
        _raise_first(record.failures)

    @hookimpl
    def elapsed_time(self, start: Event, end: Event) -> float:
        if start.record.time is None or end.record.time is None:
            raise UsageError("elapsed_time needs two complete events. Record both, then synchronize the later one.")
        return (end.record.time - start.record.time) * 1000

    @hookimpl
    def synchronize_device(self) -> None:
        self._finish()
        _raise_first(self._failed)

    def _wait(self, record: Record) -> None:
        self._sycl.wait(record.barrier, in_task=self._local.running is not None)

    def _finish(self) -> None:
        with self._lock:
            streams = [stream for stream in self._streams if stream is not self._local.running]
        for barrier in [stream.queue.submit_barrier() for stream in streams]:
            self._wait(Record(barrier))


def _raise_first(failures: list[Failure]) -> None:
    for failure in filter(None, failures):
        raise failure.pop()
