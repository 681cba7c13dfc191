"""Runs a function's one graph again without its guards, for a loop of ours in which nothing else changes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from devabs.compat.patches import holding
from devabs.compat.tensors import count_function_modes
from devabs.execution.work import Run
from devabs.jit.function import CompiledFunction
from devabs.jit.graph import Ran, watched

_PYTHON_RUNS = "graph break", "eager", "eager op"


def repeating(function: CompiledFunction, *fixed: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return what calls it with a tensor, which keeps its layout, and then with these arguments.

    The guards are left out once two calls in a row have been one graph, with all else the same and its one result
    returned. A function that changes Python's state fails that, since the graph or its arguments then differ.
    """
    status = function._state.status
    last: tuple[Run, list[Any]] | None = None
    is_proved = False

    def call(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal last, is_proved
        if last and is_proved:
            runs, replays = status.runs, status.replays
            status.runs += 1
            with torch._C._DisableAutocast():
                result: torch.Tensor = last[0]([tensor if each is None else each for each in last[1]])[0]
            status.count_call(runs, replays)
            return result
        with holding(watched, ran := list[Ran]()):
            result = function(tensor, *fixed)
        before, last = last, None
        runs_python = count_function_modes() or any(each.kind in _PYTHON_RUNS for each in list(status.fallbacks))
        if len(ran) == 1 and _same(ran[0].results, [result]) and not runs_python:
            others = [None if each is tensor else each for each in ran[0].args]
            if any(each is tensor for each in ran[0].args) and not any(each is None for each in ran[0].args):
                last = ran[0].run, others
                is_proved = before is not None and before[0] is last[0] and _same(before[1], others)
        return result

    return call


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    def key(values: Sequence[Any]) -> list[object]:
        return [(each,) if type(each) is int else id(each) for each in values]

    return key(first) == key(second)
