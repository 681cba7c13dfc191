"""Turns the sizes of a plan into functions, which each call at new sizes evaluates."""

import bisect
import ctypes
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from devabs.compat.tensors import reinterpret
from devabs.ir.operands import Items, Operand, Symbol
from devabs.ir.printer import python
from devabs.ir.program import Program
from devabs.ir.replay import ReplayPlan, StagedVariant
from devabs.ir.sizes import PADDED, Shape, largest, shapes_of, symbols_in
from devabs.ir.statements import Assign, Statement, variables
from devabs.passes.resize import ROWS, SIZES
from devabs.pipeline.loader import load

_FUNCTIONS = {
    "math": math,
    PADDED: lambda rows: rows,  # A requirement that holds for any count is tried on the true one.
    "reinterpret_tensor": reinterpret,
    "float_bits": lambda value: ctypes.c_int32.from_buffer(ctypes.c_float(value)).value,
    "double_bits": lambda value: ctypes.c_int64.from_buffer(ctypes.c_double(value)).value,
}


def symbols_of(program: Program) -> tuple[str, ...]:
    given = [name for name in program.inputs if name in program.scalars]
    return (*given, *(each.target for each in program.prologue if isinstance(each, Assign)))


def known_shapes(program: Program, whole: Program) -> dict[str, Shape]:
    """Return the shapes that a partition, or a variant of it, can work out."""
    symbols = set(symbols_of(program))
    shapes = shapes_of(whole) | shapes_of(program)
    return {name: shape for name, shape in shapes.items() if symbols_in(shape) <= symbols}


def function(
    names: Sequence[str], results: Sequence[Operand], namespace: Mapping[str, Any], first: Sequence[Statement] = ()
) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Return what gives some operands' values, from a sequence of the named variables' own."""
    lines = [f"[{', '.join(names)}] = given", *map(python, first), f"return {python(Items(tuple(results)))}"]
    body = "\n".join(lines).replace("\n", "\n    ")
    return load(f"def call(given):\n    {body}\n", {**namespace, **_FUNCTIONS})


def holds_at(symbols: Sequence[str], values: Sequence[Any]) -> Callable[[Operand], bool]:
    return lambda condition: bool(function(symbols, [condition], {})(values)[0])


class Formulas:
    """What a call needs to know of one variant. The functions take the values of the symbols."""

    def __init__(self, variant: StagedVariant, whole: Program, namespace: Mapping[str, Any]) -> None:
        assert variant.resizable
        self.resizable = resizable = variant.resizable
        program, symbols, capacities = resizable.program, symbols_of(variant.program), resizable.capacities
        reasons = resizable.specialized
        self.is_fixed = bool(reasons) and not resizable.varies
        self.specialized = {number: reasons[name] for number, name in enumerate(symbols) if name in reasons}
        self.sizes = function(symbols, resizable.sizes, namespace)
        self.rows = function(symbols, resizable.rows, namespace)
        self.extents = function(symbols, [resizable.sizes[slot] for slot in resizable.extents], namespace)
        self.fixed_extents = [isinstance(resizable.sizes[slot], int) for slot in resizable.extents]
        requirements = dict.fromkeys([*variant.requirements, *resizable.requirements])
        self._requirements = function(symbols, list(requirements), namespace)
        padding = [resizable.flops, *(reach for _, reach in resizable.reaches)]
        self._padding = function([*symbols, ROWS.name], padding, namespace)

        made = list(map(python, program.results))
        self.results = function([*made, SIZES.name], resizable.results, namespace, program.prologue)
        self.result_slots = {
            n: resizable.extents[capacities[name]] for n, name in enumerate(made) if name in capacities
        }
        self.has_fixed_results = variables(resizable.results) <= {*program.allocations, *program.inputs} - {SIZES.name}
        self.saved_results = [n for n, each in enumerate(resizable.results) if variables(each) & resizable.saved]
        self.dtypes = dict(zip(resizable.dtypes, function([], list(resizable.dtypes.values()), namespace)([])))
        self.made = made
        known = program.scalars.union(known_shapes(variant.program, whole))
        self.unknown_inputs = [position for position, name in enumerate(program.inputs) if name not in known]
        self.sized_inputs = {p: capacities[name] for p, name in enumerate(program.inputs) if name in capacities}
        self.padded_inputs = {p for p, name in enumerate(program.inputs) if name in resizable.padded_buffers}

    def allows(self, symbols: Sequence[Any]) -> bool:
        return all(self._requirements(symbols))

    def flops(self, symbols: Sequence[Any], rows: Sequence[int]) -> int:
        return self._padding([*symbols, rows])[0]

    def reaches(self, symbols: Sequence[Any], rows: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Yield the number of a capacity, and the least that it can be for matmuls on so many rows."""
        return zip((number for number, _ in self.resizable.reaches), self._padding([*symbols, rows])[1:])


class PlanFormulas:
    """The formulas of each variant, and those that pick one."""

    def __init__(self, plan: ReplayPlan, whole: Program, namespace: Mapping[str, Any]) -> None:
        plain = plan.variants[-1].program
        self.each = [Formulas(variant, whole, namespace) for variant in plan.variants]
        self.symbols = reader_of_symbols(plain, namespace)
        self._limits = [variant.most_rows or 0 for variant in plan.variants[:-1]]
        row_count = largest([plan.row_count, *self.each[-1].resizable.rows])
        self._row_count = function(symbols_of(plain), [row_count], namespace)

    def row_count(self, symbols: Sequence[Any]) -> int:
        return self._row_count(symbols)[0]

    def variant(self, row_count: float) -> int:
        return bisect.bisect_left(self._limits, row_count)

    def without_new_libraries(self, peak: int, row_count: float) -> int:
        """Return the variant for a row count, or the last before one that calls more libraries than the peak's.

        Each library takes a workspace, which is not worth holding for sizes that have not come.
        """
        first, wanted = self.variant(peak), self.variant(row_count)
        padded = [each.resizable.padded for each in self.each]
        return next((n for n in range(first, wanted + 1) if padded[n] > padded[first]), wanted + 1) - 1


def reader_of_symbols(program: Program, namespace: Mapping[str, Any]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Return what reads the symbols from a call's arguments, whose layouts it checks."""
    return function(program.inputs, list(map(Symbol, symbols_of(program))), namespace, program.prologue)
