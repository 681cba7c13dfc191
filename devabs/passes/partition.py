"""Cuts what cannot be captured out of a program, so that the rest still replays."""

from collections.abc import Callable
from dataclasses import replace

from devabs.ir.program import Launch, Partition, Program
from devabs.passes.dependences import dependences

Fits = Callable[[Launch], bool]  # This says whether a graph can hold it.


def without_rng(launch: Launch) -> bool:
    return launch.is_capturable


def partition(program: Program, fits: Fits) -> list[Partition]:
    """Return the fewest partitions that, run in order, equal the program."""
    groups = _groups(program, fits)
    if len(groups) <= 1:
        return [Partition(program, all(map(fits, program.launches)) and bool(groups))]
    groups.append([])  # The results are put together outside any graph, so none is copied through one.
    needs = [{name for launch in group for name in launch.uses} for group in groups]
    needs[-1] |= program.result_uses
    last_need = {name: position for position, names in enumerate(needs) for name in names}
    exists = set(program.inputs)
    made = {name for launch in program.launches for name in launch.defines} | program.allocations.keys()
    sizes = tuple(sorted(last_need.keys() - made - exists))
    prologue = Program(program.inputs, (), tuple(map(program.variable, sizes)), prologue=program.prologue)
    partitions = [Partition(prologue, False, sizes)] if sizes else []
    for position, (group, names) in enumerate(zip(groups, needs)):
        allocated = {name: program.allocations[name] for name in sorted(names - exists) if name in program.allocations}
        local = {name for launch in group for name in launch.defines} | allocated.keys()
        part = replace(
            program,
            inputs=tuple(sorted(names - local)),
            launches=tuple(group),
            prologue=(),
            returns_flag=False,
            allocations=allocated,
            aliases={name: buffers for name, buffers in program.aliases.items() if name in local or name in names},
        )
        gives = tuple(sorted(name for name in local if last_need.get(name, 0) > position))
        if position < len(groups) - 1:
            part = replace(part, results=tuple(map(program.variable, gives)), result_uses=frozenset(gives))
        partitions.append(Partition(part, any(map(fits, group)), gives))
        exists |= local
    return partitions


def _groups(program: Program, fits: Fits) -> list[list[Launch]]:
    """Each launch goes into the earliest phase of its kind. Odd phases are captured.

    What lies between a collective and its wait stays there, to overlap with it.
    """
    phases: list[int] = []
    floor = latest = 0
    for launch, needs in zip(program.launches, dependences(program)):
        earliest = max([latest if launch.collective == "wait" else floor, *(phases[need] for need in needs)])
        phases.append(earliest + (earliest % 2 != fits(launch)))
        floor, latest = phases[-1] if launch.collective else floor, max(latest, phases[-1])
    groups: dict[int, list[Launch]] = {phase: [] for phase in sorted(set(phases))}
    for launch, phase in zip(program.launches, phases):
        groups[phase].append(launch)
    return list(groups.values())
