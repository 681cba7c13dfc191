"""A compiled graph, as both ``compile`` and ``load`` hand it over. It knows no compiler, and holds no device memory."""

import functools
import hashlib
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from devabs.compat import health, settings
from devabs.execution import collectives
from devabs.execution.call import current_call
from devabs.execution.draws import UntilRefused, with_draws
from devabs.execution.options import Options
from devabs.execution.partition import BoundPartition, ToCpp
from devabs.execution.replay.cache import GraphCache
from devabs.execution.replay.resizing_cache import ResizingCache
from devabs.execution.replay.sizes import Sizer
from devabs.execution.runs import asserting_flag, in_turn, replayed
from devabs.execution.staged_graph import StagedCache
from devabs.execution.stages import Staged
from devabs.execution.state import FunctionState
from devabs.execution.status import Status
from devabs.execution.work import Run, Signature
from devabs.ir.printer import listed, python
from devabs.ir.program import Partition, Program
from devabs.ir.sizes import checked_shapes
from devabs.ir.variants import Variants
from devabs.overrides import DeviceOpOverrides
from devabs.passes.dependences import has_branches
from devabs.passes.partition import Fits, without_draws
from devabs.passes.saved import only_saved
from devabs.pipeline.loader import load
from devabs.pipeline.plan import Planner, Stored, partitions, stages
from devabs.pipeline.resize import Ladder, reader_of_symbols, symbols_of

# Given a backend, an index and whether C++ will launch it: a program with own kernels, and what it calls them by.
Select = Callable[[Program, DeviceOpOverrides, int, bool], tuple[Program, Mapping[str, Any]]]
# Given a partition, the whole, a backend, an index, one call's symbols and whether own kernels are wanted.
Vary = Callable[[Program, Program, DeviceOpOverrides, int, Mapping[str, Any], bool], tuple[Variants, Mapping[str, Any]]]


class Saved:
    """How many of a forward's last results only its backward sees. That is known after its first call."""

    count = 0


