"""One bound, for the whole process, on the memory that captured graphs hold.

A pool only shrinks when all of its graphs go, so whole lanes are evicted. A full cache admits nothing, and evicts only
once more calls have missed it than a lane has served. Otherwise sizes that cycle would be captured on every call.
"""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from devabs.execution.lanes import Lane

DEFAULT = 8 << 30
GRAPH_BYTES = 256 << 10  # counted for each graph, which takes memory in the driver and on the host too
_FIRST_REVIEW = 1024  # refusals; it doubles with each eviction, since refilling costs time


class Budget:
    def __init__(self) -> None:
        self.limit = DEFAULT
        self._lock = threading.RLock()
        self._lanes: weakref.WeakKeyDictionary[Lane, int] = weakref.WeakKeyDictionary()  # replays at the last review
        self._refusals, self._review_at = 0, _FIRST_REVIEW

    def track(self, lane: Lane) -> None:
        with self._lock:
            self._lanes.setdefault(lane, 0)

    def _used(self) -> int:
        return sum(lane.size + GRAPH_BYTES * len(lane.captures) for lane in self._lanes if lane.captures)

    def _coldest_first(self) -> list[tuple[int, Lane]]:
        served = [(lane.replays() - before, lane) for lane, before in self._lanes.items() if lane.captures]
        return sorted(served, key=lambda pair: pair[0])

    def admits(self) -> bool:
        """Say whether there is room for another graph. The last one admitted may pass the limit."""
        with self._lock:
            if self._used() < self.limit:
                return True
            self._refusals += 1
            if self._refusals >= self._review_at:
                for served, lane in self._coldest_first():
                    if served < self._refusals and lane.evict():
                        self._review_at *= 2
                        break
                self._refusals = 0
                self._lanes.update({lane: lane.replays() for lane in self._lanes})
            return False

    def set_limit(self, limit: int) -> int:
        with self._lock:
            previous, self.limit = self.limit, limit
            self._refusals, self._review_at = 0, _FIRST_REVIEW
            for _, lane in self._coldest_first():
                if self._used() > limit:
                    lane.evict()
            return previous


budget = Budget()
