"""A serial program of launches: what the front end makes, and what the scheduler takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from devabs.ir.operands import Buffer, Empty, Items, Operand, Symbol
from devabs.ir.printer import python
from devabs.ir.region import Region
from devabs.ir.statements import Statement, takes_stream

_SMALL = 1 << 18  # This counts elements.


class Origin(NamedTuple):
    """One of the user's operations."""

    operation: str
    module: str  # This is its path, such as layer1.0.conv2, or empty.
    line: str


def has_seed_on_host(operator: str) -> bool:
    """That is so outside a capture. Inside one it is on the device, so the forward and the backward must agree."""
    return "efficient_attention" in operator


@dataclass(frozen=True)
class Launch:
    """One kernel or operator call, with the host statements that name and check its results."""

    name: str
    code: tuple[Statement, ...]
    reads: tuple[Region, ...] = ()
    writes: tuple[Region, ...] = ()
    uses: frozenset[str] = frozenset()  # These are variables that the code, and the allocations that it uses, need.
    defines: tuple[str, ...] = ()  # These are variables that the code assigns.
    barrier: bool = False  # It runs on the caller's stream, after everything before it and before everything after.
    on_host: bool = False  # It must run on the calling thread, where launches are otherwise queued to others.
    random: bool = False  # It uses a generator, so only a capture with ``uses_rng`` can hold it.
    cannot_fault: bool = False  # No values in its inputs can make it fail, hang or leave its buffers.
    collective: Literal["start", "wait"] | None = None
    uncapturable: str | None = None  # This is why it cannot be part of a captured graph.
    touched: tuple[tuple[Operand, ...], tuple[Operand, ...]] = ((), ())  # These are the tensors read and written.
    programmatic: bool = False  # It waits for the kernel before by itself, as programmatic dependent launch needs.
    origins: tuple[Origin, ...] = ()

    @property
    def takes_stream(self) -> bool:
        return any(map(takes_stream, self.code))

    @property
    def is_capturable(self) -> bool:
        return not (self.uncapturable or self.random)


@dataclass(frozen=True)
class Allocation:
    """A buffer that the program allocates itself. Buffers with equal ``shape_class`` can take each other's memory."""

    value: Operand
    shape_class: str | None = None
    layout: tuple[Operand, ...] = ()  # These are its sizes and its strides.
    small: bool = False  # Holding it while it is dead costs less than allocating another.

    @classmethod
    def of(cls, value: Operand) -> "Allocation":
        if not isinstance(value, Empty):
            return cls(value)
        sizes, strides = ([each for each in part if isinstance(each, int)] for part in (value.sizes, value.strides))
        extent: Operand = Items(value.sizes + value.strides)
        if (*sizes, *strides) == value.sizes + value.strides:
            extent = math.prod(sizes) and 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
        shape_class = f"empty_strided_{value.place} {python(value.dtype)} {python(extent)}"
        small = isinstance(extent, int) and extent <= _SMALL
        return cls(value, shape_class, (Items(value.sizes), Items(value.strides)), small)


@dataclass(frozen=True)
class Program:
    """Launches in an order that is right on one stream.

    A tensor variable is an input, an allocation, or defined by a launch, and names a buffer of the same name.
    ``aliases`` lists the other buffers that a launch-defined variable may point into.
    """

    inputs: tuple[str, ...]
    launches: tuple[Launch, ...]
    results: tuple[Operand, ...] = ()
    result_uses: frozenset[str] = frozenset()
    prologue: tuple[Statement, ...] = ()  # This is what depends on the inputs alone.
    allocations: Mapping[str, Allocation] = field(default_factory=dict)
    aliases: Mapping[str, frozenset[str]] = field(default_factory=dict)
    scalars: frozenset[str] = frozenset()  # These are variables that hold sizes, not tensors.
    returns_flag: bool = False  # Its last result says whether its indices were in range, and is not the caller's.

    def variable(self, name: str) -> Buffer | Symbol:
        return Symbol(name) if name in self.scalars else Buffer(name)

    def buffers_of(self, variable: str) -> frozenset[str]:
        return self.aliases.get(variable, frozenset()) | {variable}

    def has_triton(self) -> bool:
        return any(launch.takes_stream for launch in self.launches)

    def is_speculable(self) -> bool:
        """Say whether it has no effect but its results, whatever its inputs hold."""
        return not self.written_inputs() and all(launch.cannot_fault for launch in self.launches)

    def used_inputs(self) -> frozenset[int]:
        used = self.result_uses.union(*(launch.uses for launch in self.launches))
        return frozenset(position for position, name in enumerate(self.inputs) if name in used)

    def written_inputs(self) -> tuple[int, ...]:
        written = {region.buffer for launch in self.launches for region in launch.writes}
        return tuple(position for position, name in enumerate(self.inputs) if name in written)


@dataclass(frozen=True)
class Partition:
    """Part of a program, which is captured whole or not at all."""

    program: Program
    capturable: bool
    gives: tuple[str, ...] = ()  # the variables of the whole that its results are. The last has the whole's results.
