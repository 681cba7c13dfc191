"""From a trace of the user's own streams to its wrapper, for one pattern of equal streams and events."""

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from devabs.codegen.stream_wrapper import emit_program
from devabs.ir.trace import Placed, Trace, Work
from devabs.overrides import DeviceOpOverrides
from devabs.passes.table import Pass, run_passes
from devabs.passes.user_streams import fork_join, races
from devabs.passes.user_streams.place import Binding, place


class Request(NamedTuple):
    binding: Binding
    backends: Mapping[str, DeviceOpOverrides]
    timed: Container[int]  # These events are timed.
    replays: bool
    # This says whether it can be captured or, with False, queued on the host.
    is_detachable: Callable[[Work, bool], bool]

    def streams_with(self, capability: str) -> set[int]:
        return {n for n, (name, _) in enumerate(self.binding.devices) if capability in self.backends[name].capabilities}


class Emitted(NamedTuple):
    placed: Placed
    source: str

    def __str__(self) -> str:
        return self.source


def _repair_races(placed: Placed, request: Request) -> Placed:
    """Beside an accelerator, work on the caller's CPU stream is plain host code."""
    on_cpu = {name for name, ops in request.backends.items() if ops.info.torch_device == "cpu"}
    host = [number for (name, _), number in placed.ambient.items() if name in on_cpu]
    return races.repair(placed, frozenset(host if request.backends.keys() - on_cpu else ()))


def _detachable(placed: Placed, request: Request, captured: bool) -> set[str]:
    """Return the work that needs nothing of the host once it is issued."""
    streams = request.streams_with("capture") if captured else range(len(placed.devices))
    works = (op.work for op in placed.all_ops() if op.work and op.stream in streams)
    alone = (work for work in works if work.one_device and not (work.records_grad or work.waits))
    return {work.name for work in alone if request.is_detachable(work, captured)}


def _group_fork_joins(placed: Placed, request: Request) -> Placed:
    forks = request.streams_with("multi_stream_capture")
    return fork_join.group(placed, _detachable(placed, request, True), request.timed, forks)


def _emit(placed: Placed, request: Request) -> Emitted:
    return Emitted(placed, emit_program(placed, request.backends, _detachable(placed, request, False)))


USER_STREAMS = [
    Pass("place", lambda trace, request: place(trace, request.binding)),
    Pass("repair_races", _repair_races),
    Pass("group_fork_joins", _group_fork_joins, lambda request: request.replays),
    Pass("emit", _emit),
]


def plan_user_streams(trace: Trace, request: Request) -> Emitted:
    return run_passes(USER_STREAMS, trace, request)
