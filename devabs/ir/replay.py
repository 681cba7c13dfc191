"""How a partition is replayed: a list of stages for each choice of kernels.

Fixed sizes are the case with one variant that is not resizable. A pure graph is the case with one stage.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from devabs.ir.listing import listing
from devabs.ir.operands import Empty, Operand
from devabs.ir.printer import listed, python
from devabs.ir.program import Program


@dataclass(frozen=True)
class Resizable:
    """A program that reads its sizes from a list, and the formulas for that list."""

    program: Program  # Its results are the variables that ``results`` are made of.
    results: tuple[Operand, ...]
    specialized: Mapping[str, str]  # For each symbol whose values need a capture each, this says why.
    varies: bool  # Whether it uses any other symbol.
    sizes: tuple[Operand, ...]  # The symbols come first.
    requirements: tuple[Operand, ...]
    extents: tuple[int, ...]  # For each capacity, this is the slot of a call's need.
    padded: int  # So many launches run on padded rows.
    rows: tuple[Operand, ...]  # Their bounds follow the capacities.
    flops: Operand  # This counts the padded matmuls. It takes ``ROWS``, the list of those bounds, as ``reaches`` do.
    reaches: tuple[tuple[int, Operand], ...]  # Each is a capacity's number and what a padded matrix needs of it.
    capacities: Mapping[str, int]  # This numbers the capacity of each buffer, and of each input that is copied.
    dtypes: Mapping[str, Operand]  # These are of the buffers that it allocates.
    padded_buffers: frozenset[str]  # A matmul reads or writes past the end of these.
    saved: frozenset[str]  # These lie apart from its other buffers, since a backward reads them where they are.


class Stage(NamedTuple):
    """What one graph captures, with the own kernels that it calls."""

    program: Program
    kernels: Mapping[str, Any]


@dataclass(frozen=True)
class StagedVariant:
    """Each stage takes all of the inputs. A second then takes the ``fresh`` buffers, and the first one's results."""

    program: Program  # This is the whole, as it was before it was split.
    stages: tuple[Stage, ...]
    fresh: tuple[Empty, ...] = ()  # These results get new memory on each call, as gradients do.
    most_rows: int | None = None
    requirements: tuple[Operand, ...] = ()  # Its kernels take these for granted.
    resizable: Resizable | None = None

    @classmethod
    def of(cls, program: Program, kernels: Mapping[str, Any], **rest: Any) -> "StagedVariant":
        return cls(program, (Stage(program, kernels),), **rest)

    def __str__(self) -> str:
        lines = [f"# a variant for {f'up to {self.most_rows}' if self.most_rows else 'any count of'} rows"]
        if self.resizable:
            lines += [f"# sizes[{slot}] = {python(size)}" for slot, size in enumerate(self.resizable.sizes)]
            lines += [f"# {name} is specialized, because {why}" for name, why in self.resizable.specialized.items()]
        lines += [f"# new on each call: {listed(self.fresh)}"] * bool(self.fresh)
        for number, (program, _) in enumerate(self.stages, 1):
            lines += [f"# stage {number}{', which can be speculated' * program.is_speculable()}", listing(program)]
        return "\n".join(lines)


class ReplayPlan(NamedTuple):
    variants: tuple[StagedVariant, ...]  # They go by rising ``most_rows``, and the last has no limit.
    row_count: Operand = 0  # This picks a call's variant. It is the rows of the largest matmul, or what is like them.

    def __str__(self) -> str:
        return "\n".join(map(str, self.variants))
