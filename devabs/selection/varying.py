"""Gives library calls whose sizes vary to a backend's own kernels, whose grids and parameters are then formulas.

The best kernel depends on the size, so there is a choice for each power of two of the row count. All are made and built
at once, so that no later call waits for a compiler.
"""

import contextlib
import hashlib
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, cast

from devabs.compat import health
from devabs.ir.operands import Buffer, Operand, SizeOp, base_of
from devabs.ir.program import Launch, Program
from devabs.ir.sizes import Shape, at_most, largest, symbols_in
from devabs.ir.statements import AlignmentCheck, BinaryCall, If, Statement, TritonCall
from devabs.ir.variants import Variant, Variants
from devabs.passes import merge
from devabs.runtime.binaries import Binary
from devabs.selection import own_builds, own_kernels, triton_binaries
from devabs.selection.own_kernels import Choice, Selection
from devabs.selection.patterns.layouts import MATMUL, Call
from devabs.selection.symbolic import Size, Sizing, formula_of, values_at

_LEAST, _MOST = 16, 4096  # Kernels are chosen for these row counts and those between.
_BELOW, _ABOVE = 64, 16  # The range also reaches so many times below and above the first call's.
_SMALLEST = 2  # Dynamo makes a size of 0 or 1 a constant.
_FEW_ROWS = 64  # Beyond these, a library's cost on the host no longer outweighs its better kernel.
_EXTENT = 2**30  # So many elements leave room for a tile's worth of 32-bit indices.


def with_binaries(
    variants: Variants, namespace: Mapping[str, Any], form: triton_binaries.Format
) -> tuple[Variants, dict[str, Binary]]:
    """Extract Inductor's kernels, which have run.

    One that is no plain binary stays, and is reported for specializing sizes.
    """
    binaries, extracted = dict[str, Binary](), dict[int, Launch]()
    for launch in variants.each[-1].program.launches:
        if isinstance(launch.code[0], TritonCall):
            try:
                found = triton_binaries.extract_binaries(Selection(Program((), (launch,))), namespace, form)
            except triton_binaries.NoBinary as why:
                health.parsed("kernel binary", launch.name, why)
            else:
                health.parsed("kernel binary", launch.name)
                extracted[id(launch)], binaries = found.program.launches[0], binaries | dict(found.kernels)

    def changed(program: Program) -> Program:
        return replace(program, launches=tuple(extracted.get(id(launch), launch) for launch in program.launches))

    each = tuple(variant._replace(program=changed(variant.program)) for variant in variants.each)
    return variants._replace(each=each), binaries


def aligned_among(calls: Mapping[int, Call], program: Program, inputs: frozenset[str]) -> dict[int, Call]:
    """Return the calls whose operands are always aligned, which a binary takes for granted."""
    known = {each.tensor for launch in program.launches for each in launch.code if isinstance(each, AlignmentCheck)}
    known |= set(map(Buffer, [*inputs, *program.allocations]))
    defining = (call for index, call in calls.items() if program.launches[index].defines)
    known |= {out for call in defining for out in call.operands[-call.outputs :]}
    return {index: call for index, call in calls.items() if known.issuperset(map(base_of, call.operands))}


def varying_among(calls: Mapping[int, Call], padded: Container[int]) -> dict[int, Call]:
    return {
        index: replace(call, options={**call.options, "pads": index in padded})
        for index, call in calls.items()
        if any(isinstance(n, Size) for t in call.tensors for n in (*t.shape, *t.stride(), t.storage_offset()))
    }


