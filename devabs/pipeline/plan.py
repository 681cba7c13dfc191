"""From a program to a wrapper that runs it on several streams. A loaded export joins here."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from devabs.codegen.wrapper import emit_timed, emit_wrapper
from devabs.compat.launchers import shortened
from devabs.compat.tensors import reinterpret
from devabs.ir.plan import Allocate, Free, Keep, Plan, Record, Run, Wait
from devabs.ir.printer import python
from devabs.ir.program import Launch, Partition, Program
from devabs.overrides import DeviceOpOverrides
from devabs.passes.memory import plan_memory
from devabs.passes.partition import Fits, partition, without_rng
from devabs.passes.schedule import schedule
from devabs.passes.table import Pass, run_passes
from devabs.passes.verify import verify
from devabs.pipeline import cache
from devabs.pipeline.loader import load

_BLAS = re.compile(r"(?!triton_|cpp_)(aten::)?_?(\w+_)?((add|b|badd|addb)?mm|(add)?mv|v?dot)(_\w+)?")
_REUSE_WINDOW = 8  # To hold a dead buffer for more launches than these would raise the peak.
_STEPS = {kind.__name__: kind for kind in (Run, Record, Wait, Allocate, Free, Keep)}


class _Request(NamedTuple):
    ops: DeviceOpOverrides
    limit: int  # It may use so many streams.
    captured: bool
    # If this is not 0, only so many streams may multiply, since a BLAS library takes a workspace for each.
    sparing: int
    lag: int  # If this is not 0, its streams stay within so many launches of each other, to hold less memory.
    is_new: bool  # If not, the first value is a stored plan.


class _Emitted(NamedTuple):
    plan: Plan
    source: str

    def __str__(self) -> str:
        return self.source


def _schedule(program: Program, request: _Request) -> Plan:
    launches = enumerate(program.launches if request.sparing else ())
    confined = {n: request.sparing for n, each in launches if _BLAS.fullmatch(each.name)}
    return schedule(program, request.limit, confined, request.lag)


def _plan_memory(plan: Plan, request: _Request) -> Plan:
    # Where the host runs ahead of queued launches, a buffer that is not reused lives to the end anyway.
    runs_ahead = request.ops.queues_on_host and (request.captured or plan.streams > 1)
    return plan_memory(plan, len(plan.program.launches) if runs_ahead else _REUSE_WINDOW, request.captured)


# Once for a program that will be replayed.
PARTITION = [Pass("partition", partition)]

# This runs for each stage and count of streams, captured or not.
PLAN = [
    Pass("schedule", _schedule, lambda request: request.is_new),
    Pass("plan_memory", _plan_memory, lambda request: request.is_new),
    Pass("verify", lambda plan, _: verify(plan)),
    Pass("emit", lambda plan, request: _Emitted(plan, emit_wrapper(plan, request.ops, request.captured))),
]


def partitions(program: Program, fits: Fits = without_rng) -> list[Partition]:
    return run_passes(PARTITION, program, fits)


class Wrapper(NamedTuple):
    plan: Plan
    source: str
    call: Callable[..., Any]
    sides: int


class Stored(NamedTuple):
    """Where plans and measurements are kept between processes, and a text that names the kernels and the device."""

    folder: Path
    origin: str


class Planner:
    """Makes and keeps one program's wrappers for one backend."""

    def __init__(
        self, program: Program, namespace: Mapping[str, Any], ops: DeviceOpOverrides, stored: Stored | None = None
    ) -> None:
        self.program, self.namespace, self.ops, self._stored = program, namespace, ops, stored
        self._wrappers: dict[tuple[Any, ...], Wrapper] = {}
        self.measurements: dict[str, Any] = {}
        # For each Python source and device, this has its twin, or why there is none.
        self.in_cpp: dict[tuple[str, int], Wrapper | str] = {}

    def wrapper(self, limit: int, captured: bool, sparing: int = 0, lag: int = 0) -> Wrapper:
        sparing = sparing if limit > sparing else 0
        if (key := (self.ops.generation, limit, captured, sparing, lag)) not in self._wrappers:
            path = self._path(limit, captured, sparing, lag, self.ops.queues_on_host)
            steps = cache.load(path)
            given = (
                self.program
                if steps is None
                else Plan(self.program, tuple(_STEPS[kind](*rest) for kind, *rest in steps))
            )
            plan, source = run_passes(PLAN, given, _Request(self.ops, limit, captured, sparing, lag, steps is None))
            if steps is None:
                cache.store(path, [(type(step).__name__, *dataclasses.astuple(step)) for step in plan.steps])
            self._wrappers[key] = Wrapper(plan, source, self._load(source), plan.streams - 1)
        return self._wrappers[key]

    def timed(self, timer: Callable[[], Any]) -> Callable[..., Any]:
        """Return a wrapper of one stream that runs each launch inside ``with timer():``."""
        return self._load(emit_timed(self.wrapper(1, False).plan, self.ops), timed=timer)

    def measured(self, what: str, measure: Callable[[], Any]) -> Any:
        """Return a measurement that any process has made, or else make it."""
        if self.measurements.get(what) is None:
            if (found := cache.load(path := self._path(what))) is None:
                cache.store(path, found := measure())
            self.measurements[what] = found
        return self.measurements[what]

    def _load(self, source: str, **extra: Any) -> Callable[..., Any]:
        return load(source, shortened(self.namespace), ops=self.ops, reinterpret_tensor=reinterpret, **extra)

    def _path(self, *parts: object) -> Path | None:
        return self._stored and cache.path_for(self._stored.folder, self._stored.origin, self._key, *parts)

    @functools.cached_property
    def _key(self) -> str:
        program = self.program
        aliases = sorted((name, sorted(buffers)) for name, buffers in program.aliases.items())
        allocations = [(name, each.shape_class, each.layout, each.small) for name, each in program.allocations.items()]
        whole = program.inputs, sorted(program.result_uses), allocations, aliases, sorted(program.scalars)
        return cache.digest(self.ops.name, list(map(_facts, program.launches)), whole)


def _facts(launch: Launch) -> object:
    """Return all that planning sees of a launch, in an order that is the same in every process."""
    plain = dataclasses.replace(launch, code=(), touched=((), ()), uses=frozenset(), origins=())
    return plain, list(map(python, launch.code)), sorted(launch.uses)
