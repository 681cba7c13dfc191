"""A program placed on streams: the steps that the host issues, in order. Stream 0 is the caller's."""

from dataclasses import dataclass

from devabs.ir.program import Program


@dataclass(frozen=True)
class Run:
    launch: int
    stream: int


@dataclass(frozen=True)
class Record:
    event: int
    stream: int


@dataclass(frozen=True)
class Wait:
    event: int
    stream: int


@dataclass(frozen=True)
class Allocate:
    """Take memory from the stream's allocator, or take over that of a dead buffer."""

    buffer: str
    stream: int
    reuses: str | None = None


@dataclass(frozen=True)
class Free:
    """Drop a variable. The allocator may give its memory to the next work on ``stream``, which allocated it."""

    variable: str
    stream: int


@dataclass(frozen=True)
class Keep:
    """Tell the allocator that a variable from a side stream's memory is also in use on stream 0."""

    variable: str
    stream: int = 0


Step = Run | Record | Wait | Allocate | Free | Keep


@dataclass(frozen=True)
class Plan:
    program: Program
    steps: tuple[Step, ...]

    @property
    def streams(self) -> int:
        return 1 + max((step.stream for step in self.steps), default=0)


def dropped_by_launches(plan: Plan) -> dict[int, list[str]]:
    """Where launches are queued on the host, return the results of launches whose life each one ends.

    The host runs too far ahead to drop anything, so what it allocated lives to the end of the call.
    """
    defined = {name for launch in plan.program.launches for name in launch.defines}
    found: dict[int, list[str]] = {}
    dropped: list[str] = []
    for step in plan.steps:
        if isinstance(step, Run):
            found[step.launch] = dropped = []
        elif isinstance(step, Free) and step.variable in defined:
            dropped.append(step.variable)
        elif not isinstance(step, Allocate | Free):
            dropped = []
    return found
