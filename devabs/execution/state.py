"""All that lives as long as one compiled or loaded function.

An ``Executable`` lives in Dynamo's cache and is shared, so whatever holds device memory is kept here.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from devabs.execution.options import Options
from devabs.execution.replay.pools import Memory
from devabs.execution.speculation.speculator import Speculator
from devabs.execution.status import Status
from devabs.report.report import Shown
from devabs.report.stats import Stats


class FunctionState:
    def __init__(self, options: Options, memory: Memory | None = None, name: str | None = None) -> None:
        self.memory = memory or Memory()
        self.options, self.status = options, Status(options, self.memory.lock, name)
        self.speculator = Speculator(self.status.lock)
        self.shown: dict[object, Callable[[], Shown]] = {}
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        # By graph, then by backend and settings: what runs it, with its cache of captured graphs.
        self.bound: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def why_not_speculated(self) -> str | None:
        """Return None unless most replayed calls were not."""
        if self.speculator.hits >= self.status.replayed_calls:
            return None
        return self.speculator.obstacle if self.options.speculate else "speculate=False"

    def release(self) -> None:
        self.memory.release(self.status)

    def abandon(self) -> None:
        """This is ``release``, for a finalizer."""
        self.memory.abandon(self.status)


def stats_of(states: Sequence[FunctionState]) -> Stats:
    """Graphs and memory that several share count once."""
    statuses, hits = [state.status for state in states], sum(state.speculator.hits for state in states)
    held = {pool: size for state in states for pool, size in state.memory.sizes(state.status).items()}
    return Stats(
        calls=sum(status.calls for status in statuses),
        graphs=len({graph for state in states for graph in state.graphs}),
        captures=sum(status.captures for status in statuses),
        replays=sum(status.replays for status in statuses) + hits,
        fallbacks=tuple({fallback: None for status in statuses for fallback in status.all_fallbacks()}),
        bytes_held=sum(held.values()),
        right_guesses=hits,
        wrong_guesses=sum(state.speculator.misses for state in states),
        unchecked=tuple({reason: None for status in statuses for reason in list(status.unchecked)}),
        replayed_calls=sum(status.replayed_calls for status in statuses) + hits,
        compile_seconds=sum(status.clock.seconds for status in statuses),
        traces_loaded=sum(status.traces_loaded for status in statuses),
        uncached=tuple({reason: None for status in statuses for reason in list(status.uncached)}),
        unspeculated=tuple(dict.fromkeys(filter(None, map(FunctionState.why_not_speculated, states)))),
    )
