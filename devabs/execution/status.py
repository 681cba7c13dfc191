"""What a compiled or loaded function may do, and what it has done."""

from __future__ import annotations

import logging
import threading

from devabs.compat import health
from devabs.errors import ReplayError
from devabs.execution.options import Options
from devabs.report.stats import Fallback, Kind

log = logging.getLogger("devabs")


class Status:
    """It refers to no graph and no memory, so whatever serves the function can hold it."""

    def __init__(self, options: Options, lock: threading.RLock, name: str | None) -> None:
        self.options, self.name = options, name
        self.frozen = False
        # If so, launches are timed, and the first call is captured to learn whether that works.
        self.explaining = False
        self.calls = self.runs = self.captures = self.replays = 0
        self.fallbacks: dict[Fallback, None] = {}
        self.unchecked: dict[str, None] = {}
        self.races: dict[str, None] = {}
        self.lock = lock  # This guards its captured graphs.

    def note(self, kind: Kind, reason: str) -> None:
        if (note := Fallback(kind, reason)) not in self.fallbacks:
            self.fallbacks[note] = None
            log.info("fallback to %s%s", note, f", in {self.name}" if self.name else "")

    def not_checked(self, reason: str) -> None:
        if reason not in self.unchecked:
            self.unchecked[reason] = None
            log.info("a graph was not checked against eager, because %s", reason)

    def all_fallbacks(self) -> list[Fallback]:
        """Return its own, and once it has been called, those of the whole process."""
        shared = list(health.for_all) if self.calls else []
        return [*list(self.fallbacks), *(Fallback("slow path", reason) for reason in shared)]

    def fall_back(self, kind: Kind, reason: str) -> None:
        """Make a slower path visible, or refuse it under ``replay="require"``."""
        self.note(kind, reason)
        if kind in ("no replay", "eager") and self.options.replay == "require":
            raise ReplayError(
                f'replay="require", but this call cannot be replayed: {reason}. '
                'Remove the cause, or pass replay="auto" to let it run without replay.'
            )
