"""Decides how a partition is replayed: its kernels, what its sizes set, and its stages."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from devabs.ir.program import Program
from devabs.ir.replay import ReplayPlan, Resizable, Stage, StagedVariant
from devabs.ir.variants import Variants
from devabs.passes.split import split
from devabs.passes.table import Pass, run_passes

Kernels = Mapping[str, Any]


class Request(NamedTuple):
    select: Callable[[Program], tuple[Variants, Kernels]] | None = None
    late: frozenset[str] | None = None  # For a whole training step, these inputs get their values during a call.
    resize: Callable[[Stage], Resizable] | None = None
    speculates: bool = False  # Whether a first stage that writes no input could be launched ahead of the guards.


def _split(variant: StagedVariant, late: frozenset[str] | None) -> StagedVariant:
    """Outside training, a second graph pays only if most of the work is in the first."""
    program, kernels = variant.stages[0]
    if late is None and any(launch.on_host for launch in program.launches):
        return variant
    found = split(program, late) if late is not None or program.written_inputs() else None
    if not found or (late is None and len(found.before.launches) <= len(found.after.launches)):
        return variant
    return replace(variant, stages=(Stage(found.before, kernels), Stage(found.after, kernels)), fresh=found.fresh)


def _select(plan: ReplayPlan, request: Request) -> ReplayPlan:
    """Where sizes vary there is one stage so far, and the selection may give several variants of it."""
    assert request.select
    (variant,) = plan.variants
    chosen = [(request.select(program), kernels) for program, kernels in variant.stages]
    if len(chosen) > 1:
        stages = (Stage(variants.each[0].program, own) for (variants, own), _ in chosen)
        return ReplayPlan((replace(variant, stages=tuple(stages)),))
    (variants, own), earlier = chosen[0]
    each = (
        StagedVariant.of(program, {**earlier, **own}, most_rows=most, requirements=requirements)
        for most, program, requirements in variants.each
    )
    return ReplayPlan(tuple(each), variants.row_count)


def _splits_first(request: Request) -> bool:
    return request.late is not None and not request.resize


def _splits_last(request: Request) -> bool:
    return request.speculates or (request.late is not None and bool(request.resize))


def _resize(variant: StagedVariant, request: Request) -> StagedVariant:
    assert request.resize
    resizable = request.resize(stage := variant.stages[0])
    return replace(variant, stages=(stage._replace(program=resizable.program),), resizable=resizable)


def _each(change: Callable[[StagedVariant, Request], StagedVariant]) -> Callable[[ReplayPlan, Request], ReplayPlan]:
    return lambda plan, request: plan._replace(variants=tuple(change(each, request) for each in plan.variants))


# This runs once for a partition, and where sizes vary once more, after the first call has tuned Inductor's kernels.
# A training step of fixed sizes is split first, so that no kernel is fused across the split. ``PLAN`` takes each stage.
REPLAY = [
    Pass("split_training_step", _each(lambda each, to: _split(each, to.late)), _splits_first),
    Pass("select", _select, lambda request: request.select),
    Pass("resize", _each(_resize), lambda request: request.resize),
    Pass("split_before_writes", _each(lambda each, to: _split(each, to.late)), _splits_last),
]


def plan_replay(program: Program, kernels: Kernels, request: Request) -> ReplayPlan:
    plan: ReplayPlan = run_passes(REPLAY, ReplayPlan((StagedVariant.of(program, kernels),)), request)
    return plan
