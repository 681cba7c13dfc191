"""Binds an ``Executable`` to one function and one device, which gives what runs it."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from devabs.execution import training
from devabs.execution.executable import Executable, Planned
from devabs.execution.partition import BoundPartition
from devabs.execution.replay.buckets import Buckets
from devabs.execution.replay.cache import GraphCache
from devabs.execution.runs import asserting_flag, in_turn, replayed
from devabs.execution.state import FunctionState
from devabs.execution.status import Status
from devabs.execution.variant import BoundVariant
from devabs.execution.work import Run
from devabs.ir.operands import Constant
from devabs.ir.program import Launch, Partition, Program, has_seed_on_host
from devabs.ir.statements import walk
from devabs.overrides import DeviceOpOverrides
from devabs.passes.collectives import start_collectives_early, why_not_paired
from devabs.passes.dependences import has_branches
from devabs.passes.partition import Fits, without_rng
from devabs.pipeline.formulas import PlanFormulas
from devabs.pipeline.plan import partitions
from devabs.report import progress
from devabs.report.fallbacks import EXPECTED, Advice


def bind(graph: Executable, state: FunctionState, ops: DeviceOpOverrides, speculates: bool) -> Run:
    """The result serves torch's present settings, and does not hold the state.

    ``speculates`` says that this graph is the first of a call that can be launched ahead of its guards.
    """
    launches = graph.program.launches
    if (
        "eager_operators" in ops.capabilities
        and (marked := tuple(_as_named(each, ops) for each in launches)) != launches
    ):
        return bind(
            replace(graph, program=replace(graph.program, launches=marked), _planned={}), state, ops, speculates
        )
    if state.options.capture_collectives and any(each.collective and each.uncapturable for each in launches):
        if whole := _with_collectives(graph.program, ops, state.status):
            return bind(replace(graph, program=whole, late=None, vary=None, _planned={}), state, ops, False)
    if graph.is_backward and not graph.fresh and (found := training.with_fresh_gradients(graph, state.status, ops)):
        return training.allocating(bind(found[0], state, ops, speculates), found[1])
    if "draws" not in ops.capabilities or not any(launch.random for launch in launches):
        return _bind(graph, state, ops, without_rng, speculates)[0]
    run, caches = _bind(graph, state, ops, _with_rng(graph.program, graph.late is not None), speculates)
    owner: Callable[[], Any] = weakref.ref(state)

    def until_refused(args: list[Any]) -> Sequence[Any]:
        """Once a backend has failed to capture the random kernels, they are launched between graphs."""
        nonlocal run, caches
        if any(cache.refuses_rng for cache in caches):
            run, caches = _bind(graph, owner(), ops, without_rng, speculates)[0], []
        return run(args)

    return until_refused


def _bind(
    graph: Executable, state: FunctionState, ops: DeviceOpOverrides, fits: Fits, speculates: bool
) -> tuple[Run, list[GraphCache]]:
    program, status = graph.program, state.status
    index = ops.current_device() if graph.device.index is None else graph.device.index
    replays = _can_replay(program, status, ops, fits)
    if replays and not program.scalars and training.is_too_large(graph, status):
        replays = False
        status.note("no replay", training.DEVICE_BOUND, EXPECTED)
    parts = partitions(program, fits) if replays else [Partition(program, False)]
    runs, caches = list[Run](), list[GraphCache]()
    for number, part in enumerate(parts):
        planned = graph.planned(part, name := (number, fits is without_rng), state.options, ops, index, speculates)
        work = _bound_variant(graph, part, planned, status, index)
        for position, stage in enumerate(work.stages if part.program.launches or part.program is program else ()):
            state.shown[id(graph), name, position] = functools.partial(stage.shown, part.capturable)
        if not part.capturable:
            runs.append(work.stages[0].run_uncaptured)
            continue
        pools, buckets = state.memory.on(ops, index), None
        if work.signature.symbolic:
            prepare = functools.partial(_resizable, graph, part, planned, work, status, index, speculates)
            keyed = [position for position in range(len(part.program.inputs)) if position in work.signature.sized]
            buckets = Buckets(prepare, keyed, status, pools.free_bytes, graph.trains)
            if not graph.vary:
                buckets.refuse("it runs on eager's kernels")
            elif "resizing" not in ops.capabilities:
                buckets.refuse(f"the {ops.name} backend lacks the capability resizing")
        caches.append(GraphCache(pools, status, buckets))
        runs.append(training.where_it_pays(replayed(work, caches[-1], ops, index), work, graph, part, status))
    run = runs[0] if len(runs) == 1 else in_turn(program, parts, runs)
    return asserting_flag(run, len(program.results)) if program.returns_flag else run, caches


def _bound_variant(graph: Executable, part: Partition, planned: Planned, status: Status, index: int) -> BoundVariant:
    _report_unparsed(graph, status)
    signature = graph.signature(part, planned.variant)
    aligned = [position for position, name in enumerate(part.program.inputs) if name in graph.aligned]
    to_cpp = graph.to_cpp if status.options.wrapper == "cpp" and part.program.launches else None
    limits = _stream_limits(planned.variant.program, part.capturable, status, planned.planners[0].ops)
    stages = [BoundPartition(each, signature, index, limits, aligned, status, to_cpp) for each in planned.planners]
    return BoundVariant(signature, stages, planned.fresh)


def _resizable(
    graph: Executable,
    part: Partition,
    base: Planned,
    work: BoundVariant,
    status: Status,
    index: int,
    speculates: bool,
    args: list[Any],
) -> tuple[PlanFormulas, list[BoundVariant]]:
    is_whole = part.program is graph.program
    with progress.stage("planning for sizes that vary", status.clock):
        formulas, variants = graph.resizable(part, base, status.options.own_kernels, index, speculates, args)
        progress.collect_garbage()  # Each new size makes a few objects that last.
    _report_unparsed(graph, status)
    works = []
    for (variant, planners, fresh), each in zip(variants, formulas.each):
        stages = [work.stages[0].variant(planner, plan_now=not each.is_fixed) for planner in planners]
        speculable = is_whole and variant.stages[0].program.is_speculable()
        works.append(BoundVariant(replace(work.signature, speculable=speculable), stages, fresh))
    return formulas, works


def _report_unparsed(graph: Executable, status: Status) -> None:
    for reason in graph.unparsed:
        status.note("slow path", reason)


def _as_named(launch: Launch, ops: DeviceOpOverrides) -> Launch:
    if launch.uncapturable or "::" not in launch.name or not ops.runs_eagerly(launch.name):
        return launch
    return replace(launch, uncapturable=f"{ops.name} runs {launch.name} eagerly")


def _with_rng(program: Program, is_step: bool) -> Fits:
    """A forward and its backward are sure to be captured together only in a step that is one partition."""
    is_together = is_step and not any(launch.uncapturable for launch in program.launches)

    def fits(launch: Launch) -> bool:
        return not launch.uncapturable and (is_together or not (launch.random and has_seed_on_host(launch.name)))

    return fits


def _with_collectives(program: Program, ops: DeviceOpOverrides, status: Status) -> Program | None:
    """Return the program with its collectives fit for capture, or None if they must stay outside."""
    groups = {str(name): group for group, name in torch.distributed.distributed_c10d._world.pg_names.items()}
    reason = why_not_paired(program)
    for launch in (each for each in program.launches if each.collective == "start"):
        texts = [part.value for part in walk(launch.code) if isinstance(part, Constant) and isinstance(part.value, str)]
        group = next((groups[text] for text in texts if text in groups), None)
        if not (reason or (group and ops.captures_collectives(group))):
            reason = f"the {ops.name} backend cannot capture {launch.name} over its process group"
    if reason:
        status.note("split graph", f"collectives stay outside the graph, because {reason}")
        return None
    launches = tuple(replace(each, uncapturable=None) if each.collective else each for each in program.launches)
    return start_collectives_early(replace(program, launches=launches))


def _can_replay(program: Program, status: Status, ops: DeviceOpOverrides, fits: Fits) -> bool:
    if not status.options.replay or not program.launches:
        return False
    if "capture" not in ops.capabilities:
        status.fall_back("no replay", f"the {ops.name} backend cannot capture graphs", EXPECTED)
        return False
    for launch in (each for each in program.launches if each.uncapturable):
        advice = Advice(where=launch.origins[-1].line if launch.origins else "")
        status.fall_back("no replay", f"{launch.uncapturable}, so it is left out of the captured graphs", advice)
    if all(launch.random and not fits(launch) for launch in program.launches):
        status.fall_back("no replay", "all of its kernels draw random numbers, and those stay outside its graphs")
    elif left := next((each for each in program.launches if not (each.uncapturable or fits(each))), None):
        status.note("split graph", f"{left.name} draws random numbers, and is launched between graphs")
    return True


def _stream_limits(program: Program, capturable: bool, status: Status, ops: DeviceOpOverrides) -> tuple[int, int]:
    """Return the limit without replay, and with it."""
    direct, in_graphs = (status.options.stream_limit(ops, each) for each in (False, True))
    if ops.info.one_stream:
        why, direct, in_graphs = f"{ops.name} has one stream", 1, 1
    elif capturable and "multi_stream_capture" not in ops.capabilities:
        why, in_graphs = f"the {ops.name} backend captures one stream only", 1
    else:
        when = " without replay" if direct < in_graphs else ""
        why = f"more streams do not pay on {ops.name}{when}; pass a number as streams= to use them anyway"
    if status.options.streams != 1 and (in_graphs if capturable else direct) == 1 and has_branches(program):
        status.fall_back("one stream", why, EXPECTED)
    return direct, in_graphs
