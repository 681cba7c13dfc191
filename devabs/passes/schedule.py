"""Assigns launches to streams and places the events between them."""

from collections import defaultdict
from collections.abc import Mapping

from devabs.ir.plan import Plan, Record, Run, Step, Wait
from devabs.ir.program import Program
from devabs.passes.dependences import dependences

ENTRY = -1  # This is the work on the caller's stream before the call.

# For each stream, the latest launch on it that is known to be done. Launches are issued in program order,
# so one index stands for all before it on that stream.
Clock = tuple[int, ...]


def schedule(program: Program, limit: int, confined: Mapping[int, int] | None = None, lag: int = 0) -> Plan:
    """Spread a program over at most ``limit`` streams, with no wait that another implies.

    A ``confined`` launch takes one of the first so many. Launches keep their order and count as equally long: choosing
    among plans by the kernels' times gained 1%. With a ``lag``, no stream gets twice that far ahead of another.
    """
    needs = dependences(program)
    stream_of = _assign(program, needs, limit, confined or {})
    return Plan(program, _steps(stream_of, _waits(_in_step(needs, stream_of, lag) if lag else needs, stream_of)))


def _in_step(needs: list[set[int]], stream_of: list[int], lag: int) -> list[set[int]]:
    """A buffer can be reused only once its stream has waited for all that read it.

    Nothing needs a weight's gradient before a backward ends, so each would hold its operands until then.
    """
    behind, caught_up, more = dict[int, int](), dict[int, int](), list(needs)
    for index, stream in list(enumerate(stream_of))[lag:]:
        behind[stream_of[index - lag]] = index - lag
        if index - caught_up.get(stream, 0) >= lag:
            caught_up[stream], more[index] = index, needs[index].union(behind.values())
    return more


def _assign(program: Program, needs: list[set[int]], limit: int, confined: Mapping[int, int]) -> list[int]:
    """List scheduling. A launch goes where it can start first and adds no false dependence."""
    lasts, stream_of = [ENTRY], []
    finish, ancestors = {ENTRY: 0}, list[int]()
    for index, launch in enumerate(program.launches):
        before = 0
        for need in needs[index]:
            before |= ancestors[need] | 1 << need
        ready = max((finish[need] for need in needs[index]), default=0)
        width = 1 if launch.barrier or launch.on_host else min(limit, confined.get(index, limit))
        if free := [s for s, last in enumerate(lasts[:width]) if last == ENTRY or before >> last & 1]:
            stream = max(free, key=lambda s: (lasts[s] in needs[index], finish[lasts[s]], -s))
        elif len(lasts) < width:
            stream = len(lasts)
            lasts.append(ENTRY)
        else:
            stream = min(range(width), key=lambda s: (finish[lasts[s]], s))
        if (last := lasts[stream]) != ENTRY:
            before |= ancestors[last] | 1 << last
        finish[index] = max(ready, finish[last]) + 1
        ancestors.append(before)
        stream_of.append(stream)
        lasts[stream] = index
    return stream_of


def _waits(needs: list[set[int]], stream_of: list[int]) -> list[list[int]]:
    """For each launch, and last for the return, give the launches on other streams that it waits for."""
    count = 1 + max(stream_of, default=0)
    nothing = (ENTRY - 1,) * count
    clocks: dict[int, Clock] = {ENTRY: (ENTRY, *nothing[1:])}
    now = [clocks[ENTRY]] + [nothing] * (count - 1)
    lasts = {stream: index for index, stream in enumerate(stream_of)}
    waits = []
    for index, (wanted, stream) in enumerate(zip([*needs, set(lasts.values())], [*stream_of, 0])):
        clock, chosen = now[stream], []
        # The latest goes first, since it may cover the earlier ones.
        for need in [*sorted(wanted, reverse=True), ENTRY]:
            if clock[0 if need == ENTRY else stream_of[need]] < need:
                chosen.append(need)
                clock = tuple(map(max, clock, clocks[need]))
        now[stream] = clocks[index] = (*clock[:stream], index, *clock[stream + 1 :])
        waits.append(chosen)
    return waits


def _steps(stream_of: list[int], waits: list[list[int]]) -> tuple[Step, ...]:
    awaited = sorted({need for chosen in waits for need in chosen})
    event = {need: number for number, need in enumerate(awaited)}
    records: dict[int, list[Step]] = defaultdict(list)
    for need in awaited:
        records[need].append(Record(event[need], 0 if need == ENTRY else stream_of[need]))
    steps = records[ENTRY]
    for index, stream in enumerate(stream_of):
        steps += [*(Wait(event[need], stream) for need in waits[index]), Run(index, stream), *records[index]]
    return (*steps, *(Wait(event[need], 0) for need in waits[-1]))
