"""What ``stats()`` returns."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "one stream",
    "no replay",
    "new capture",
    "copy",
    "split graph",
    "eager",
    "eager op",
    "eager kernels",
    "graph break",
    "python wrapper",
    "slow path",
    "stock loop",
]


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
    graphs: int  # These are compiled graphs that it has run.
    captures: int
    replays: int
    fallbacks: tuple[Fallback, ...]
    bytes_held: int  # This is device memory held for replay.
    right_guesses: int  # These are replays that were launched ahead of the guards.
    wrong_guesses: int  # These are such launches whose results were not used.
    unchecked: tuple[str, ...] = ()  # These say why graphs were not checked against eager.
