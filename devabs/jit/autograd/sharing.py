"""Makes results that share memory safe for autograd, which tells that by version counters and reference counts.

A view that a wrapper makes has its own of both, and so does each result of a replay. The program, where it could be
read, says which results to look at.
"""

from collections.abc import Sequence
from typing import Any

import torch

from devabs.compat.tensors import is_dense, is_plain, sharing_versions
from devabs.execution.replay.leases import leased_storages
from devabs.execution.work import Run
from devabs.ir.operands import Buffer
from devabs.ir.program import Program
from devabs.passes.saved import result_buffers


def with_shared_versions(run: Run, program: Program | None) -> Run:
    """Give a forward's result the counter of the input or earlier result that it lies in, so that a write is seen."""
    inputs, outputs = _needing_versions(program) if program else (None, None)
    if outputs == []:
        return run

    def tied(args: list[Any]) -> Sequence[Any]:
        given = list(args) if inputs is None else [args[position] for position in inputs]
        results = list(run(args))
        positions = outputs or range(len(results))
        for position, result in zip(positions, sharing_versions([results[p] for p in positions], given)):
            results[position] = result
        return results

    return tied


def with_separate_gradients(run: Run, program: Program | None) -> Run:
    shared = _shared(_holders(program), program) if program else None
    return run if shared == [] else lambda args: separated(run(args), shared)


def separated(results: Sequence[Any], shared: Sequence[int] | None = None) -> Sequence[Any]:
    """Make a backward's results fit to keep: none in a forward's graph, and no two in the same memory.

    Autograd keeps a dense gradient that nothing else refers to. So equal views become one tensor, which it then copies
    where it must, and other overlaps are copied here. ``shared`` has the positions to look at, where they are known.
    """
    apart, end = list(results), 0
    tensors = [p for p in shared or range(len(apart)) if is_plain(apart[p]) and apart[p].numel()]
    distinct: dict[object, torch.Tensor] = {}
    for position in sorted(tensors, key=lambda p: results[p].data_ptr()):
        tensor = results[position]
        view = (start := tensor.data_ptr()), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()
        if view not in distinct:
            dense = is_dense(tensor)
            must_move = (dense and start < end) or tensor.untyped_storage() in leased_storages
            distinct[view] = tensor.clone() if must_move else tensor
            end = max(end, start + tensor.nbytes * dense)
        apart[position] = distinct[view]
    return apart


def _shared(holders: dict[str, list[int]], program: Program) -> list[int]:
    """Return the results that may lie in an input or in another result."""
    inputs = set(program.inputs)
    return sorted({p for buffer, found in holders.items() if buffer in inputs or len(found) > 1 for p in found})


def _holders(program: Program) -> dict[str, list[int]]:
    """For each buffer, return the positions of the results that may point into it."""
    holders: dict[str, list[int]] = {}
    for position, buffers in enumerate(result_buffers(program, program)):
        for buffer in buffers:
            holders.setdefault(buffer, []).append(position)
    return holders


def _needing_versions(program: Program) -> tuple[list[int], list[int]]:
    """Return the positions of the inputs and of the results to compare.

    An input that is returned as it is needs nothing.
    """
    inputs = set(map(Buffer, program.inputs))
    made = {b: [p for p in found if program.results[p] not in inputs] for b, found in _holders(program).items()}
    return [position for position, name in enumerate(program.inputs) if made.get(name)], _shared(made, program)
