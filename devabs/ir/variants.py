"""A program whose sizes vary, as it is best run at each order of magnitude."""

from typing import NamedTuple

from devabs.ir.operands import Operand
from devabs.ir.program import Program


class Variant(NamedTuple):
    most: int | None  # the greatest load that it is for
    program: Program
    requirements: tuple[Operand, ...] = ()  # what its kernels take for granted


class Variants(NamedTuple):
    load: Operand  # the rows of the largest matmul, or what is like them
    each: tuple[Variant, ...]  # by rising loads. The last has no limit.

    @classmethod
    def of(cls, program: Program) -> "Variants":
        return cls(0, (Variant(None, program),))