@dataclass(frozen=True, eq=False)
class Executable:
    program: Program
    namespace: Mapping[str, Any]
    device: torch.device
    aligned: frozenset[str]  # inputs that its kernels take to be aligned
    static: frozenset[str]  # parameters and buffers
    partly_mutated: frozenset[str]  # inputs that must never be stored whole
    is_backward: bool = False
    trains: bool = False
    saved: Saved = field(default_factory=Saved)
    # What only a compiler can give.
    select: Select | None = None
    to_cpp: ToCpp | None = None
    stored: Stored | None = None
    vary: Vary | None = None  # None in training, where a graph serves one set of sizes
    late: frozenset[str] | None = None  # for a whole training step, the inputs that get their values during a call
    unparsed: dict[str, None] = field(default_factory=dict)  # Each of these slows a kernel that cannot be parsed.
    # What only a file does, by the fingerprints of its partitions.
    measurements: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    _planners: dict[tuple[Any, ...], Planner] = field(default_factory=dict)
    _ladders: dict[tuple[Planner, int, bool], tuple[Ladder, list[Planner]]] = field(default_factory=dict)

    def bind(self, state: FunctionState, ops: DeviceOpOverrides) -> Run:
        """Return what runs it for one function, under torch's present settings. That does not hold the state."""
        if state.options.capture_collectives and any(x.collective and x.uncapturable for x in self.program.launches):
            if whole := collectives.captured(self.program, ops, state.status):
                return replace(self, program=whole, late=None, vary=None, _planners={}).bind(state, ops)
        program, owner = self.program, weakref.ref(state)
        is_resized = self.vary and program.scalars  # such a graph is launched without torch, which sets the seeds
        if "draws" not in ops.capabilities or is_resized or not any(launch.random for launch in program.launches):
            return self._bind(state, ops, without_draws, [])
        inside = self._bind(state, ops, with_draws(program, self.late is not None), caches := list[GraphCache]())
        return UntilRefused(inside, caches, lambda: self._bind(owner(), ops, without_draws, []))  # type: ignore[arg-type]

    def _bind(self, state: FunctionState, ops: DeviceOpOverrides, fits: Fits, caches: list[GraphCache]) -> Run:
        index, program = ops.current_device() if self.device.index is None else self.device.index, self.program
        can_replay = _can_replay(program, state.status, ops, fits)
        parts, runs = partitions(program, fits) if can_replay else [Partition(program, False)], list[Run]()
        if [part.capturable for part in parts] == [True] and (staged := self._staged(fits, state, ops, index)):
            caches.append(cache := StagedCache(state.memory.on(ops, index), state.status))
            return replayed(staged, cache, ops, index)
        for number, part in enumerate(parts):
            planner = self._planner(part, name := (number, fits is without_draws), state.options, ops, index)
            work = self._bind_partition(part, name, planner, state, index)
            if part.capturable:
                caches.append(self._cache(work, planner, state, index))
            runs.append(replayed(work, caches[-1], ops, index) if part.capturable else work.run_uncaptured)
        run = runs[0] if len(runs) == 1 else in_turn(program, parts, runs)
        return asserting_flag(run, len(program.results)) if program.returns_flag else run

    def all_measurements(self) -> dict[str, Mapping[str, Any]]:
        return {_fingerprint(planner.program): planner.measurements for planner in self._planners.values()}

    def _staged(self, fits: Fits, state: FunctionState, ops: DeviceOpOverrides, index: int) -> Staged | None:
        """A training step is cut before kernels are selected. Other work after, since that may put writes off."""
        program, selected = self.program, None
        if self.late is None:
            may_pay = self.select and program.written_inputs() and current_call.get().is_at_first_graph
            if not may_pay or self.trains or program.scalars or any(x.random or x.on_host for x in program.launches):
                return None
            selected = self._planner(Partition(program, True), (0, fits is without_draws), state.options, ops, index)
        if not (found := stages(selected.program if selected else program, self.late)):
            return None
        if selected and len(found.head.launches) <= len(found.tail.launches):
            return None

        def bound(name: str, part: Partition) -> BoundPartition:
            if not selected:
                return self._bind_partition(
                    part, name, self._planner(part, name, state.options, ops, index), state, index
                )
            planner = Planner(part.program, selected.namespace, ops, self.stored)
            return self._bind_partition(part, name, self._planners.setdefault((selected, name), planner), state, index)

        head, tail = bound("head", Partition(found.head, True)), bound("tail", Partition(found.tail, True))
        whole = self._signature(self.program, self.program, ops, True)
        new_results = load(f"def call():\n    return [{listed(found.fresh)}]\n", self.namespace)
        signature = replace(whole, speculable=True)
        return Staged(signature, head, tail, new_results, (found.head.used_inputs(), found.tail.used_inputs()))

    def _bind_partition(
        self, part: Partition, name: object, planner: Planner, state: FunctionState, index: int
    ) -> BoundPartition:
        options, ops = state.options, planner.ops
        self._report_unparsed(state.status)
        limits = _stream_limits(planner.program, part.capturable, state.status, ops)
        aligned = [position for position, name in enumerate(part.program.inputs) if name in self.aligned]
        to_cpp = self.to_cpp if options.wrapper == "cpp" and part.program.launches else None
        signature = self._signature(part.program, planner.program, ops, part.capturable)
        work = BoundPartition(planner, signature, index, limits, aligned, state.status, to_cpp)
        if part.program.launches or part.program is self.program:
            state.shown[id(self), name] = functools.partial(work.shown, part.capturable)
        return work

    def _report_unparsed(self, status: Status) -> None:
        for reason in self.unparsed:
            status.note("slow path", reason)

    def _cache(self, work: BoundPartition, planner: Planner, state: FunctionState, index: int) -> GraphCache:
        ops, status = planner.ops, state.status
        pools = state.memory.on(ops, index)
        if not work.signature.symbolic:
            return GraphCache(pools, status)
        keyed = [position for position in range(len(planner.program.inputs)) if position in work.signature.sized]
        prepare = functools.partial(self._resizable, planner, work, status, index)
        sizer = Sizer(prepare, keyed, status, pools.free_bytes)
        if not self.vary:
            sizer.refuse("the graph is part of training")
        elif "resizing" not in ops.capabilities:
            sizer.refuse(f"the {ops.name} backend has no bind_sizes hook")
        return ResizingCache(pools, status, sizer)

    def _resizable(
        self, planner: Planner, work: BoundPartition, status: Status, index: int, args: list[Any]
    ) -> tuple[Ladder, list[BoundPartition]]:
        assert self.vary
        own_kernels = status.options.own_kernels
        if (key := (planner, index, own_kernels)) not in self._ladders:
            program, ops = planner.program, planner.ops
            example = reader_of_symbols(program, planner.namespace)(args)
            named = dict(zip(symbols_of(program), example))
            with health.collecting(self.unparsed):
                variants, kernels = self.vary(program, self.program, ops, index, named, own_kernels)
            ladder = Ladder(variants, self.program, namespace := {**planner.namespace, **kernels}, ops, example)
            planners = [Planner(each.resizable.program, namespace, ops, self.stored) for each in ladder.each]
            self._ladders[key] = ladder, planners
        self._report_unparsed(status)
        ladder, planners = self._ladders[key]
        return ladder, [work.variant(each, not formulas.is_fixed) for each, formulas in zip(planners, ladder.each)]

    def _planner(self, part: Partition, name: object, options: Options, ops: DeviceOpOverrides, index: int) -> Planner:
        select, in_cpp = self.select if options.own_kernels else None, options.wrapper == "cpp" and not options.replay
        select = select if part.capturable or in_cpp else None
        # A backend chooses its own kernels by torch's settings, and C++ holds them as loaded on one device.
        chosen_by = (settings.current(), index if in_cpp else None) if select else None
        if (key := (ops, ops.generation, part.program is self.program, name, chosen_by)) not in self._planners:
            with health.collecting(self.unparsed):
                program, kernels = select(part.program, ops, index, in_cpp) if select else (part.program, {})
            self._planners[key] = planner = Planner(program, {**self.namespace, **kernels}, ops, self.stored)
            if self.measurements:
                planner.measurements.update(self.measurements.get(_fingerprint(program), {}))
        return self._planners[key]

    def _signature(self, part: Program, selected: Program, ops: DeviceOpOverrides, captured: bool) -> Signature:
        whole, saved, inputs = self.program, self.saved, list(enumerate(part.inputs))
        mutated, has_effects = (
            selected.written_inputs(),
            any(each.on_host or not each.is_capturable for each in part.launches),
        )
        checks = checked_shapes(whole.prologue)  # those of static inputs are gone, unless their sizes vary
        return Signature(
            mutated=mutated,
            partly_mutated=frozenset(position for position, name in inputs if name in self.partly_mutated),
            symbolic=bool(part.scalars),
            speculable=part is whole and selected.is_speculable(),
            may_alias=part is not whole
            and bool(selected.aliases),  # AOTAutograd merges a graph's own overlapping inputs
            static=frozenset(position for position, name in inputs if name in self.static),
            sized=frozenset(p for p, name in inputs if not checks or name in checks or name not in self.static),
            repeatable=not (mutated or has_effects or self.is_backward),  # a backward frees its arguments as it goes
            returns_flag=part.returns_flag,
            is_backward=self.is_backward,
            trains=self.trains,
            draws=captured and any(launch.random for launch in part.launches),
            may_draw=any(_is_custom(launch.name) for launch in part.launches),
            runs_host_code=any(launch.on_host for launch in part.launches),
            # Where launches are queued, each replay runs the operators again, and they allocate anew.
            saved=lambda: only_saved(whole, saved.count, part, ops.queues_on_host),
        )


