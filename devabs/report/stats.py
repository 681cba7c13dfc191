"""What ``stats()`` returns."""

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from devabs.report.fallbacks import Fallback, costliest

_SHOWN, _WIDTH, _LONGEST = 4, 96, 300  # These count causes, columns and the characters of a cell.


@dataclass(frozen=True)
class Stats:
    """The counters of one compiled function. ``print`` shows a verdict, and the causes that cost most."""

    calls: int
    graphs: int  # These are compiled graphs that it has run.
    captures: int
    replays: int
    fallbacks: tuple[Fallback, ...]
    bytes_held: int  # This is device memory held for replay.
    right_guesses: int  # These are replays that were launched ahead of the guards.
    wrong_guesses: int  # These are such launches whose results were not used.
    unchecked: tuple[str, ...] = ()  # These say why graphs were not checked against eager.
    replayed_calls: int = 0  # In each, at least half of the graphs were replayed.
    compile_seconds: float = 0.0
    unspeculated: tuple[str, ...] = ()  # These say why most replayed calls are not speculated.
    traces_loaded: int = 0  # So many frames came from an earlier process, in place of a trace.
    uncached: tuple[str, ...] = ()  # These say why a stored trace did not fit, or why a trace cannot be stored.

    def __str__(self) -> str:
        if not self.calls:
            return "It has not been called."
        replayed, speculated = (100 * count // self.calls for count in (self.replayed_calls, self.right_guesses))
        verdict = (
            f"Of {self.calls:,} call{'s' * (self.calls != 1)}, {replayed}% were replayed and {speculated}% speculated. "
            f"Compiling took {self.compile_seconds:.1f} s, and replay holds {self.bytes_held / 2**20:,.1f} MiB."
        )
        others = {"not speculated": self.unspeculated, "not checked": self.unchecked, "not cached": self.uncached}
        rows = (row(label, reason) for label, reasons in others.items() for reason in reasons[:2])
        return "\n".join([verdict, *causes(self.fallbacks), *rows])


def causes(fallbacks: Iterable[Fallback]) -> Iterator[str]:
    """Yield the rows of the few that cost most."""
    found = costliest(fallbacks)
    for each in found[:_SHOWN]:
        cells = {each.kind: each.advice.what, "  at": each.advice.where, "  remedy": each.advice.remedy}
        yield from (row(label, text) for label, text in cells.items() if text)
    if found[_SHOWN:]:
        yield row("others", f"{len(found) - _SHOWN} more are in .fallbacks")


def row(label: str, text: str) -> str:
    """A path is never broken, so that an editor can open it."""
    text = text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"
    lines = textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False)
    return f"  {label:16}" + f"\n{'':18}".join(lines)
