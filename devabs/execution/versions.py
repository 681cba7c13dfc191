"""Lets autograd see a write to what a forward saved.

It compares version counters, and a view that a wrapper makes has a counter of its own. So does each result of a replay.
"""

from collections.abc import Sequence
from typing import Any

from devabs.execution.binding import Run
from devabs.execution.loans import buffers_in
from devabs.execution.session import Session
from devabs.frontend.tensors import sharing_versions
from devabs.graph.program import Program


def with_shared_versions(run: Run, program: Program | None) -> Run:
    """Give a result the counter of the input or the earlier result whose memory it lies in.

    The program, where it could be read, says which to look at.
    """
    inputs, outputs = _may_overlap(program) if program else (None, None)
    if outputs == []:
        return run

    def tied(args: list[Any], session: Session) -> Sequence[Any]:
        given = list(args) if inputs is None else [args[position] for position in inputs]
        results = list(run(args, session))
        positions = outputs or range(len(results))
        for position, result in zip(positions, sharing_versions([results[p] for p in positions], given)):
            results[position] = result
        return results

    return tied


def _may_overlap(program: Program) -> tuple[list[int], list[int]]:
    """The positions of the inputs and of the results that may share memory. An input that is returned as it is has its
    own counter.
    """
    tensors, inputs = program.result_uses - program.scalars, set(program.inputs)
    holders: dict[str, list[int]] = {}
    for position, result in enumerate(program.results):
        for buffer in () if result in inputs else buffers_in(result, tensors, program):
            holders.setdefault(buffer, []).append(position)
    shared = {p for buffer, found in holders.items() if buffer in inputs or len(found) > 1 for p in found}
    return [position for position, name in enumerate(program.inputs) if name in holders], sorted(shared)
