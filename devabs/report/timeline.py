"""When launches would run, given what each takes alone."""

from collections import defaultdict
from collections.abc import Sequence

from devabs.ir.plan import Plan, Record, Run, Wait


def _finishes(needs: Sequence[set[int]], costs: Sequence[float]) -> list[float]:
    """Return the earliest that each launch can end, on as many streams as it takes."""
    found: list[float] = []
    for before, cost in zip(needs, costs):
        found.append(cost + max((found[need] for need in before), default=0))
    return found


def critical_path(needs: Sequence[set[int]], costs: Sequence[float]) -> list[int]:
    """Return the longest chain of dependences, by what each launch takes alone."""
    finish, path = _finishes(needs, costs), []
    choices = set(range(len(needs)))
    while choices:
        path.append(last := max(choices, key=lambda index: (finish[index], index)))
        choices = needs[last]
    return path[::-1]


def starts(plan: Plan, costs: Sequence[float]) -> tuple[dict[int, float], dict[int, list[int]]]:
    """Return each launch's start under a plan, and the launches on other streams whose events it waits for."""
    now: dict[int, float] = defaultdict(float)
    last: dict[int, int] = {}
    events: dict[int, tuple[float, int | None]] = {}
    pending: dict[int, list[int]] = defaultdict(list)
    start, awaited = {}, {}
    for step in plan.steps:
        if isinstance(step, Record):
            events[step.event] = now[step.stream], last.get(step.stream)
        elif isinstance(step, Wait):
            time, launch = events[step.event]
            now[step.stream] = max(now[step.stream], time)
            pending[step.stream] += [] if launch is None else [launch]
        elif isinstance(step, Run):
            start[step.launch], awaited[step.launch] = now[step.stream], pending.pop(step.stream, [])
            now[step.stream] += costs[step.launch]
            last[step.stream] = step.launch
    return start, awaited
