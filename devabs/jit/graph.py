"""What runs in place of one of Inductor's wrappers. On its first call, it makes an ``Executable`` of that."""

import functools
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from devabs.compat import health, settings
from devabs.compat.tensors import ALIGNMENT, in_memory, is_set_late, plain_modes
from devabs.cpp import build
from devabs.execution.binding import bind
from devabs.execution.call import current_call
from devabs.execution.executable import Executable, Saved
from devabs.execution.replay.leases import is_leased
from devabs.execution.speculation.speculator import SAVES, Speculator
from devabs.execution.state import FunctionState
from devabs.execution.work import Run
from devabs.frontend.inductor.lowered import Lowered
from devabs.frontend.inductor.options import cache_folder
from devabs.frontend.reader import host_numbers
from devabs.frontend.reader.expressions import Unreadable
from devabs.ir.program import Launch, Program
from devabs.jit.autograd.backward import as_forward
from devabs.jit.autograd.sharing import with_separate_gradients, with_shared_versions
from devabs.jit.by_value import ByValue
from devabs.jit.call_stack import direct_call_stack
from devabs.jit.state_lookup import StateLookup, surviving
from devabs.jit.traces import readings
from devabs.overrides import DeviceOpOverrides
from devabs.pipeline.lower import lower
from devabs.pipeline.plan import Stored
from devabs.pipeline.select import KernelSelector
from devabs.report import progress
from devabs.report.report import Shown
from devabs.runtime import declarations
from devabs.runtime.device import backend_running
from devabs.runtime.wrapper_globals import wrapper_globals
from devabs.selection.patterns.layouts import input_layouts


class Ran(NamedTuple):
    run: Run
    args: list[Any]
    results: Sequence[Any]


watched: ContextVar[list[Ran] | None] = ContextVar("devabs_watched", default=None)  # Each graph that runs is added.


