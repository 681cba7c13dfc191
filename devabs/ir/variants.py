"""A program whose sizes vary, as it is best run at each order of magnitude."""

from typing import NamedTuple

from devabs.ir.operands import Operand
from devabs.ir.program import Program


class Variant(NamedTuple):
    most_rows: int | None  # It is for at most so many rows.
    program: Program
    requirements: tuple[Operand, ...] = ()  # This is what its kernels take for granted.


class Variants(NamedTuple):
    row_count: Operand  # This is the rows of the largest matmul, or what is like them.
    each: tuple[Variant, ...]  # They go by rising ``most_rows``, and the last has no limit.

    @classmethod
    def of(cls, program: Program) -> "Variants":
        return cls(0, (Variant(None, program),))
