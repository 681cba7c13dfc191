"""Writes charts as text, as one self-contained page, and as a trace for Chrome and Perfetto."""

import dataclasses
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

from devabs.report.chart import Chart


def text(charts: Sequence[Chart]) -> str:
    """Return each stream's launches, with the launches on other streams that each waits for."""
    rows = []
    for number, chart in enumerate(charts):
        rows += [f"graph {number}"] * (len(charts) > 1)
        for stream in sorted({bar.stream for bar in chart.bars}):
            rows.append(f"  stream {stream}")
            for index, bar in enumerate(chart.bars):
                if bar.stream == stream:
                    after = f"  (after {', '.join(map(str, bar.after))})" if bar.after else ""
                    kernel = f"  [{bar.kernel}]" * (bar.kernel != bar.label)
                    rows.append(f"    {index:>3} {bar.label}{kernel}{after}")
    return "\n".join(rows)


def page(
    title: str, verdict: str, charts: Sequence[Chart], races: Sequence[str], fallbacks: Sequence[str], source: str
) -> str:
    graphs = list(map(dataclasses.asdict, charts))
    data = {
        "title": title,
        "verdict": verdict,
        "graphs": graphs,
        "races": races,
        "fallbacks": fallbacks,
        "source": source,
    }
    # With no "<" left, nothing in the data can end its script element. The page only ever sets text from it.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return resources.files(__package__).joinpath("page.html").read_text("utf-8").replace("__DATA__", embedded)


def trace(charts: Sequence[Chart]) -> str:
    events: list[dict[str, Any]] = []
    for number, chart in enumerate(charts):
        name = f"graph {number}" + (f", not timed: {chart.untimed}" if chart.untimed else "")
        events.append({"ph": "M", "name": "process_name", "pid": number, "args": {"name": name}})
        for stream in sorted({bar.stream for bar in chart.bars}):
            label = {"name": f"stream {stream}"}
            events.append({"ph": "M", "name": "thread_name", "pid": number, "tid": stream, "args": label})
        for bar in chart.bars:
            kind, place = "critical path" if bar.critical else "launch", {"pid": number, "tid": bar.stream}
            details = {"name": bar.label, "cat": kind, "args": {"kernel": bar.kernel, "source": bar.lines}}
            events.append({"ph": "X", "ts": bar.start, "dur": bar.length, **place, **details})
            for earlier in map(chart.bars.__getitem__, bar.after):
                flow = {"name": "event", "cat": "event", "id": len(events), "pid": number}
                events.append({"ph": "s", "tid": earlier.stream, "ts": earlier.start + earlier.length / 2, **flow})
                events.append({"ph": "f", "bp": "e", "tid": bar.stream, "ts": bar.start + bar.length / 2, **flow})
    return json.dumps({"traceEvents": events})
