"""Lets independent work run while a collective is in flight."""

from dataclasses import replace

from devabs.ir.program import Program
from devabs.passes.dependences import dependences


def sink_collective_waits(program: Program) -> Program:
    """Move work that does not need a collective's result ahead of the wait for it.

    Collectives depend on each other, so every rank keeps their order. Work passes one group of waits at most, since
    what starts earlier holds its memory for longer.
    """
    if not any(launch.collective == "wait" for launch in program.launches):
        return program
    stages: list[int] = []
    latest = 0
    for launch, needs in zip(program.launches, dependences(program)):
        waits = launch.collective == "wait"
        after = (stages[need] + (waits and program.launches[need].collective != "wait") for need in needs)
        stages.append(max([latest - 1, 0, *after]))
        latest = max(latest, stages[-1])
    order = sorted(range(len(stages)), key=stages.__getitem__)
    return replace(program, launches=tuple(program.launches[index] for index in order))


def start_collectives_early(program: Program) -> Program:
    """Put ahead of each collective only what it needs, so that a gradient's overlaps the rest of the backward."""
    needs, order = dependences(program), dict[int, None]()
    for start in (index for index, launch in enumerate(program.launches) if launch.collective == "start"):
        wanted = {start}
        for index in reversed(range(start + 1)):
            if index in wanted and index not in order:
                wanted |= needs[index]
        order |= dict.fromkeys(sorted(wanted))
    order |= dict.fromkeys(range(len(needs)))
    return replace(program, launches=tuple(program.launches[index] for index in order))


def why_not_paired(program: Program) -> str | None:
    """A graph can hold its collectives only if it holds all of the program, and waits for just those that it starts."""
    started: list[set[str]] = []
    for launch in program.launches:
        buffers = {region.buffer for region in launch.writes if not region.buffer.startswith("<")}
        if launch.collective == "start":
            started.append(buffers)
        elif launch.collective == "wait":
            if (place := next((n for n, each in enumerate(started) if each & buffers), None)) is None:
                return "it waits for a collective that began before it"
            del started[place]
        elif launch.uncapturable:
            return launch.uncapturable
    return "it leaves a collective in flight" if started else None
