"""The benchmark's result, summed up and printed."""

import statistics
from collections.abc import Callable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from devabs.bench.contenders import BY_HAND, COMPILE, DEVABS, EAGER, NO_REPLAY, ONE_STREAM, REDUCE_OVERHEAD

_ORDER = (EAGER, COMPILE, REDUCE_OVERHEAD, BY_HAND, NO_REPLAY, ONE_STREAM, DEVABS)


def _names(rows: list[dict[str, Any]]) -> list[str]:
    contenders = dict.fromkeys(name for row in rows for name in row)
    return [name for name in _ORDER if name in contenders] + [name for name in contenders if name not in _ORDER]


def measured(result: dict[str, Any]) -> list[dict[str, Any]]:
    return [workload for workload in result["workloads"] if "contenders" in workload]


def speedups(result: dict[str, Any], figure: str = "median_us", unseen: bool = False) -> dict[str, float]:
    """Return the geometric mean of devabs's speed-up over each other contender, on the unseen workloads or on
    the rest.
    """
    rows = [workload["contenders"] for workload in measured(result) if workload["unseen"] == unseen]
    ratios = {name: [row[name][figure] / row[DEVABS][figure] for row in rows if name in row] for name in _names(rows)}
    return {name: statistics.geometric_mean(each) for name, each in ratios.items() if name != DEVABS}


def summary(result: dict[str, Any]) -> dict[str, Any]:
    return {"speedups": speedups(result), "cold_speedups": speedups(result, "cold_us")}


def problems(result: dict[str, Any]) -> list[str]:
    found = [f"{w['workload']} failed: {w['failed']}" for w in result["workloads"] if "failed" in w]
    for workload in measured(result):
        name, identical = workload["workload"], workload.get("identical")
        found += [
            f"{name}: {contender} disagrees with eager (error {figures['error']:.2f} of a stale output's)"
            for contender, figures in workload["contenders"].items()
            if figures["correct"] is False
        ]
        if identical and identical["different"]:
            found.append(f"{name}: {identical['different']} of {identical['calls']} calls differ from streams=1")
        if (loaded := workload.get("identical_loaded")) and loaded["different"]:
            found.append(f"{name}: {loaded['different']} of {loaded['calls']} calls differ from the loaded export's")
    return found if measured(result) else [*found, "no workload ran"]


def show(result: dict[str, Any]) -> None:
    console = Console(width=200, markup=False, highlight=False)
    rows = measured(result)
    names = _names([workload["contenders"] for workload in rows])

    def table(title: str, cell: Callable[[dict[str, Any]], str]) -> None:
        grid = Table("workload", *names, title=title, title_justify="left", box=box.SIMPLE)
        for column in grid.columns[1:]:
            column.justify = "right"
        for workload in rows:
            found = workload["contenders"]
            grid.add_row(workload["workload"], *(cell(found[name]) if name in found else "" for name in names))
        console.print(grid)

    console.print(f"{result['hardware']}, torch {result['torch']}, {result['dtype']}, {result['rounds']} rounds")
    if rows:
        table("Median µs per call ± half the interquartile range", _time)
        table("Median µs per call, back to back", lambda c: f"{c['back_to_back_us']:.0f}")
        table("Seconds for the first calls (later columns reuse earlier kernels)", lambda c: f"{c['compile_s']:.1f}")
        if rows[0]["contenders"][DEVABS]["peak_reserved_mib"] is not None:
            table("Peak reserved MiB, weights included", lambda c: f"{c['peak_reserved_mib']:.0f}")
        table("Distance from eager, where a stale output scores 1", _error)
    for row in rows:
        if path := row.get("critical_path_us"):
            plan = f"{row['launches']} launches on {row['streams']} streams"
            console.print(f"{row['workload']}: {plan}, with a critical path of {path:.0f} µs")
        if reading := row.get("reading_us"):
            shares = (f"{name} {reading / each['median_us']:.0%}" for name, each in row["contenders"].items())
            console.print(
                f"{row['workload']}: reading its weights takes {reading:.0f} µs. Of that speed: {', '.join(shares)}"
            )
        if "load_s" in row:
            calls, different = (row["identical_loaded"][key] for key in ("calls", "different"))
            console.print(
                f"{row['workload']}: its export has {row['export_mib']:.0f} MiB, loads in {row['load_s']:.2f} s in a "
                f"new process, and gave devabs's bits in {calls - different} of {calls} calls"
            )
    for unseen in (False, True):
        warm, cold, streamed = (speedups(result, key, unseen) for key in ("median_us", "cold_us", "back_to_back_us"))
        for name, factor in warm.items():
            console.print(
                f"devabs over {name}{', on the unseen models' * unseen}: {factor:.2f}x (geomean), "
                f"{cold[name]:.2f}x on the first call of a turn, {streamed[name]:.2f}x back to back"
            )
    for workload in result["workloads"]:
        for name, reason in workload.get("left_out", {}).items():
            console.print(f"{workload['workload']}: {name} is left out, because it raised: {reason}")
        if "skipped" in workload:
            console.print(f"{workload['workload']} skipped: {workload['skipped']}")
    for note in dict.fromkeys(note for workload in rows for note in workload["contenders"][DEVABS]["fallbacks"]):
        console.print(f"fallback to {note}")
    if rows and "identical" in rows[0]:
        different, calls = (sum(w["identical"][key] for w in rows) for key in ("different", "calls"))
        console.print(f"{calls - different} of {calls} calls gave the bits of streams=1")
    for problem in problems(result):
        console.print(f"ERROR {problem}")


def _error(figures: dict[str, Any]) -> str:
    return "no verdict" if figures["error"] is None else f"{figures['error']:.3f}"


def _time(figures: dict[str, Any]) -> str:
    low, high = figures["quartiles_us"]
    return f"{figures['median_us']:.0f} ± {(high - low) / 2:.0f}"
