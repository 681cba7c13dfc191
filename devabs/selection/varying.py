"""Gives library calls whose sizes vary to a backend's own kernels, whose grids and parameters are then formulas.

The best kernel depends on the size, so there is a choice for each power of two of the load. All are made and built at
once, so that no later call waits for a compiler.
"""

import contextlib
import hashlib
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from devabs.compat import health
from devabs.ir.operands import Operand, base_of
from devabs.ir.program import Launch, Program
from devabs.ir.sizes import Shape, at_most, largest, symbols_in
from devabs.ir.statements import BinaryCall, TritonCall
from devabs.ir.variants import Variant, Variants
from devabs.passes import merge
from devabs.runtime.binaries import Binary
from devabs.selection import own_builds, own_kernels, triton_binaries
from devabs.selection.epilogue import candidates
from devabs.selection.own_kernels import Choice, Offer, Selection
from devabs.selection.own_matmuls import always_aligned
from devabs.selection.patterns import library_calls
from devabs.selection.patterns.layouts import FEWEST_ROWS, MATMUL, Call, Layouts
from devabs.selection.symbolic import Size, Sizing, formula_of, values_at

_LEAST, _MOST = 16, 4096  # loads. The range also reaches this far from the first call's:
_BELOW, _ABOVE = 64, 16
_EXTENT = 2**30  # elements, which leaves room for a tile's worth of 32-bit indices


class Target(NamedTuple):
    layouts: Layouts
    namespace: Mapping[str, Any]
    aligned: frozenset[str]
    padded: Container[int]  # the launches that a library can do on padded rows
    example: Mapping[str, Any]  # one call's symbols
    device_type: str
    programmatic: bool
    offer: Offer
    form: triton_binaries.Format


def with_binaries(
    variants: Variants, namespace: Mapping[str, Any], form: triton_binaries.Format
) -> tuple[Variants, dict[str, Binary]]:
    """Inductor's kernels, which have run. One that is no plain binary stays, and is reported for making sizes exact."""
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


def variants(program: Program, target: Target) -> tuple[Variants, dict[str, Binary]]:
    if not (calls := _calls(program, target, Sizing([target.example]))):
        return Variants.of(program), {}
    load = largest([formula_of(_rows(call)) for call in calls.values()])
    (first,) = values_at(load, [target.example])
    low, high = max(_LEAST, first // _BELOW), max(_MOST, first * _ABOVE)
    levels = [1 << power for power in range((low - 1).bit_length(), (high - 1).bit_length() + 1)]
    sizing = Sizing([_scaled(target.example, load, level) for level in levels])
    calls = _calls(program, target, sizing)
    epilogues = candidates.find(program, calls, target.namespace, sizing)

    def offer(operator: str, *rest: Any) -> Any:
        return target.offer(f"sized {operator}", *rest)

    chosen = []
    for sizing.level in range(len(levels)):
        fused = own_kernels.fuse_horizontally(Selection(program, calls), offer)
        chosen.append(own_kernels.with_epilogues(fused, epilogues, offer).choices.values())
    sizing.is_choosing, common = False, dict(sizing.requirements)
    own_builds.build_together([choice.kernel for choices in chosen for choice in choices])
    found, binaries, last = list[Variant](), dict[str, Binary](), None
    for sizing.level, (level, choices) in enumerate(zip(levels, chosen)):
        sizing.requirements = dict(common)
        launches = dict(_launches(choices, binaries, target.form))
        taken = {index: calls[index] for group in launches for index in group if index in calls}
        if launches == last:  # either level's requirements are enough for these launches
            found[-1] = found[-1]._replace(most=level)
        else:
            found.append(Variant(level, _with(program, taken, launches, target), _required(taken, sizing)))
        last = launches
    return Variants(load, (*(found if last else found[:-1]), Variant(None, program))), binaries


def _calls(program: Program, target: Target, sizing: Sizing) -> dict[int, Call]:
    calls, found = library_calls.find(program, Layouts(target.layouts, sizing)), {}
    known = always_aligned(program, target.aligned)
    known |= {call.operands[-1] for index, call in calls.items() if program.launches[index].defines}
    for index, call in calls.items():
        numbers = chain(*((*t.shape, *t.stride(), t.storage_offset()) for t in call.tensors))
        if any(isinstance(number, Size) for number in numbers) and known.issuperset(map(base_of, call.operands)):
            found[index] = replace(call, options={**call.options, "pads": index in target.padded})
    return found


def _rows(call: Call) -> Any:
    shape = call.tensors[-1].shape
    if call.operator == MATMUL:
        return shape[-2]
    return math.prod((shape[0], *shape[2 : 3 if call.operator == "attention" else None]))


def _scaled(example: Mapping[str, Any], load: Operand, level: int) -> dict[str, Any]:
    """The symbols of a call like the example, with about this load."""
    names = symbols_in(load)

    def at(factor: float) -> dict[str, Any]:
        return {**example, **{name: max(FEWEST_ROWS, int(example[name] * factor)) for name in names}}

    points = [at(2 ** (step / 16)) for step in range(-192, 193)]
    return [points[0], *(point for point, found in zip(points, values_at(load, points)) if found <= level)][-1]


def _launches(
    choices: Iterable[Choice], binaries: dict[str, Binary], form: triton_binaries.Format
) -> Iterator[tuple[tuple[int, ...], tuple[str, BinaryCall]]]:
    for members, title, kernel, groups in choices:
        operands = dict(zip(map(id, chain(*kernel.calls)), chain(*groups), strict=True))
        with contextlib.suppress(triton_binaries.NoBinary):  # the library's call stays, and is reported
            binary, passed = triton_binaries.own_launch(title, kernel, operands, form)
            binaries[name := f"own_{hashlib.sha256(binary.image).hexdigest()[:12]}"] = binary
            yield members, (title, BinaryCall(name, passed[:3], passed[3:]))


def _with(
    program: Program, taken: Mapping[int, Call], launches: Mapping[tuple[int, ...], tuple[str, BinaryCall]], to: Target
) -> Program:
    program, merged = own_kernels.allocating(program, taken, to.device_type), dict[tuple[int, ...], Launch]()
    for group, (title, call) in launches.items():
        launch = merge.combined([program.launches[index] for index in group], title, call)
        merged[group] = replace(launch, programmatic=to.programmatic)
    return merge.merge(program, merged) if merged else program


def _required(taken: Mapping[int, Call], sizing: Sizing) -> tuple[Operand, ...]:
    tensors = (tensor for call in taken.values() for tensor in call.tensors)
    shapes = {Shape(*(tuple(map(formula_of, each)) for each in (t.shape, t.stride()))): None for t in tensors}
    found = [at_most(shape.extent, _EXTENT) for shape in shapes]
    found += [at_most(1, size) for shape in shapes for size in shape.sizes if not isinstance(size, int)]
    return tuple(dict.fromkeys([*sizing.requirements, *found]))
