"""Plans memory by happens-before: where each buffer is allocated, reused and freed.

The allocator is stream-ordered: memory freed now may go to the next work on the stream that allocated it.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable

from devabs.ir.plan import Allocate, Free, Keep, Plan, Record, Run, Step, Wait

ENTRY = -1


class _Order:
    """Happens-before between the launches of a plan, as vector clocks."""

    def __init__(self, plan: Plan) -> None:
        now = [[ENTRY] * plan.streams for _ in range(plan.streams)]
        events: dict[int, list[int]] = {}
        self.clock: dict[int, list[int]] = {}
        self.stream_of = {ENTRY: 0}
        self.on: dict[int, list[int]] = defaultdict(list)
        for step in plan.steps:
            if isinstance(step, Record):
                events[step.event] = list(now[step.stream])
            elif isinstance(step, Wait):
                now[step.stream] = list(map(max, now[step.stream], events[step.event]))
            elif isinstance(step, Run):
                now[step.stream][step.stream] = step.launch
                self.clock[step.launch] = list(now[step.stream])
                self.stream_of[step.launch] = step.stream
                self.on[step.stream].append(step.launch)

    def lasts(self, launches: Iterable[int]) -> list[int]:
        return list({self.stream_of[launch]: launch for launch in sorted(launches)}.values())

    def firsts(self, launches: Iterable[int]) -> list[int]:
        return list({self.stream_of[launch]: launch for launch in sorted(launches, reverse=True)}.values())

    def done_by(self, launches: Iterable[int], later: int) -> bool:
        """Say whether all these launches are finished when ``later`` is."""
        return all(self.clock[later][self.stream_of[launch]] >= launch for launch in launches)

    def common_ancestor(self, launches: list[int]) -> int:
        return max(map(min, zip(*(self.clock[launch] for launch in launches))))

    def first_after(self, launches: list[int], stream: int) -> int | None:
        """Return the first launch on the stream by whose end all of these are finished."""
        launches_on = self.on[stream]
        position = bisect.bisect_left(launches_on, True, key=lambda later: self.done_by(launches, later))
        return launches_on[position] if position < len(launches_on) else None


def plan_memory(plan: Plan, reuse_window: int, captured: bool = False) -> Plan:
    """Add Allocate, Free and Keep steps. A buffer is reused if it died at most ``reuse_window`` launches ago.

    Unless the plan is ``captured``, inputs are freed too, and a small buffer is reused however long ago it died.
    """
    program, order = plan.program, _Order(plan)
    users: dict[str, set[int]] = defaultdict(set)
    owner = dict.fromkeys(program.inputs, 0)
    for index, launch in enumerate(program.launches):
        owner.update(dict.fromkeys(launch.defines, order.stream_of[index]))
        for variable in (*launch.uses, *launch.defines):
            for buffer in program.buffers_of(variable):
                users[buffer].add(index)
    returned = {buffer for variable in program.result_uses for buffer in program.buffers_of(variable)}
    before, after = _allocate(plan, order, users, returned, owner, reuse_window, not captured)
    handed_on = {step.reuses for steps in before.values() for step in steps if isinstance(step, Allocate)}

    kept: list[Step] = []
    held = program.scalars.union(handed_on, program.inputs if captured else ())
    for variable, stream in owner.items():
        if variable in held:
            continue
        buffers = [buffer for buffer in program.buffers_of(variable) if buffer in owner]
        points = [order.first_after(order.lasts(users[buffer]), owner[buffer]) for buffer in buffers]
        if users[variable] and not returned.intersection(buffers) and None not in points:
            after[max(point or 0 for point in points)].append(Free(variable, stream))
        elif stream != 0:
            kept.append(Keep(variable))

    steps = list(after[ENTRY])
    for step in plan.steps:
        steps += [*before[step.launch], step, *after[step.launch]] if isinstance(step, Run) else [step]
    return Plan(program, (*steps, *kept, *after[len(program.launches)]))


def _allocate(
    plan: Plan,
    order: _Order,
    users: dict[str, set[int]],
    returned: set[str],
    owner: dict[str, int],
    window: int,
    hoard: bool,
) -> tuple[dict[int, list[Step]], dict[int, list[Step]]]:
    """Return the Allocate steps before and after each launch, and note each buffer's stream in ``owner``."""
    program, end = plan.program, len(plan.program.launches)
    before: dict[int, list[Step]] = defaultdict(list)
    after: dict[int, list[Step]] = defaultdict(list)
    aliased = {buffer for buffers in program.aliases.values() for buffer in buffers}
    candidates: dict[str | None, list[str]] = defaultdict(list)
    dying: dict[int, list[str]] = defaultdict(list)
    starting: dict[int, list[str]] = defaultdict(list)
    for name in program.allocations:
        if users[name]:
            starting[min(users[name])].append(name)
        elif name in returned:
            after[end].append(Allocate(name, 0))
    for index in range(end):
        for name in starting[index]:
            wanted = program.allocations[name]
            firsts, pool = order.firsts(users[name]), candidates[wanted.shape_class]
            oldest = 0 if hoard and wanted.small else index - window
            recent = [old for old in reversed(pool[-16:]) if max(users[old]) >= oldest]
            # One of the same layout needs no view.
            recent.sort(key=lambda old: program.allocations[old].layout != wanted.layout)
            dead = (old for old in recent if all(order.done_by(order.lasts(users[old]), first) for first in firsts))
            if donor := next(dead, None):
                pool.remove(donor)
                owner[name] = owner[donor]
                before[index].append(Allocate(name, owner[name], donor))
            elif all(order.done_by([index], first) for first in firsts):
                owner[name] = order.stream_of[index]
                before[index].append(Allocate(name, owner[name]))
            else:
                # Several streams fill it at once, so it must exist, free of its past, before any of them starts.
                fork = order.common_ancestor(firsts)
                owner[name] = order.stream_of[fork]
                after[fork].append(Allocate(name, owner[name]))
            if wanted.shape_class and name not in returned and name not in aliased:
                dying[max(users[name])].append(name)
        for name in dying.pop(index, []):
            candidates[program.allocations[name].shape_class].append(name)
    return before, after
