"""Finds the runs of a placed program that one graph can hold: every stream forks from the first and rejoins it.

What is left between fork-joins runs on the user's own streams and events, so unjoined work stays asynchronous.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from devabs.ir.trace import Op, Placed
from devabs.passes.user_streams.clocks import Clocks


def group(placed: Placed, capturable: Container[str], timed: Container[int], forks: Container[int]) -> Placed:
    """Merge such runs into "fork_join" ops. ``forks`` are the streams whose backend can capture several."""
    ops: list[Op] = []
    start = 0
    while start < len(placed.ops):
        run = placed.ops[start : start + _length(placed, placed.ops[start:], capturable, timed, forks)]
        if sum(op.work is not None and bool(op.work.accesses or op.work.kind == "compiled") for op in run) > 1:
            ops.append(Op("fork_join", run[0].stream, ops=run))
            start += len(run)
        else:
            ops.append(placed.ops[start])
            start += 1
    return replace(placed, ops=tuple(ops))


def _length(
    placed: Placed, ops: Sequence[Op], capturable: Container[str], timed: Container[int], forks: Container[int]
) -> int:
    """Return how many of these ops make the longest closed fork-join."""
    root, clocks = ops[0].stream, Clocks(placed.devices)
    if root is None:
        return 0
    joined: set[int | None] = {root}
    recorded: set[int | None] = set()
    unawaited: set[int | None] = set()
    definer: dict[str, int] = {}
    issued = length = 0
    for position, op in enumerate(ops):
        if op.operation == "wait" and op.event in recorded and op.stream is not None:
            if op.stream != root and (root not in forks or placed.devices[op.stream] != placed.devices[root]):
                break
            joined.add(op.stream)
            unawaited.discard(op.event)
        elif op.stream not in joined:
            break
        elif op.operation == "record" and op.event not in timed and op.event not in unawaited:
            recorded.add(op.event)
            unawaited.add(op.event)
        elif op.work is not None and op.work.name in capturable:
            if any(definer.get(name, 0) & ~clocks.now(op.stream) for name in op.work.uses):
                break
            definer.update(dict.fromkeys(op.work.defines, 1 << position))
            issued |= 1 << position
        elif op.operation != "record_stream":
            break
        clocks.issue(op, 1 << position)
        # A stream that only waited has no work to join, yet a capture that it entered still needs it back.
        idle = joined - {root} - {o.stream for o in ops[: position + 1] if o.operation == "record"}
        if not unawaited and not idle and not issued & ~clocks.now(root):
            length = position + 1
    return length


def interface(placed: Placed, position: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the variables that the fork-join at a position takes, and those that it gives to the rest of the
    program.
    """
    inside = placed.ops[position].ops
    defined = [name for op in inside if op.work for name in op.work.defines]
    later = {name for op in placed.ops[position + 1 :] for name in uses(op)} | set(placed.trace.results)
    taken = dict.fromkeys(name for op in inside for name in uses(op) if name not in defined)
    return tuple(taken), tuple(name for name in defined if name in later)


def uses(op: Op) -> tuple[str, ...]:
    return op.work.uses if op.work else (*op.operands, *(name for inner in op.ops for name in uses(inner)))


def streams_of(fork_join: Op) -> list[int]:
    return list(
        dict.fromkeys(op.stream for op in fork_join.ops if op.stream is not None and op.operation != "record_stream")
    )


class WholeCall(NamedTuple):
    """Where a Dynamo graph has the arguments and the streams of its one fork-join, and where that has its results."""

    taken: list[int]
    streams: list[int]
    results: list[int]


def whole_call(placed: Placed) -> WholeCall | None:
    """Return None unless the program is one fork-join on the caller's stream, and nothing else outlasts the call."""
    if [op.operation for op in placed.ops] != ["fork_join"] or placed.events or placed.still_open:
        return None
    (whole,), (taken, given), trace = placed.ops, interface(placed, 0), placed.trace
    if list(placed.ambient.values()) != [whole.stream] or not set(trace.results) <= set(given):
        return None
    # A speculative launch waits for each of the call's streams, so none may be idle.
    if any(op.operation == "record_stream" for op in whole.ops) or len(streams_of(whole)) < len(placed.devices):
        return None
    position = {name: number for number, name in enumerate(trace.inputs)}.__getitem__
    return WholeCall([*map(position, taken)], [*map(position, trace.streams)], [*map(given.index, trace.results)])
