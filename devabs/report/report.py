"""What ``explain`` returns."""

import html
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from devabs.errors import UsageError
from devabs.ir.plan import Plan
from devabs.report import render
from devabs.report.chart import Chart
from devabs.report.fallbacks import Fallback
from devabs.report.stats import Stats, causes


@dataclass(frozen=True)
class Shown:
    """One wrapper, for the report. A program of the user's streams has no plan of launches of its own."""

    source: str
    plan: Plan | None = None
    user_streams: int = 1
    costs: list[float] | None = None  # Each launch takes so many microseconds.
    untimed: str | None = None  # This is why there are none.


class Steady(NamedTuple):
    """Median microseconds of a call that starts on an idle device."""

    host: float  # The call returns after this long, with any waits of its own.
    wait: float  # The device then needs this much longer.

    def __str__(self) -> str:
        bound = "the device" if self.wait > self.host / 2 else "the host"
        return (
            f"A steady call takes {self.host + self.wait:,.0f} µs: {self.host:,.0f} on the host, and "
            f"{self.wait:,.0f} more until the device is done. So {bound} is the bound."
        )


@dataclass(frozen=True, repr=False)
class Report:
    """What ``explain`` returns. ``print`` shows the schedule."""

    source: str
    streams: int
    launches: int
    races: list[str]
    fallbacks: list[Fallback]
    _title: str
    _charts: list[Chart]
    _stats: Stats
    steady: Steady | None  # This needs ten calls.

    @property
    def critical_path(self) -> float | None:
        """Return microseconds along each graph's longest chain of launches, added up, if all were timed."""
        timed = self._charts and not any(chart.untimed for chart in self._charts)
        return sum(chart.critical_path for chart in self._charts) if timed else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained page to a ``.html`` file, or a trace for Chrome and Perfetto to a ``.json`` one."""
        target = Path(path)
        if target.suffix not in (".html", ".json"):
            raise UsageError(f"Cannot tell what to write to {str(target)!r}. End the name in .html or .json.")
        text = self._page() if target.suffix == ".html" else render.trace(self._charts)
        try:
            target.write_text(text, "utf-8")
        except OSError as error:
            raise UsageError(f"Cannot write {target}: {error.strerror}. Name a file in a writable folder.") from error

    def _verdict(self) -> str:
        path = "" if self.critical_path is None else f", with {self.critical_path:,.0f} µs on the critical path"
        plan = f"{self.launches} launches on {self.streams} stream{'s' * (self.streams != 1)}{path}."
        if self.steady:
            return "\n".join([str(self._stats), str(self.steady), plan])
        fell_back = "" if self.fallbacks else " Nothing fell back."
        first = f"{plan} Compiling took {self._stats.compile_seconds:.1f} s.{fell_back}"
        return "\n".join([first, *causes(self.fallbacks), "Pass calls=20 to see the host's and the device's time."])

    def _page(self) -> str:
        return render.page(self._title, self._verdict(), self._charts, self.races, self.fallbacks, self.source)

    def _repr_html_(self) -> str:
        """Show it in a frame of its own, so that the page and the notebook cannot touch each other."""
        height = min(900, 240 + 200 * len(self._charts) + 36 * self.streams)
        style = f"width: 100%; height: {height}px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self._page())}"></iframe>'

    def __repr__(self) -> str:
        lines = [self._verdict(), *(f"race: {race}" for race in self.races), render.text(self._charts)]
        return "\n".join(filter(None, lines))
