"""A compiled graph, as both ``compile`` and ``load`` hand it over. It knows no compiler, and holds no device memory."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from devabs.compat import health, settings
from devabs.execution.options import Options
from devabs.execution.partition import ToCpp
from devabs.execution.work import Signature
from devabs.ir.printer import listed, python
from devabs.ir.program import Launch, Partition, Program
from devabs.ir.replay import ReplayPlan, Resizable, Stage, StagedVariant
from devabs.ir.sizes import PAD_ROWS, checked_shapes
from devabs.ir.statements import CppCall
from devabs.ir.variants import Variants
from devabs.overrides import DeviceOpOverrides
from devabs.passes import resize
from devabs.passes.saved import only_saved, result_buffers
from devabs.pipeline.formulas import PlanFormulas, holds_at, known_shapes, reader_of_symbols, symbols_of
from devabs.pipeline.loader import load
from devabs.pipeline.plan import Planner, Stored
from devabs.pipeline.replay import Kernels, Request, plan_replay
from devabs.runtime.binaries import LoadedKernel

# This takes a backend, an index and whether C++ will launch the program, and puts own kernels into it.
Select = Callable[[Program, DeviceOpOverrides, int, bool], tuple[Variants, Kernels]]
# This takes a partition, the whole, a backend, an index, one call's symbols and whether own kernels are wanted.
Vary = Callable[[Program, Program, DeviceOpOverrides, int, Mapping[str, Any], bool], tuple[Variants, Kernels]]


class Saved:
    """How many of a forward's last results only its backward sees. That is known after its first call."""

    count = 0


class Planned(NamedTuple):
    """A variant, with what makes the wrappers of its stages and what allocates its fresh results."""

    variant: StagedVariant
    planners: list[Planner]
    fresh: Callable[[], list[torch.Tensor]]