def _is_custom(name: str) -> bool:
    namespace, is_operator, _ = name.partition("::")
    return bool(is_operator) and namespace not in ("aten", "prims", "inductor", "devabs")


def _fingerprint(program: Program) -> str:
    """Names a program in an exported file, so it must stay the same in later releases."""
    text = "\n".join(python(statement) for launch in program.launches for statement in launch.code)
    return hashlib.sha256(text.encode()).hexdigest()


def _can_replay(program: Program, status: Status, ops: DeviceOpOverrides, fits: Fits) -> bool:
    if not status.options.replay or not program.launches:
        return False
    if "capture" not in ops.capabilities:
        status.fall_back("no replay", f"the {ops.name} backend cannot capture graphs")
        return False
    for reason in dict.fromkeys(launch.uncapturable for launch in program.launches):
        if reason:
            status.fall_back("no replay", f"{reason}, so it is left out of the captured graphs")
    if all(launch.random and not fits(launch) for launch in program.launches):
        status.fall_back("no replay", "all of its kernels draw random numbers, and those stay outside its graphs")
    elif left := next((each for each in program.launches if not (each.uncapturable or fits(each))), None):
        status.note("split graph", f"{left.name} draws random numbers, and is launched between graphs")
    return True


def _stream_limits(program: Program, capturable: bool, status: Status, ops: DeviceOpOverrides) -> tuple[int, int]:
    """Without replay, and with it."""
    direct, in_graphs = (status.options.stream_limit(ops, each) for each in (False, True))
    if ops.info.one_stream:
        why, direct, in_graphs = f"{ops.name} has one stream", 1, 1
    elif capturable and "multi_stream_capture" not in ops.capabilities:
        why, in_graphs = f"the {ops.name} backend captures one stream only", 1
    else:
        when = "" if capturable or ops.queues_on_host else " without replay"
        why = f"more streams do not pay on {ops.name}{when}; pass a number as streams= to use them anyway"
    if status.options.streams != 1 and (in_graphs if capturable else direct) == 1 and has_branches(program):
        status.fall_back("one stream", why)
    return direct, in_graphs
