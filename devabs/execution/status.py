"""What a compiled or loaded function may do, and what it has done."""

from __future__ import annotations

import itertools
import logging
import sys
import threading
import traceback
import warnings

from devabs.compat import health
from devabs.errors import PerformanceWarning, ReplayError
from devabs.execution.options import Options
from devabs.report.fallbacks import ALL_IN_EAGER, NO_ADVICE, Advice, Fallback, Kind, costliest
from devabs.report.progress import Clock

log = logging.getLogger("devabs")

_NOT_THE_USERS = "devabs", "torch", "contextlib"
_PATIENCE = 32  # The calls that were not replayed must lead those that were by so many, before the user is warned.


class Status:
    """It refers to no graph and no memory, so whatever serves the function can hold it."""

    def __init__(self, options: Options, lock: threading.RLock, name: str | None) -> None:
        self.options, self.name = options, name
        self.frozen = False
        # If so, launches are timed, and the first call is captured to learn whether that works.
        self.explaining = False
        self.calls = self.runs = self.captures = self.replays = 0
        self.replayed_calls = 0  # This leaves out those that were speculated.
        self._lead = self._last_slow = 0
        self._has_warned = False
        self.clock, self.place = Clock(name or "a function"), ""  # The place is the line that defines it.
        self.fallbacks: dict[Fallback, None] = {}
        self.unchecked: dict[str, None] = {}
        self.traces_loaded, self.uncached = 0, dict[str, None]()
        self.races: dict[str, None] = {}
        self.lock = lock  # This guards its captured graphs.

    def count_call(self, runs: int, replays: int) -> None:
        """Count a call that was not speculated. The counters had these values at its start."""
        self.calls += 1
        runs, replays = self.runs - runs, self.replays - replays
        if replays and 2 * replays >= runs:
            self.replayed_calls += 1
        elif not self._has_warned:
            self._lead = max(self._lead - (self.calls - self._last_slow - 1), 0) + 1
            self._last_slow = self.calls
            if self._lead >= _PATIENCE:
                self._lead = 0
                self._warn_of_slow_calls(has_run_a_graph=bool(runs))

    def _warn_of_slow_calls(self, has_run_a_graph: bool) -> None:
        causes = [each for each in list(self.fallbacks) if each.kind in ("eager", "no replay") or each == ALL_IN_EAGER]
        expected = {each.kind for each in causes if each.advice.is_expected}
        if causes and "eager" not in expected and not (has_run_a_graph and (expected or not self.options.replay)):
            self._has_warned = True
            self.warn(
                "does not replay most calls of" if has_run_a_graph else "runs no graph in most calls of",
                costliest(causes)[0],
            )

    def warn(self, does: str, cause: Fallback) -> None:
        """The warning has the line of the nearest caller outside devabs and torch."""
        packages = (
            frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(sys._getframe())
        )
        advice, inside = cause.advice, list(itertools.takewhile(_NOT_THE_USERS.__contains__, packages))
        warnings.warn(
            f"devabs {does} {self.clock.name!r}: {advice.what}{f', at {advice.where}' * bool(advice.where)}. "
            f"{advice.remedy} print(devabs.stats(...)) says more.",
            PerformanceWarning,
            stacklevel=len(inside) + 1,
        )

    def note(self, kind: Kind, reason: str, advice: Advice = NO_ADVICE) -> None:
        if f"{kind}: {reason}" not in self.fallbacks:
            where = advice.where or ("" if advice.is_expected else self.place)
            self.fallbacks[note := Fallback(kind, reason, advice._replace(where=where))] = None
            log.info("fallback to %s%s", note, f", in {self.name}" if self.name else "")

    def not_checked(self, reason: str) -> None:
        if reason not in self.unchecked:
            self.unchecked[reason] = None
            log.info("a graph was not checked against eager, because %s", reason)

    def not_cached(self, reason: str) -> None:
        if (reason := reason.partition("\n")[0]) not in self.uncached:
            self.uncached[reason] = None
            log.info("%s", reason)

    def all_fallbacks(self) -> list[Fallback]:
        """Return its own, and once it has been called, those of the whole process."""
        shared = list(health.for_all) if self.calls else []
        return [*list(self.fallbacks), *(Fallback("slow path", reason) for reason in shared)]

    def fall_back(self, kind: Kind, reason: str, advice: Advice = NO_ADVICE) -> None:
        """Make a slower path visible, or refuse it under ``replay="require"``."""
        self.note(kind, reason, advice)
        if kind in ("no replay", "eager") and self.options.replay == "require":
            raise ReplayError(
                f'replay="require", but this call cannot be replayed: {reason}. '
                f'{advice.remedy or "Remove the cause."} Or pass replay="auto" to let it run without replay.'
            )
