"""Finds the matmuls that a library can run on more rows than they have, with no result changed.

A row of the product depends on one row of the left factor alone, so whatever lies in the added rows stays there. They
must be memory of our own, and in the product they must lie past all that anything reads.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import NamedTuple

from devabs.ir.operands import Buffer, LibraryCall, Operand, View
from devabs.ir.program import Program
from devabs.ir.sizes import Shape, at_most, is_padded, padded, symbols_in, times

MATMULS = {f"extern_kernels.{name}" for name in ("mm", "addmm", "bias_addmm")}


class Matrix(NamedTuple):
    buffer: str
    rows: Operand
    columns: Operand
    strides: tuple[Operand, ...]
    offset: Operand


class Padding(NamedTuple):
    call: LibraryCall
    matrices: Mapping[Operand, Matrix]  # These are those whose rows vary, by the operands that they are.
    rows: Operand
    fixed: frozenset[str]  # These are the symbols in all but the rows, which the library must be able to count on.
    requirement: Operand

    def padded_call(self) -> LibraryCall:
        def longer(operand: Operand) -> Operand:
            of = self.matrices.get(operand)
            return View(Buffer(of.buffer), (padded(of.rows), of.columns), of.strides, of.offset) if of else operand

        kwargs = tuple((name, longer(value)) for name, value in self.call.kwargs)
        return replace(self.call, args=tuple(map(longer, self.call.args)), kwargs=kwargs)


def paddings(
    program: Program, shapes: Mapping[str, Shape], holds: Callable[[Operand], bool], in_place: Container[str] = ()
) -> dict[int, Padding]:
    """Return how each launch can be padded, by its index. ``holds`` tries a condition on one call's sizes."""
    own = {
        name
        for name in (*program.inputs, *program.allocations)
        if symbols_in(shapes.get(name, ())) and name not in in_place
    }
    found = {}
    for index, launch in enumerate(program.launches):
        match launch.code:
            case [LibraryCall(function) as call] if function in MATMULS and not is_padded(call):
                padding = _padding(call, shapes, own, program.allocations)
                if padding and holds(padding.requirement):
                    found[index] = padding
    return found


def freely(found: Mapping[int, Padding]) -> set[int]:
    """Return the launches whose padding fixes no symbol by which any rows vary."""
    varying = symbols_in(tuple(padding.rows for padding in found.values()))
    return {index for index, padding in found.items() if varying.isdisjoint(padding.fixed)}


def _padding(call: LibraryCall, shapes: Mapping[str, Shape], own: set[str], made: Container[str]) -> Padding | None:
    keywords = dict(call.kwargs)
    (*bias, left, right), out = call.args, keywords.pop("out", 0)
    matrices = {operand: matrix for operand in (left, out, *bias) if (matrix := _matrix(operand, shapes))}
    if not {left, out} <= matrices.keys() or len({each.rows for each in matrices.values()}) > 1:
        return None
    product, others = matrices[out], [right, *(each for each in bias if each not in matrices), *keywords.values()]
    if product.buffer not in made or any(each.strides[0] and each.buffer not in own for each in matrices.values()):
        return None
    rest = [shapes.get(each.name, ()) if isinstance(each, Buffer) else each for each in others]
    fixed = frozenset(symbols_in((*rest, *(each[2:] for each in matrices.values()))))
    is_past_the_end = at_most(shapes[product.buffer].extent, times(product.rows, product.strides[0]))
    return Padding(call, matrices, product.rows, fixed, is_past_the_end)


def _matrix(operand: Operand, shapes: Mapping[str, Shape]) -> Matrix | None:
    match as_view(operand, shapes):
        case View(Buffer(name), (rows, columns), strides, offset) if symbols_in(rows):
            return Matrix(name, rows, columns, strides, offset)
    return None


def as_view(operand: Operand, shapes: Mapping[str, Shape]) -> View | None:
    """Return a matrix in a variable with its layout written out, or None for anything else."""
    if isinstance(operand, Buffer) and operand.name in shapes:
        operand = View(operand, *shapes[operand.name], 0)
    return (
        operand if isinstance(operand, View) and isinstance(operand.base, Buffer) and len(operand.sizes) == 2 else None
    )
