"""Which memory a program's results point into."""

from devabs.ir.program import Program
from devabs.ir.statements import variables


def result_buffers(program: Program, whole: Program) -> list[set[str]]:
    """For each result of a program or of a partition of it, return the buffers that it may point into."""
    tensors = program.result_uses - whole.scalars
    return [set().union(*map(whole.buffers_of, variables(result) & tensors)) for result in program.results]


def only_saved(whole: Program, count: int, part: Program) -> frozenset[int]:
    """Return the results of a partition that the user never sees, where a forward's last ``count`` go to its
    backward.
    """
    if not count:
        return frozenset()
    visible = set().union(*result_buffers(whole, whole)[:-count])
    return frozenset(
        position for position, found in enumerate(result_buffers(part, whole)) if found and not found & visible
    )