def variants(
    program: Program,
    calls: Mapping[int, Call],
    example: Mapping[str, Any],
    select: Callable[[Sizing], Selection],
    form: triton_binaries.Format,
) -> tuple[Variants, dict[str, Binary]]:
    """``calls`` are those whose sizes vary, and ``select`` chooses their kernels at a sizing's present level."""
    if not calls:
        return Variants.of(program), {}
    row_count = largest([formula_of(_rows(call)) for call in calls.values()])
    (first,) = values_at(row_count, [example])
    low, high = max(_LEAST, first // _BELOW), max(_MOST, first * _ABOVE)
    levels = [1 << power for power in range((low - 1).bit_length(), (high - 1).bit_length() + 1)]
    sizing, chosen = Sizing([_scaled(example, row_count, level) for level in levels]), []
    for sizing.level in range(len(levels)):
        selection = select(sizing)
        calls = selection.calls
        chosen.append(selection.choices.values())
    sizing.is_choosing, common = False, dict(sizing.requirements)
    own_builds.build_together([choice.kernel for choices in chosen for choice in choices])
    found, binaries, last = list[Variant](), dict[str, Binary](), None
    for sizing.level, (level, choices) in enumerate(zip(levels, chosen)):
        sizing.requirements = dict(common)
        launches = dict(_launches(choices, binaries, form))
        taken = {index: calls[index] for group in launches for index in group if index in calls}
        if launches == last:  # Either level's requirements are enough for these launches.
            found[-1] = found[-1]._replace(most_rows=level)
        else:
            found.append(Variant(level, _with(program, taken, launches, form), _required(taken, sizing)))
        last = launches
    return Variants(row_count, (*(found if last else found[:-1]), Variant(None, program))), binaries


def single(
    selection: Selection,
    sizing: Sizing,
    required: tuple[Operand, ...],
    binaries: dict[str, Binary],
    form: triton_binaries.Format,
) -> Variant:
    """Return a variant for all sizes, with the kernels that were chosen at the sizing's one level."""
    sizing.is_choosing = False
    own_builds.build_together([choice.kernel for choice in selection.choices.values()])
    launches = dict(_launches(selection.choices.values(), binaries, form))
    taken = {index: selection.calls[index] for group in launches for index in group if index in selection.calls}
    return Variant(None, _with(selection.program, taken, launches, form), (*required, *_required(taken, sizing)))


def few_rows(program: Program) -> Sizing:
    return Sizing([dict.fromkeys(sorted(program.scalars), _FEW_ROWS // 2)])


def as_branches(
    selection: Selection, sizing: Sizing | None, binaries: dict[str, Binary], form: triton_binaries.Format
) -> Program:
    """Launch each choice as a binary. Where sizes vary, the library's calls stay, for all but a few rows."""
    program, merged, assumed = selection.program, {}, dict(sizing.requirements if sizing else {})
    for choice in selection.choices.values():
        if sizing:
            sizing.is_choosing, sizing.requirements = False, dict(assumed)
        for group, (title, call) in _launches([choice], binaries, form):
            launches, code = [program.launches[index] for index in group], cast(Statement, call)
            if sizing:
                calls = {index: selection.calls[index] for index in group}
                known = frozenset().union(*(launch.uses for launch in launches))
                required = [each for each in _required(calls, sizing) if symbols_in(each) <= known]
                is_few = at_most(formula_of(_rows(calls[group[0]])), _FEW_ROWS)
                code = If(SizeOp("and", (is_few, *required)), (call,), tuple(each.code[0] for each in launches))
            merged[group] = merge.combined(launches, title, code)
    return merge.merge(program, merged) if merged else program


def _rows(call: Call) -> Any:
    shape = call.tensors[-1].shape
    if call.operator == MATMUL:
        return shape[-2]
    return math.prod((shape[0], *shape[2 : 3 if call.operator == "attention" else None]))


def _scaled(example: Mapping[str, Any], row_count: Operand, level: int) -> dict[str, Any]:
    """Return the symbols of a call like the example, with about so many rows."""
    names = symbols_in(row_count)

    def at(factor: float) -> dict[str, Any]:
        return {**example, **{name: max(_SMALLEST, int(example[name] * factor)) for name in names}}

    points = [at(2 ** (step / 16)) for step in range(-192, 193)]
    return [points[0], *(point for point, found in zip(points, values_at(row_count, points)) if found <= level)][-1]


def _launches(
    choices: Iterable[Choice], binaries: dict[str, Binary], form: triton_binaries.Format
) -> Iterator[tuple[tuple[int, ...], tuple[str, BinaryCall]]]:
    for members, title, kernel, groups in choices:
        operands = dict(zip(map(id, chain(*kernel.calls)), chain(*groups), strict=True))
        with contextlib.suppress(triton_binaries.NoBinary):  # The library's call stays, and is reported.
            binary, passed = triton_binaries.own_launch(title, kernel, operands, form)
            binaries[name := f"own_{hashlib.sha256(binary.image).hexdigest()[:12]}"] = binary
            yield members, (title, BinaryCall(name, passed[:3], passed[3:]))


def _with(
    program: Program,
    taken: Mapping[int, Call],
    launches: Mapping[tuple[int, ...], tuple[str, BinaryCall]],
    to: triton_binaries.Format,
) -> Program:
    program, merged = own_kernels.allocating(program, taken, to.ops.info.torch_device), dict[tuple[int, ...], Launch]()
    for group, (title, call) in launches.items():
        launch = merge.combined([program.launches[index] for index in group], title, call)
        merged[group] = replace(launch, programmatic=bool(to.ops.kernel_prologue(to.device)))
    return merge.merge(program, merged) if merged else program


def _required(taken: Mapping[int, Call], sizing: Sizing) -> tuple[Operand, ...]:
    tensors = (tensor for call in taken.values() for tensor in call.tensors)
    shapes = {Shape(*(tuple(map(formula_of, each)) for each in (t.shape, t.stride()))): None for t in tensors}
    found = [at_most(shape.extent, _EXTENT) for shape in shapes]
    found += [at_most(1, size) for shape in shapes for size in shape.sizes if not isinstance(size, int)]
    return tuple(dict.fromkeys([*sizing.requirements, *found]))
