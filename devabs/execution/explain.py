"""Builds the report of one call."""

from collections import defaultdict
from typing import Any

from devabs.execution.compiled import CompiledFunction
from devabs.execution.report import Report
from devabs.graph.plan import Plan, Record, Run, Wait


def explain_call(compiled: CompiledFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
    session = compiled._session
    session.probing = True
    try:
        compiled(*args, **kwargs)
    finally:
        compiled.release()
    shown = list(session.shown.values())
    plans = [entry.plan for entry in shown if entry.plan and entry.plan.program.launches]
    widest = max((plan.streams for plan in plans), default=1)
    return Report(
        source="\n\n".join(entry.source for entry in shown),
        streams=widest + max((entry.user_streams for entry in shown), default=1) - 1,
        launches=sum(len(plan.program.launches) for plan in plans),
        races=list(session.races),
        fallbacks=list(session.fallbacks),
        _schedule="\n".join(
            f"graph {n}\n{_lanes(plan)}" if plans[1:] else _lanes(plan) for n, plan in enumerate(plans)
        ),
    )


def _lanes(plan: Plan) -> str:
    """Each stream's launches, with the launches on other streams that each waits for."""
    rows: dict[int, list[str]] = defaultdict(list)
    last: dict[int, str] = {}
    recorded: dict[int, str] = {}
    waits: dict[int, list[str]] = defaultdict(list)
    for step in plan.steps:
        if isinstance(step, Record):
            recorded[step.event] = last.get(step.stream, "entry")
        elif isinstance(step, Wait):
            waits[step.stream].append(recorded[step.event])
        elif isinstance(step, Run):
            after = waits.pop(step.stream, [])
            name = plan.program.launches[step.launch].name
            rows[step.stream].append(
                f"    {step.launch:>3} {name}" + (f"  (after {', '.join(after)})" if after else "")
            )
            last[step.stream] = str(step.launch)
    return "\n".join(f"  stream {stream}\n" + "\n".join(rows[stream]) for stream in sorted(rows))