class GraphRunner:
    def __init__(self, lowered: Lowered, states: StateLookup) -> None:
        self.lowered, self._states = lowered, states
        self.saved = Saved()
        self._executable: Executable | None = None
        # This says where it takes numbers, and has the executable that takes them.
        self._by_value: tuple[list[int], Executable] | None = None
        self._declared: object = None

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if (results := Speculator.confirm(call := current_call.get(), self, args)) is not None:
            return results
        if call.is_trial:
            return self.lowered.stock(args)
        if self.lowered.is_backward:
            _leased = next(filter(is_leased, reversed(args)), None)  # It holds the lease until all streams are joined.
            with as_forward(self._states.for_backward()) as (state, chosen), plain_modes():
                for position in self.lowered.gradients:
                    args[position] = in_memory(args[position])
                return self._run(args, state, chosen)
        state, chosen = self._states.for_forward()
        results = self._run(args, state, chosen)
        if self.saved.count:
            state.speculator.obstacle = SAVES
        else:
            state.speculator.observe(call, self, direct_call_stack)
        return results

    def _run(self, args: list[Any], state: FunctionState, chosen: DeviceOpOverrides | None) -> Sequence[Any]:
        state.status.runs += 1
        # A backend that shares its torch device with others is told apart by the thread's current device.
        key = chosen and (chosen, chosen.current_device()), settings.current()
        bound = state.bound.get(self)
        run = bound and bound.get(key)
        if not run:
            with progress.stage("planning its streams", state.status.clock):
                run = self._for_autograd(self._bind(state, chosen, args))
            run = state.bound.setdefault(self, {}).setdefault(key, run)
        if (ran := watched.get()) is None:
            return run(args)
        ran.append(Ran(run, list(args), results := run(args)))
        return results

    def _for_autograd(self, run: Run) -> Run:
        program = self.program
        if self.lowered.is_backward and self.lowered.function == "call":
            return with_separate_gradients(run, program)
        return with_shared_versions(run, program) if self.lowered.saves else run

    def can_be_detached(self, captured: bool) -> bool:
        """Say whether one graph can hold all of it, or else a host's stream. Known once it has run."""
        fits = (lambda launch: launch.is_capturable) if captured else _can_be_queued
        return self._executable is not None and all(map(fits, self._executable.program.launches))

    @property
    def is_speculable(self) -> bool:
        """This is known once it has run."""
        return self.program is not None and self.program.is_speculable() and not self.program.returns_flag

    @property
    def program(self) -> Program | None:
        """This is known once it has run, if its wrapper could be read."""
        return self._executable.program if self._executable else None

    def executable(self, args: list[Any]) -> Executable:
        if self._executable is None or self._declared != declarations.current():
            self._declared = declarations.current()
            self._executable = self._read(args)
            self._by_value = self._read_by_value(self._executable, args)
        return self._executable

    def _read(self, args: list[Any]) -> Executable:
        lowered, folder, unparsed = self.lowered, cache_folder(), dict[str, None]()
        if not (reading := readings.load(key := lowered.key_of_reading(args))):
            with health.collecting(unparsed):
                reading = lowered.read(args)
            if not unparsed:
                readings.store(key, reading)
        health.parsed("wrapper", lowered.function)
        program, inputs = lower(reading, lowered), reading.program.inputs
        aligned = frozenset(
            name
            for position, (name, value) in enumerate(zip(inputs, args))
            if isinstance(value, torch.Tensor) and value.device.type != "cpu" and value.layout == torch.strided
            if lowered.why_eager_kernels is None
            if position in lowered.realigned or name in reading.realigned or not value.data_ptr() % ALIGNMENT
        )
        bodies = {name: GraphRunner(lowered.body(name), self._states) for name in reading.calls}
        namespace = {**wrapper_globals(lowered.device_types), **(lowered.namespace or {}), **bodies}
        has_own_kernels = lowered.why_eager_kernels is None
        trains = lowered.saves or lowered.is_backward or lowered.is_step
        select = KernelSelector(input_layouts(reading.program, args), namespace, aligned, trains)
        return Executable(
            program,
            namespace,
            lowered.device(args),
            aligned,
            static=frozenset(inputs[position] for position in lowered.static),
            partly_mutated=frozenset(inputs[p] for p in lowered.partly_written.intersection(program.written_inputs())),
            is_backward=lowered.is_backward,
            saved=self.saved,
            select=select if has_own_kernels else None,
            trains=trains,
            vary=select.variants if has_own_kernels else None,
            late=frozenset(n for n, value in zip(inputs, args) if is_set_late(value)) if lowered.is_step else None,
            to_cpp=build.to_cpp,
            unparsed=unparsed,
            stored=Stored(folder, lowered.source) if folder else None,
        )

    def _read_by_value(self, executable: Executable, args: list[Any]) -> tuple[list[int], Executable] | None:
        """This is not for a forward or a backward at fixed sizes, where the forward converts the float on the host."""
        is_whole = self.lowered.is_step or not executable.trains
        if executable.device.type == "cpu" or not (executable.program.scalars or (executable.vary and is_whole)):
            return None
        if not (positions := host_numbers.find(self.lowered.source, self.lowered.function, args)):
            return None
        return positions, self._read([value.item() if p in positions else value for p, value in enumerate(args)])

    def _bind(self, state: FunctionState, chosen: DeviceOpOverrides | None, args: list[Any]) -> Run:
        state.graphs.add(self)
        if why := self.lowered.why_eager_kernels:
            state.status.note("eager kernels", why)
        try:
            kind = self.lowered.device(args).type
            if not (ops := backend_running(kind, chosen)):
                raise Unreadable(f"no backend drives {kind} devices")
            if ops.info.one_stream and "capture" not in ops.capabilities:
                raise Unreadable(f"{ops.name} has one stream, and no graphs")
            executable = self.executable(args)
        except Unreadable as reason:
            health.parsed("wrapper", self.lowered.function, reason)
            what = "Inductor's own wrapper" if self.lowered.why_eager_kernels is None else "the graph as it is"
            return self._stock(state, f"{what} runs, because {reason}")
        if state.options.wrapper == "cpp" and executable.program.launches:
            build.check_backend(ops)
        first = current_call.get().is_at_first_graph
        if not (self._by_value and state.options.replay and "capture" in ops.capabilities):
            return bind(executable, state, ops, first)
        (positions, whole), owner = self._by_value, weakref.ref(state)
        run = bind(whole, state, ops, first)
        return ByValue(
            positions, whole.program, run, state.status, lambda: bind(executable, surviving(owner), ops, first)
        )

    def _stock(self, state: FunctionState, reason: str) -> Run:
        state.status.fall_back("one stream", reason)
        if state.options.wrapper == "cpp":
            state.status.fall_back("python wrapper", reason)
        if state.options.replay:
            state.status.fall_back("no replay", reason)
        state.shown[id(self)] = functools.partial(Shown, self.lowered.source)
        self._executable = None
        return self.lowered.stock


class PlannedForEachSize(GraphRunner):
    """Gives each set of sizes a program of its own over the same kernels, to get what needs fixed sizes."""

    def __init__(self, lowered: Lowered, states: StateLookup) -> None:
        super().__init__(replace(lowered, fixes_sizes=True), states)
        self._positions: list[int] | None = None
        self._runners: dict[tuple[int, ...], GraphRunner] = {}

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if self._positions is None:
            self._positions = [position for position, value in enumerate(args) if type(value) is int]
        if (sizes := tuple(map(args.__getitem__, self._positions))) not in self._runners:
            self._runners.setdefault(sizes, GraphRunner(self.lowered, self._states))
        return self._runners[sizes](args)


def _can_be_queued(launch: Launch) -> bool:
    """A host's stream also takes a Python body that touches only its arguments."""
    reason = launch.uncapturable
    return not launch.random and (not reason or declarations.only_needs_its_body(launch.name, reason))
