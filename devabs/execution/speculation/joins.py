"""Launching ahead of the guards, for a function whose own streams all fork and join inside one speculable graph."""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from devabs.compat import versions
from devabs.passes.user_streams.fork_join import WholeCall
from devabs.runtime import streams


class Joins:
    """The user's streams that a speculative launch must wait for. It uses none that the user has let go of."""

    def __init__(self, whole: WholeCall, args: Sequence[Any], callers: Any) -> None:
        self.whole = whole
        self._callers = [position for position in whole.streams if streams.locate(args[position])[2] == callers]
        distinct = {id(args[p]): _reference(args[p]) for p in whole.streams if p not in self._callers}
        self._distinct = list(distinct.values())
        self._others = {p: distinct[id(args[p])] for p in whole.streams if p not in self._callers}

    def handles(self) -> list[Any] | None:
        found = [reference() for reference in self._distinct]
        return None if any(stream is None for stream in found) else [streams.locate(stream)[2] for stream in found]

    def arguments(self, args: Sequence[Any]) -> list[Any] | None:
        """Return the fork-join's arguments, if the call has the streams that the launch waited for."""
        for position in self._callers:
            ops, index, handle = streams.locate(args[position])
            if handle != ops.current_stream(index):
                return None
        if any(args[position] is not reference() for position, reference in self._others.items()):
            return None
        return list(map(args.__getitem__, self.whole.taken))


def _reference(stream: Any) -> Callable[[], Any]:
    if isinstance(stream, streams.Stream) or not versions.STREAM_REFERENCES_DANGLE:
        return weakref.ref(stream)
    # Two references are this closure's and the call's.
    return lambda: stream if sys.getrefcount(stream) > 2 else None
