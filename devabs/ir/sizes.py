"""Arithmetic on sizes that are known only at run time."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from devabs.ir.operands import Buffer, Empty, Operand, SizeOp, Symbol
from devabs.ir.program import Program
from devabs.ir.statements import LayoutCheck, Statement, T, rewritten, walk

PADDED = "padded"
PAD_ROWS = "pad_rows"  # This names a function that fills a padded matrix, and the launches that call it.


class Shape(NamedTuple):
    sizes: tuple[Operand, ...]
    strides: tuple[Operand, ...]

    @property
    def extent(self) -> Operand:
        """Return the elements from the first to the last, if no size is 0."""
        return plus(1, *(times(plus(size, -1), stride) for size, stride in zip(*self)))


def plus(*terms: Operand) -> Operand:
    fixed = sum(term for term in terms if isinstance(term, int))
    return _joined("+", [term for term in terms if not isinstance(term, int)] + [fixed] * bool(fixed), 0)


def times(left: Operand, right: Operand) -> Operand:
    if isinstance(left, int) and isinstance(right, int):
        return left * right
    return 0 if 0 in (left, right) else _joined("*", [factor for factor in (left, right) if factor != 1], 1)


def factors(size: Operand) -> tuple[int, Counter[Operand]]:
    """Return a product's number and its other factors, which are the same however it is written."""
    if isinstance(size, SizeOp) and size.operator == "*":
        numbers, others = zip(*map(factors, size.operands))
        return math.prod(numbers), sum(others, Counter())
    return (size, Counter()) if isinstance(size, int) else (1, Counter([size]))


def padded(rows: Operand) -> SizeOp:
    """Return the count that a captured graph rounds so many rows up to."""
    return SizeOp(PADDED, (rows,))


def with_padding(node: T, bound: Callable[[Operand], Operand]) -> T:
    """Put something else in the place of each such count. ``bound`` is given the true one."""
    return rewritten(node, lambda part: bound(part.operands[0]) if getattr(part, "operator", "") == PADDED else None)


def is_padded(node: object) -> bool:
    return any(isinstance(part, SizeOp) and part.operator == PADDED for part in walk(node))


def largest(sizes: Sequence[Operand]) -> Operand:
    distinct = tuple(dict.fromkeys(sizes))
    return SizeOp("max", distinct) if len(distinct) > 1 else distinct[0] if distinct else 0


def at_most(left: Operand, right: Operand) -> SizeOp:
    return SizeOp("<=", (left, right))


def _joined(operator: str, parts: list[Operand], empty: int) -> Operand:
    return functools.reduce(lambda left, right: SizeOp(operator, (left, right)), parts) if parts else empty


def symbols_in(node: object) -> set[str]:
    return {part.name for part in walk(node) if isinstance(part, Symbol)}


def checked_shapes(statements: Sequence[Statement]) -> dict[str, Shape]:
    checks = (each for each in reversed(statements) if isinstance(each, LayoutCheck))
    return {each.tensor.name: Shape(each.sizes, each.strides) for each in checks if isinstance(each.tensor, Buffer)}


def shapes_of(program: Program) -> dict[str, Shape]:
    """Return the shape of each tensor that it allocates or checks."""
    checked = checked_shapes([*program.prologue, *(each for launch in program.launches for each in launch.code)])
    values = ((name, each.value) for name, each in program.allocations.items())
    return checked | {name: Shape(value.sizes, value.strides) for name, value in values if isinstance(value, Empty)}
