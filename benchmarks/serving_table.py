"""The result of ``suite.py --serve``, summed up and printed."""

import statistics
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from services import UNSEEN
from serving import LARGEST

from devabs.bench.contenders import DEVABS
from devabs.bench.table import measured

_TIMES = [("steady", "median"), ("steady", "mean"), ("steady", "p99"), ("new", "mean"), ("new", "p99")]


def speedups(result: dict[str, Any], unseen: bool = False) -> dict[str, float]:
    """The geometric mean of devabs's speed-up in the steady state over each other contender, where that ran."""
    found: dict[str, list[float]] = {}
    for row in (w["contenders"] for w in measured(result) if (w["workload"] in UNSEEN) == unseen):
        for name in [name for name in row if name not in (DEVABS, LARGEST)]:
            found.setdefault(name, []).append(row[name]["steady"]["median_us"] / row[DEVABS]["steady"]["median_us"])
    return {name: statistics.geometric_mean(factors) for name, factors in found.items()}


def summary(result: dict[str, Any]) -> dict[str, Any]:
    return {"speedups": speedups(result)}


def problems(result: dict[str, Any]) -> list[str]:
    found = [f"{w['workload']} failed: {w['failed']}" for w in result["workloads"] if "failed" in w]
    found += [
        f"{workload['workload']}: {name} disagrees with eager (error {figures['error']:.2f} of a stale output's)"
        for workload in measured(result)
        for name, figures in workload["contenders"].items()
        if not figures["correct"]
    ]
    return found if measured(result) else [*found, "no workload ran"]


def show(result: dict[str, Any]) -> None:
    console = Console(width=200, markup=False, highlight=False)
    console.print(f"{result['hardware']}, torch {result['torch']}, {result['dtype']}")
    console.print("Times are µs per request. A new size is one that was seen at most once before.")
    for workload in measured(result):
        times = (f"{when} {what}" for when, what in _TIMES)
        title = f"{workload['workload']}, at {workload['sizes']} sizes"
        grid = Table("", *times, "MiB reserved", "captures", "error", title=title, title_justify="left", box=box.SIMPLE)
        for name, of in workload["contenders"].items():
            cells = (f"{of[when][f'{what}_us']:.0f}" if when in of else "" for when, what in _TIMES)
            grid.add_row(name, *cells, f"{of['reserved_mib']:.0f}", str(of.get("captures", "")), f"{of['error']:.3f}")
        for column in grid.columns[1:]:
            column.justify = "right"
        console.print(grid)
        for note in workload["contenders"][DEVABS]["fallbacks"]:
            console.print(f"fallback to {note}")
    for unseen in (False, True):
        for name, factor in speedups(result, unseen).items():
            console.print(f"devabs over {name}{', on the unseen models' * unseen}: {factor:.2f}x (geomean)")
    for workload in result["workloads"]:
        if "skipped" in workload:
            console.print(f"{workload['workload']} skipped: {workload['skipped']}")
    for problem in problems(result):
        console.print(f"ERROR {problem}")
