"""Takes out of a program the checks that are made elsewhere."""

from collections.abc import Iterable
from dataclasses import replace

from devabs.ir.program import Launch, Program
from devabs.ir.statements import LayoutCheck, Statement, variables
from devabs.passes.dependences import dependences

_CHECK = "devabs::check_indices"


def drop_guarded_checks(program: Program, static: Iterable[int]) -> Program:
    """The guards have just checked these inputs' fixed layouts."""
    guarded = {program.inputs[position] for position in static if position < len(program.inputs)}

    def is_needed(statement: Statement) -> bool:
        return not (isinstance(statement, LayoutCheck) and statement.dtype is None and variables(statement) <= guarded)

    return replace(program, prologue=tuple(filter(is_needed, program.prologue)))


def defer_index_check(program: Program) -> Program:
    """Return the flag of ``devabs::check_indices`` for the caller to assert, so that the program cannot fault."""
    for launch in program.launches:
        if launch.name == _CHECK:
            rest = tuple(other for other in program.launches if other is not launch)
            results, uses = (*program.results, *launch.touched[1]), program.result_uses | launch.uses
            return replace(program, launches=rest, results=results, result_uses=uses, returns_flag=True)
    return program


def check_before_writes(program: Program) -> Program:
    """Have a training step write no input until its indices have passed ``devabs::check_indices``."""
    launches, inputs = program.launches, set(program.inputs)
    if (place := next((index for index, launch in enumerate(launches) if launch.name == _CHECK), None)) is None:
        return program
    needs, first, check = dependences(program), {place}, launches[place]
    for index in reversed(range(place + 1)):
        first |= needs[index] if index in first else set()

    def waiting(launch: Launch) -> Launch:
        if not any(region.buffer in inputs for region in launch.writes):
            return launch
        return replace(launch, reads=launch.reads + check.writes, uses=launch.uses | check.uses)

    rest = (waiting(launch) for index, launch in enumerate(launches) if index not in first)
    return replace(program, launches=(*map(launches.__getitem__, sorted(first)), *rest))
