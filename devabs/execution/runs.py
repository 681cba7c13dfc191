"""Puts the bound partitions of a program together into what runs it."""

from collections.abc import Sequence
from typing import Any

from devabs.compat.tensors import check_indices
from devabs.execution.call import current_call
from devabs.execution.replay.cache import GraphCache
from devabs.execution.variant import BoundVariant
from devabs.execution.work import Run
from devabs.ir.program import Partition, Program
from devabs.overrides import DeviceOpOverrides


def replayed(work: BoundVariant, cache: GraphCache, ops: DeviceOpOverrides, index: int) -> Run:
    def run(args: list[Any]) -> Sequence[Any]:
        call = current_call.get()
        if not call.is_enclosed:
            return cache.run(work, work, args)
        if call.sides is None:
            return work.warm(args)
        if not ops.is_capturing(stream := ops.current_stream(index)):  # The enclosing graph is replaying this call.
            return work.run(args)
        return work.record(args, [stream, *call.sides[stream]])

    return run


def asserting_flag(unchecked: Run, count: int) -> Run:
    def run(args: list[Any]) -> Sequence[Any]:
        results = unchecked(args)
        if len(results) == count:  # A replay has asserted it already, in the graph's own memory.
            check_indices(results[-1])
            return results[:-1]
        return results

    return run


def in_turn(whole: Program, parts: list[Partition], runs: list[Run]) -> Run:
    """Run partitions one after another, holding each variable no longer than it is needed."""
    last_use = {name: number for number, part in enumerate(parts) for name in part.program.inputs}

    def run(args: list[Any]) -> Sequence[Any]:
        values = dict(zip(whole.inputs, args))
        args.clear()
        for number, (part, run_part) in enumerate(zip(parts, runs)):
            results = run_part(
                [values.pop(name) if last_use[name] == number else values[name] for name in part.program.inputs]
            )
            values.update(zip(part.gives, results))
        return results

    return run
