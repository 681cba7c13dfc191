"""Takes out of a program the checks that are made elsewhere."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

from devabs.ir.program import Launch, Program
from devabs.ir.region import Region
from devabs.ir.statements import LayoutCheck, Statement, variables
from devabs.passes.dependences import dependences

_CHECK = "devabs::check_indices"


def drop_guarded_checks(program: Program, static: Iterable[int]) -> Program:
    """The guards have just checked these inputs' fixed layouts."""
    guarded = {program.inputs[position] for position in static if position < len(program.inputs)}

    def is_needed(statement: Statement) -> bool:
        return not (isinstance(statement, LayoutCheck) and statement.dtype is None and variables(statement) <= guarded)

    return replace(program, prologue=tuple(filter(is_needed, program.prologue)))


def place_checks(program: Program, is_step: bool) -> Program:
    """A step that can fail in other ways keeps its check of indices, since it will be cut into stages."""
    can_fail = any(not launch.cannot_fault and launch.name != _CHECK for launch in program.launches)
    if program.written_inputs() or (is_step and can_fail):
        return check_before_writes(program, is_step)
    return defer_index_check(program)


def defer_index_check(program: Program) -> Program:
    """Return the flag of ``devabs::check_indices`` for the caller to assert, so that the program cannot fault."""
    for launch in program.launches:
        if launch.name == _CHECK:
            rest = tuple(other for other in program.launches if other is not launch)
            results, uses = (*program.results, *launch.touched[1]), program.result_uses | launch.uses
            return replace(program, launches=rest, results=results, result_uses=uses, returns_flag=True)
    return program


def check_before_writes(program: Program, all_checks: bool) -> Program:
    """Have a program write no input until its indices have passed ``devabs::check_indices``.

    With ``all_checks``, its writes also wait for each other launch that can raise and needs none of them.
    """
    launches, needs = list(program.launches), dependences(program)
    late = _from_first_writes(program, needs)
    may_fail = (index for index, launch in enumerate(launches) if all_checks and not launch.cannot_fault)
    checks = {index for index in may_fail if index not in late and not launches[index].collective}
    checks |= {index for index, launch in enumerate(launches) if launch.name == _CHECK}
    first = set(checks)
    for index in reversed(range(len(launches))):
        first |= needs[index] if index in first else set()
    passed = tuple(Region(f"<check {index}>") for index in sorted(checks))
    for index, region in zip(sorted(checks), passed):
        launches[index] = replace(launches[index], writes=(*launches[index].writes, region))

    def waiting(launch: Launch) -> Launch:
        return replace(launch, reads=launch.reads + passed) if _writes_an_input(launch, program) else launch

    rest = (waiting(launch) for index, launch in enumerate(launches) if index not in first)
    return replace(program, launches=(*map(launches.__getitem__, sorted(first)), *rest))


def fails_cleanly(program: Program, at_index_check: bool) -> bool:
    """Say whether an error leaves no trace of the call of a step that has passed ``check_before_writes``."""
    late = _from_first_writes(program, dependences(program))
    failing = (index for index, each in enumerate(program.launches) if each.name == _CHECK or not at_index_check)
    has_effects = any(
        each.collective or (each.on_host and not each.name.startswith("aten::")) for each in program.launches
    )
    return not has_effects and all(program.launches[index].cannot_fault for index in late.intersection(failing))


def _from_first_writes(program: Program, needs: Sequence[Set[int]]) -> set[int]:
    """Return the launches that write an input, or need one that does."""
    late = set[int]()
    for index, launch in enumerate(program.launches):
        if _writes_an_input(launch, program) or not late.isdisjoint(needs[index]):
            late.add(index)
    return late


def _writes_an_input(launch: Launch, program: Program) -> bool:
    return any(region.buffer in program.inputs for region in launch.writes)