@dataclass(frozen=True, eq=False)
class Executable:
    program: Program
    namespace: Mapping[str, Any]
    device: torch.device
    aligned: frozenset[str]  # Its kernels take these inputs to be aligned.
    static: frozenset[str]  # These are the parameters and the buffers.
    partly_mutated: frozenset[str]  # These inputs must never be stored whole.
    is_backward: bool = False
    trains: bool = False
    saved: Saved = field(default_factory=Saved)
    vary: Vary | None = None  # This is None for eager's kernels, where a graph serves one set of sizes.
    fresh: int = 0  # So many of its last inputs are new memory for results.
    # Only a compiler can give the next five.
    select: Select | None = None
    to_cpp: ToCpp | None = None
    stored: Stored | None = None
    late: frozenset[str] | None = None  # For a whole training step, these inputs get their values during a call.
    unparsed: dict[str, None] = field(default_factory=dict)  # Each of these slows a kernel that cannot be parsed.
    # Only a file has these, by the fingerprints of its stages.
    measurements: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    _planned: dict[tuple[Any, ...], Planned] = field(default_factory=dict)
    _resizable: dict[tuple[Any, ...], tuple[PlanFormulas, list[Planned]]] = field(default_factory=dict)

    def planned(
        self, part: Partition, name: object, options: Options, ops: DeviceOpOverrides, index: int, speculates: bool
    ) -> Planned:
        """Return a partition's plan for one set of sizes, under torch's present settings."""
        in_cpp = options.wrapper == "cpp" and not options.replay
        select = self.select if options.own_kernels and (part.capturable or in_cpp) else None
        is_whole = part.program is self.program
        late = self.late if is_whole and part.capturable else None
        speculates = speculates and is_whole and part.capturable and not self.trains
        # A backend chooses its own kernels by torch's settings, and C++ holds them as loaded on one device.
        chosen_by = (settings.current(), index if in_cpp else None) if select else None
        splits = late is not None or (speculates and bool(part.program.written_inputs()))
        if (key := (ops, ops.generation, is_whole, name, chosen_by, splits)) not in self._planned:
            request = Request(select and (lambda program: select(program, ops, index, in_cpp)), late, None, speculates)
            (self._planned[key],) = self._with_planners(self._plan(part.program, {}, request), ops)
        return self._planned[key]

    def resizable(
        self, part: Partition, base: Planned, own_kernels: bool, index: int, speculates: bool, args: list[Any]
    ) -> tuple[PlanFormulas, list[Planned]]:
        """Return the plan for any sizes, once a call with these arguments has run ``base``."""
        vary, whole, program, ops = self.vary, self.program, base.variant.program, base.planners[0].ops
        assert vary
        if (key := (base.planners[0], index, own_kernels, speculates)) in self._resizable:
            return self._resizable[key]
        namespace, symbols = base.planners[0].namespace, symbols_of(program)
        example, kernels = reader_of_symbols(program, namespace)(args), base.variant.stages[0].kernels
        late, is_whole = self.late if len(base.variant.stages) > 1 else None, part.program is whole
        if late is not None and own_kernels and self.select:  # A step's own kernels were chosen for each stage.
            chosen, kernels = self.select(program, ops, index, False)
            program = chosen.each[0].program
        buffers, saved = result_buffers(part.program, whole), _saved(whole, self.saved, part.program)
        for_backward = frozenset().union(*(buffers[position] for position in saved))

        def select(part: Program) -> tuple[Variants, Kernels]:
            return vary(part, whole, ops, index, dict(zip(symbols, example)), own_kernels)

        def runs_again(launch: Launch) -> bool:
            is_ours = isinstance(launch.code[0], CppCall) or launch.name == PAD_ROWS
            return ops.queues_on_host and (is_ours or ops.info.resizes_library_calls)

        def resized(stage: Stage) -> Resizable:
            named = {**namespace, **stage.kernels}.items()
            parameters = {name: each.binary.parameters for name, each in named if isinstance(each, LoadedKernel)}
            shapes, holds = known_shapes(stage.program, whole), holds_at(symbols, example)
            kept = for_backward.intersection(stage.program.allocations)
            request = resize.Request(
                shapes,
                symbols,
                parameters,
                runs_again,
                holds,
                self.partly_mutated,
                ops.info.max_grid,
                self.trains,
                kept,
            )
            return resize.resize(stage.program, request)

        plan = self._plan(program, kernels, Request(select, late, resized, speculates and is_whole and not self.trains))
        return self._resizable.setdefault(key, (PlanFormulas(plan, whole, namespace), self._with_planners(plan, ops)))

    def _plan(self, program: Program, kernels: Kernels, request: Request) -> ReplayPlan:
        with health.collecting(self.unparsed):
            return plan_replay(program, kernels, request)

    def _with_planners(self, plan: ReplayPlan, ops: DeviceOpOverrides) -> list[Planned]:
        def planner(stage: Stage) -> Planner:
            found = Planner(stage.program, {**self.namespace, **stage.kernels}, ops, self.stored)
            if self.measurements:
                found.measurements.update(self.measurements.get(_fingerprint(stage.program), {}))
            return found

        def fresh(variant: StagedVariant) -> Callable[[], list[torch.Tensor]]:
            return (
                load(f"def call():\n    return [{listed(variant.fresh)}]\n", self.namespace) if variant.fresh else list
            )

        return [Planned(each, list(map(planner, each.stages)), fresh(each)) for each in plan.variants]

    def all_measurements(self) -> dict[str, Mapping[str, Any]]:
        planners = (planner for planned in self._planned.values() for planner in planned.planners)
        return {_fingerprint(planner.program): planner.measurements for planner in planners}

    def signature(self, part: Partition, variant: StagedVariant) -> Signature:
        whole, program, saved = self.program, part.program, self.saved
        inputs, mutated = list(enumerate(program.inputs)), variant.program.written_inputs()
        has_effects = any(launch.on_host or not launch.is_capturable for launch in program.launches)
        checks = checked_shapes(whole.prologue)  # Those of static inputs are gone, unless their sizes vary.
        return Signature(
            mutated=mutated,
            partly_mutated=frozenset(position for position, name in inputs if name in self.partly_mutated),
            symbolic=bool(program.scalars),
            speculable=program is whole and variant.stages[0].program.is_speculable(),
            # AOTAutograd merges a whole graph's overlapping inputs.
            may_alias=program is not whole and bool(variant.program.aliases),
            static=frozenset(position for position, name in inputs if name in self.static),
            sized=frozenset(p for p, name in inputs if not checks or name in checks or name not in self.static),
            repeatable=not (mutated or has_effects or self.is_backward),  # A backward frees its arguments as it goes.
            returns_flag=program.returns_flag,
            is_backward=self.is_backward,
            trains=self.trains,
            uses_rng=part.capturable and any(launch.random for launch in program.launches),
            has_custom_operators=any(_is_custom(launch.name) for launch in program.launches),
            runs_host_code=any(launch.on_host for launch in program.launches),
            saved=functools.partial(_saved, whole, saved, program),
            fresh=frozenset(p for p, name in inputs if name in whole.inputs[len(whole.inputs) - self.fresh :]),
        )


def _saved(whole: Program, saved: Saved, part: Program) -> frozenset[int]:
    return only_saved(whole, saved.count, part)


def _is_custom(name: str) -> bool:
    namespace, is_operator, _ = name.partition("::")
    return bool(is_operator) and namespace not in ("aten", "prims", "inductor", "devabs")


def _fingerprint(program: Program) -> str:
    """This names a program in an exported file, so it must stay the same in later releases."""
    text = "\n".join(python(statement) for launch in program.launches for statement in launch.code)
    return hashlib.sha256(text.encode()).hexdigest()
