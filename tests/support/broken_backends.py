"""Backends that each break one rule. ``blamed`` is the hook that the suite must name."""

import contextlib
import ctypes
import dataclasses
import os
import threading
from concurrent.futures import ThreadPoolExecutor

from devabs_sim.backend import SimBackend
from devabs_sim.bound_graph import SimBoundGraph

from devabs import BackendInfo, hookimpl
from devabs.abi.root import table_of
from devabs.backends.cpu import CpuBackend
from devabs.overrides import get_backend

BROKEN = []


class Threads(CpuBackend):
    @hookimpl
    def describe(self):
        return BackendInfo("broken", torch_device="cpu")


class Simulated(SimBackend):
    @hookimpl
    def describe(self):
        return dataclasses.replace(super().describe(), name="broken")


class Bound(Simulated):
    """Sound, like the two above."""

    launches = 0

    @hookimpl
    def bind_replay(self, graph, targets, index):
        def replay(stream, addresses):
            if not self.may_run(stream, index):
                return False
            self.launches += 1
            self.launch(stream, lambda: list(map(self.copy, targets, addresses)))
            self.replay(graph, stream)
            return True

        return replay

    def may_run(self, stream, index):
        return (self.current_device(), self.current_stream(index)) == (index, stream) and not self.is_capturing(stream)

    def copy(self, target, address):
        ctypes.memmove(target.data_ptr(), address, target.nbytes)


class TakesTurns(Threads):
    """Its waits are empty, and nothing shows it: one thread does the work of all streams."""

    def __init__(self):
        super().__init__()
        self._default._worker = self.worker = ThreadPoolExecutor(1)

    @hookimpl
    def new_stream(self):
        stream = super().new_stream()
        stream._worker = self.worker
        return stream

    @hookimpl
    def wait_event(self):
        pass


def broken(name, base, blamed, **hooks):
    members = {hook: hookimpl(fn) for hook, fn in hooks.items()}
    BROKEN.append(globals().setdefault(name, type(name, (base,), {"blamed": blamed, **members})))


@contextlib.contextmanager
def guard_that_stays(self, index):
    self.set_device(index)
    yield


@contextlib.contextmanager
def guard_without_finally(self, index):
    previous = self.current_device()
    self.set_device(index)
    yield
    self.set_device(previous)


def replay_once(self, graph, stream):
    if not hasattr(graph, "replayed"):
        graph.replayed = True
        SimBackend.replay(self, graph, stream)


def capture_and_run(self, fn, streams, index):
    graph = SimBackend.capture(self, fn, streams, index)
    self.replay(graph, self.current_stream(index))
    return graph


def capture_and_stay(self, fn, streams, index):
    graph = SimBackend.capture(self, fn, streams, index)
    self.set_stream(streams[0])
    return graph


def wait_outside_captures(self, stream, event):
    if not self.is_capturing(stream):
        SimBackend.wait_event(self, stream, event)


def swallow(fn):
    with contextlib.suppress(Exception):
        fn()


def forever(self, index):
    threading.Event().wait()


broken("WaitDoesNothing", Threads, "wait_event", wait_event=lambda self: None)
broken(
    "WaitFollowsLaterRecords",
    Threads,
    "wait_event",
    wait_event=lambda self, stream, event: stream.launch(event.synchronize),
)
broken("RecordDoesNothing", Threads, "record_event", record_event=lambda self: None)
broken(
    "OnlyTheFirstRecordCounts",
    Threads,
    "record_event",
    record_event=lambda self, event, stream: setattr(event, "mark", event.mark or stream.mark()),
)
broken("HostDoesNotWait", Threads, "synchronize_event", synchronize_event=lambda self: None)
broken("DeviceWaitIsForOneStream", Threads, "synchronize_device", synchronize_device=lambda self: self._default.mark())
broken("AlwaysDone", Threads, "query_event", query_event=lambda self: True)
broken("TimeInSeconds", Threads, "elapsed_time", elapsed_time=lambda self, start, end: end.time() - start.time())
broken("OneStreamForAll", Threads, "new_stream", new_stream=lambda self: self._default)
broken(
    "ThreadsShareTheCurrentStream",
    Threads,
    "set_stream",
    set_stream=lambda self, stream: setattr(self, "current", stream),
    current_stream=lambda self: getattr(self, "current", self._default),
)
broken("DefaultIsWhateverIsCurrent", Threads, "default_stream", default_stream=lambda self: self.current_stream())
broken("OneHandleForAll", Threads, "native_handle", native_handle=lambda self: 0)
broken("LaunchesOvertake", Threads, "launch", launch=lambda self, fn: ThreadPoolExecutor(1).submit(fn) and None)
broken("ExceptionsAreLost", Threads, "launch", launch=lambda self, stream, fn: stream.launch(lambda: swallow(fn)))
broken("GeneratedWaitDoesNothing", Threads, "codegen_wait_event", codegen_wait_event=lambda self: "None")
broken(
    "GeneratedRecordIsOnTheCurrentStream",
    Threads,
    "codegen_record_event",
    codegen_record_event=lambda self, event: f"ops.record_event({event}, ops.current_stream(0))",
)
broken(
    "GeneratedTextIgnoresItsArgument",
    Threads,
    "codegen_set_stream",
    codegen_set_stream=lambda self: "ops.set_stream(stream)",
)
broken("GuardDoesNotRestore", Simulated, "device_guard", device_guard=guard_that_stays)
broken("GuardForgetsExceptions", Simulated, "device_guard", device_guard=guard_without_finally)
broken(
    "ThreadsShareTheCurrentDevice",
    Simulated,
    "set_device",
    set_device=lambda self, index: setattr(self, "device", index),
    current_device=lambda self: getattr(self, "device", 0),
)
broken("StaleReplay", Simulated, "replay", replay=replay_once)
broken("CaptureRunsTheWork", Simulated, "capture", capture=capture_and_run)
broken("CaptureLeavesItsStream", Simulated, "capture", capture=capture_and_stay)
broken("CaptureDropsItsWaits", Simulated, "capture", wait_event=wait_outside_captures)
broken("NeverSaysItIsCapturing", Simulated, "is_capturing", is_capturing=lambda self: False)
broken("TableOfAnotherBackend", Threads, "abi_table", abi_table=lambda self: table_of(get_backend("cpu")))
broken("Hangs", Threads, "synchronize_stream", synchronize_stream=forever)


class Crashes(Threads):
    @hookimpl
    def native_handle(self):
        os._exit(3)


class BoundReplayRunsAnywhere(Bound):
    blamed = "bind_replay"

    def may_run(self, stream, index):
        return True


class BoundReplayCopiesWholeWordsOnly(Bound):
    blamed = "bind_replay"

    def copy(self, target, address):
        ctypes.memmove(target.data_ptr(), address, target.nbytes & -4)


class MovesGraphsThatAreInFlight(Simulated):
    blamed = "bind_graph"

    class Graph(SimBoundGraph):
        def move(self, stream, tensors):
            for tensor, other in zip(self._moving, tensors):
                tensor.data = other

    @hookimpl
    def bind_graph(self, ops, graph, bindings, index):
        return self.Graph(ops, graph, bindings, index)


class KeepsTheCapturedSizes(Simulated):
    blamed = "bind_graph"

    @hookimpl
    def bind_graph(self, ops, graph, bindings, index):
        return SimBoundGraph(ops, graph, dataclasses.replace(bindings, sizes=None), index)


BROKEN += [BoundReplayRunsAnywhere, BoundReplayCopiesWholeWordsOnly, MovesGraphsThatAreInFlight]
