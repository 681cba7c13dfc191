"""Builds the report of one call."""

from typing import Any

from devabs.jit.function import CompiledFunction
from devabs.report.chart import chart
from devabs.report.report import Report


def explain_call(compiled: CompiledFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
    state = compiled._state
    state.status.explaining = True
    try:
        compiled(*args, **kwargs)
    finally:
        compiled.release()
    shown = [show() for show in state.shown.values()]
    planned = [(entry.plan, entry) for entry in shown if entry.plan and entry.plan.program.launches]
    widest = max((plan.streams for plan, _ in planned), default=1)
    return Report(
        source="\n\n".join(entry.source for entry in shown),
        streams=widest + max((entry.user_streams for entry in shown), default=1) - 1,
        launches=sum(len(plan.program.launches) for plan, _ in planned),
        races=list(state.status.races),
        fallbacks=state.status.all_fallbacks(),
        _title=state.status.clock.name,
        _charts=[chart(plan, entry.costs, entry.untimed) for plan, entry in planned],
        _compile_seconds=state.status.clock.seconds,
    )
