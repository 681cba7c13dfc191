"""From a program whose sizes vary to one that a single capture can serve, and the formulas that each call needs."""

import bisect
import ctypes
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from devabs.compat.tensors import reinterpret
from devabs.ir.operands import Items, Operand, Symbol
from devabs.ir.printer import python
from devabs.ir.program import Launch, Program
from devabs.ir.sizes import Shape, largest, shapes_of, symbols_in
from devabs.ir.statements import Assign, CppCall, Statement
from devabs.ir.variants import Variants
from devabs.overrides import DeviceOpOverrides
from devabs.passes.resize import ROWS, SIZES, Request, Resizable, resize
from devabs.passes.table import Pass, run_passes
from devabs.pipeline.loader import load
from devabs.runtime.binaries import LoadedKernel

# For each variant of a partition whose sizes vary. ``PLAN`` then takes its program.
RESIZE = [Pass("resize", resize)]

_FUNCTIONS = {
    "math": math,
    "reinterpret_tensor": reinterpret,
    "float_bits": lambda value: ctypes.c_int32.from_buffer(ctypes.c_float(value)).value,
    "double_bits": lambda value: ctypes.c_int64.from_buffer(ctypes.c_double(value)).value,
}


def symbols_of(program: Program) -> tuple[str, ...]:
    given = [name for name in program.inputs if name in program.scalars]
    return (*given, *(each.target for each in program.prologue if isinstance(each, Assign)))


def known_shapes(program: Program, whole: Program) -> dict[str, Shape]:
    """Those that a partition, or a variant of it, can work out."""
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

    def __init__(self, resizable: Resizable, required: Sequence[Operand], request: Request, namespace: Any) -> None:
        program, symbols = resizable.program, request.symbols
        self.resizable, self.exact = resizable, resizable.exact
        self.is_fixed = bool(self.exact) and not resizable.varies
        self.exact_symbols = {number: self.exact[name] for number, name in enumerate(symbols) if name in self.exact}
        self.sizes, self.rows = (function(symbols, each, namespace) for each in (resizable.sizes, resizable.rows))
        self.extents = function(symbols, [resizable.sizes[slot] for slot in resizable.extents], namespace)
        self._conditions = function(symbols, list(dict.fromkeys([*required, *resizable.requirements])), namespace)
        padding = [resizable.flops, *(reach for _, reach in resizable.reaches)]
        self._padding = function([*symbols, ROWS.name], padding, namespace)
        made = list(map(python, program.results))
        self.results = function([*made, SIZES.name], resizable.results, namespace, program.prologue)
        capacities, known = resizable.capacities, program.scalars.union(request.shapes)
        self.sized_results = [
            (n, resizable.extents[capacities[name]]) for n, name in enumerate(made) if name in capacities
        ]
        dtypes = function([], list(resizable.dtypes.values()), namespace)([])
        self.itemsizes = {name: dtype.itemsize for name, dtype in zip(resizable.dtypes, dtypes)}
        self.unknown_inputs = [position for position, name in enumerate(program.inputs) if name not in known]
        self.sized_inputs = {p: capacities[name] for p, name in enumerate(program.inputs) if name in capacities}

    def allows(self, symbols: Sequence[Any]) -> bool:
        return all(self._conditions(symbols))

    def flops(self, symbols: Sequence[Any], rows: Sequence[int]) -> int:
        return self._padding([*symbols, rows])[0]

    def reaches(self, symbols: Sequence[Any], rows: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The number of a capacity, and the least that it can be for matmuls on so many rows."""
        return zip((number for number, _ in self.resizable.reaches), self._padding([*symbols, rows])[1:])


class Ladder:
    """A partition's variants, each rewritten for replay at any size."""

    def __init__(
        self, variants: Variants, whole: Program, namespace: Mapping[str, Any], ops: DeviceOpOverrides, example: Any
    ) -> None:
        def runs_again(launch: Launch) -> bool:
            return ops.queues_on_host and (isinstance(launch.code[0], CppCall) or ops.resizes_library_calls())

        plain = variants.each[-1].program
        names = symbols_of(plain)
        kernels = {name: each.binary.parameters for name, each in namespace.items() if isinstance(each, LoadedKernel)}
        self.each, self._limits = list[Formulas](), [variant.most for variant in variants.each[:-1]]
        for _, program, required in variants.each:
            request = Request(known_shapes(program, whole), names, kernels, runs_again, holds_at(names, example))
            self.each.append(Formulas(run_passes(RESIZE, program, request), required, request, namespace))
        self.symbols = reader_of_symbols(plain, namespace)
        self._load = function(names, [largest([variants.load, *self.each[-1].resizable.rows])], namespace)

    def load(self, symbols: Sequence[Any]) -> int:
        return self._load(symbols)[0]

    def without_new_libraries(self, peak: int, load: float) -> int:
        """The variant for a load, or an earlier one if it calls libraries that the peak's does not, for workspaces."""
        first, wanted = self.variant(peak), self.variant(load)
        more = (
            n for n in range(first, wanted + 1) if self.each[n].resizable.padded > self.each[first].resizable.padded
        )
        return next(more, wanted + 1) - 1

    def variant(self, load: float) -> int:
        return bisect.bisect_left(self._limits, load)  # type: ignore[type-var]


def reader_of_symbols(program: Program, namespace: Mapping[str, Any]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """From a call's arguments, whose layouts it checks."""
    return function(program.inputs, list(map(Symbol, symbols_of(program))), namespace, program.prologue)
