"""What a compiled function tells its user."""

from dataclasses import dataclass
from typing import Literal

from devabs.graph.plan import Plan

Kind = Literal["one stream", "no replay", "split graph", "eager", "eager op", "graph break"]


class Fallback(str):
    """A slower path that was taken, as ``"kind: reason"``."""

    kind: Kind
    reason: str

    def __new__(cls, kind: Kind, reason: str) -> "Fallback":
        self = super().__new__(cls, f"{kind}: {reason}")
        self.kind, self.reason = kind, reason
        return self

    def __getnewargs__(self) -> tuple[Kind, str]:  # type: ignore[override]
        return self.kind, self.reason


@dataclass(frozen=True)
class Stats:
    """The counters of one compiled function."""

    calls: int
    graphs: int  # compiled graphs that it has run
    captures: int
    replays: int
    fallbacks: tuple[Fallback, ...]
    bytes_held: int  # device memory held for replay
    right_guesses: int  # replays that were launched ahead of the guards
    wrong_guesses: int  # such launches whose results were not used


@dataclass(frozen=True)
class Shown:
    """One wrapper, for the report. A program of the user's streams has no plan of launches of its own."""

    source: str
    plan: Plan | None = None
    user_streams: int = 1


@dataclass(frozen=True, repr=False)
class Report:
    """What ``explain`` returns. ``print`` shows the schedule."""

    source: str
    streams: int
    launches: int
    races: list[str]
    fallbacks: list[Fallback]
    _schedule: str

    def __repr__(self) -> str:
        lines = [f"{self.launches} launches on {self.streams} stream{'s' * (self.streams != 1)}", self._schedule]
        lines += [f"race: {race}" for race in self.races] + [f"fallback to {note}" for note in self.fallbacks]
        return "\n".join(filter(None, lines))
