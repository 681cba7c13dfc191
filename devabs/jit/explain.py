"""Builds the report of a call."""

import statistics
import time
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from devabs.jit.function import CompiledFunction
from devabs.report.chart import chart
from devabs.report.report import Report, Steady
from devabs.runtime.device import synchronize

_WARMING = 5  # So many calls after the first are left out of the times.


def explain_call(compiled: CompiledFunction, args: tuple[Any, ...], kwargs: dict[str, Any], calls: int) -> Report:
    state = compiled._state
    state.status.explaining = True
    try:
        compiled(*args, **kwargs)
        state.status.explaining = False
        times = [_timed(compiled, args, kwargs) for _ in range(calls - 1)][_WARMING:]
        stats = compiled.stats()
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
        _stats=stats,
        steady=Steady(*map(statistics.median, zip(*times))) if calls >= 2 * _WARMING else None,
    )


def _timed(compiled: CompiledFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[float, float]:
    """Return the microseconds until a call returns, and then until the device is done."""
    start = time.perf_counter()
    results = tree_leaves(compiled(*args, **kwargs))
    returned = time.perf_counter()
    places = {each.device for each in results if isinstance(each, torch.Tensor) and not (each.is_cpu or each.is_meta)}
    for place in [compiled._settings.device] if compiled._settings.device or not places else places:
        synchronize(place)
    return (returned - start) * 1e6, (time.perf_counter() - returned) * 1e6
