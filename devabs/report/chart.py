"""What every form of a report shows of one plan."""

from collections.abc import Sequence
from dataclasses import dataclass

from devabs.ir.plan import Plan, Run
from devabs.ir.program import Launch
from devabs.passes.dependences import dependences
from devabs.report import timeline


@dataclass(frozen=True)
class Bar:
    label: str  # This is in the user's words.
    kernel: str
    stream: int
    start: float
    length: float
    after: list[int]  # These are the launches on other streams whose events it waits for.
    critical: bool
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Chart:
    """Times are microseconds. Each launch was timed alone, and its start follows from the plan."""

    bars: list[Bar]
    critical_path: float
    untimed: str | None  # This is why every launch is drawn one unit long.


def chart(plan: Plan, costs: Sequence[float] | None, untimed: str | None) -> Chart:
    launches = plan.program.launches
    lengths = costs or [1.0] * len(launches)
    starts, awaited = timeline.starts(plan, lengths)
    path = set(timeline.critical_path(dependences(plan.program), lengths))
    streams = {step.launch: step.stream for step in plan.steps if isinstance(step, Run)}
    bars = [
        Bar(
            _label(launch),
            launch.name,
            streams[n],
            round(starts[n], 1),
            lengths[n],
            awaited[n],
            n in path,
            _lines(launch),
        )
        for n, launch in enumerate(launches)
    ]
    reason = None if costs else untimed or "it ran as part of a larger graph, or not at all"
    return Chart(bars, round(sum(lengths[n] for n in path), 1), reason)


def _label(launch: Launch) -> str:
    """Return a label such as ``layer1.0.conv2: conv2d + relu``, or ``q_proj and 2 more: linear``."""
    if not launch.origins:
        return launch.name
    first, operations = launch.origins[0], dict.fromkeys(origin.operation for origin in launch.origins)
    others = len({origin.module for origin in launch.origins}) - 1 if len(operations) == 1 else 0
    return f"{first.module}{f' and {others} more' * bool(others)}: " * bool(first.module) + " + ".join(operations)


def _lines(launch: Launch) -> tuple[str, ...]:
    return tuple(dict.fromkeys(origin.line for origin in launch.origins))
