"""Memory for replay.

Inputs are copied in just before a replay and outputs copied out just after it, so a graph's memory is scratch.
Graphs that take turns on one stream can therefore share a pool.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from devabs.execution.replay.leases import BlockLayout, SavedBlock
from devabs.execution.status import Status
from devabs.overrides import DeviceOpOverrides
from devabs.runtime.device import name_of

_LITTLE = 1 << 20  # So many bytes are little beside a pool, which takes them 2 MiB at a time.
_MAX_POOLS = 4  # Calls in flight on more streams than this take turns.


class Resident(Protocol):
    """A graph in a pool."""

    serial: int  # Later captures have higher ones.
    replays: int
    stage_count: int
    status: Status  # This is its function's.
    arena: Any  # This is the one that it uses, if any.
    block: SavedBlock | None

    def is_leased(self) -> bool: ...
    def own_bytes(self) -> int: ...
    def drop(self) -> None: ...


class Pool:
    def __init__(self, pools: Pools, stream: Any) -> None:
        self.device = self._ops, self._index = ops, index = pools.ops, pools.index
        self._pools, self._lock = weakref.ref(pools), pools.lock
        self.size = 0  # It held so many bytes at its last capture.
        self.handle = ops.new_pool(index)
        self.stream = stream  # This is where it last ran.
        self.done, self.joined = ops.new_event(index, False), ops.new_event(index, False)
        self.graphs: list[Resident] = []
        # This is the speculative launch that is its latest work, which `done` does not cover.
        self.speculating: object = None
        self.leased: list[Resident] = []  # These are those whose memory may be leased, by their serials.
        self.has_leased = False  # Then `done` does not cover all that reads its memory.

    def leased_up_to(self) -> int:
        """Return the serial of the latest graph whose memory is leased, or -1."""
        while self.leased and not self.leased[-1].is_leased():
            self.leased.pop()
        return self.leased[-1].serial if self.leased else -1

    def allows(self, graph: Resident) -> bool:
        return self.leased_up_to() < graph.serial and not (graph.block and graph.block.is_held())

    def is_leased(self) -> bool:
        return self.leased_up_to() >= 0 or any(block.is_held() for block in self.blocks())

    def lease(self, graph: Resident) -> None:
        self.leased.append(graph)
        self.has_leased = True

    def move_if_idle(self, stream: Any) -> bool:
        """Move it to another stream if it is idle, and say whether it was."""
        if self.has_leased:
            is_idle = not self.is_leased() and self._ops.query_stream(self.stream, self._index)
        else:
            is_idle = self.speculating is None and self._ops.query_event(self.done)
        self.stream = stream if is_idle else self.stream
        return is_idle

    def mark_done(self) -> None:
        """Make ``done`` cover all launches so far, a speculative one too."""
        self._ops.record_event(self.done, self.stream)
        self.speculating = None

    def measure(self) -> int:
        self.size = self._ops.pool_bytes(self.handle) or sum(graph.own_bytes() for graph in self.graphs)
        self.size += sum(arena.nbytes for arena in self.arenas()) + sum(block.layout.size for block in self.blocks())
        return self.size

    def arenas(self) -> set[torch.Tensor]:
        return {graph.arena for graph in self.graphs if graph.arena is not None}

    def blocks(self) -> list[SavedBlock]:
        """Return them from the oldest on."""
        return list(dict.fromkeys(graph.block for graph in self.graphs[::-1] if graph.block))

    def block_of(self, layout: BlockLayout) -> SavedBlock:
        free = (block for block in self.blocks() if block.layout is layout and not block.is_held())
        return next(free, None) or SavedBlock(layout, name_of(self._ops, self._index).torch_device)

    def arena_of(self, size: int, trains: bool) -> torch.Tensor:
        """Return scratch for resizable graphs.

        It is not of the pool itself, which could never give an outgrown one back. A forward does not take a much larger
        one, which it would keep alive once its backward has outgrown it.
        """
        if fitting := [arena for arena in self.arenas() if size <= arena.nbytes <= (2 * size if trains else math.inf)]:
            return max(fitting, key=len)
        place = name_of(self._ops, self._index).torch_device
        with torch.inference_mode(False):
            return torch.empty(0, dtype=torch.uint8, device=place).set_(torch.UntypedStorage(size, device=place))

    def replays(self) -> int:
        return sum(graph.replays for graph in list(self.graphs))

    def serves(self, status: Status) -> bool:
        return any(graph.status is status for graph in self.graphs)

    def evict(self, reason: str | None = None, even_frozen: bool = False) -> bool:
        """Drop the graphs, unless one's function is frozen or another thread is in one."""
        is_kept = not even_frozen and any(graph.status.frozen for graph in list(self.graphs))
        if is_kept or not self._lock.acquire(blocking=False):
            return False
        try:
            return self.give_up(reason)
        finally:
            self._lock.release()

    def give_up(self, reason: str | None) -> bool:
        """Drop the graphs and the memory, unless they are on their way out already. A ``reason`` is reported."""
        if not (pools := self._pools()):
            return False
        with self._lock:
            statuses = {graph.status for graph in self.graphs}
            pools.drop(self)
            self.handle = None
        for status in statuses if reason else ():
            status.note("no replay", f"{reason}, so captured graphs were dropped")
        return True

    def is_in_use_here(self) -> bool:
        """Say whether this thread is in the middle of finding, making or launching one of its functions' graphs."""
        return self._lock._is_owned()  # type: ignore[attr-defined]


class Pools:
    """Those of one ``Memory`` on one device."""

    def __init__(self, ops: DeviceOpOverrides, index: int, lock: threading.RLock) -> None:
        self.ops, self.index, self.lock = ops, index, lock
        self._pools: list[Pool] = []
        self.abandoned: list[Status] = []  # These are functions that went while the lock was held.

    def room_for(self, stream: Any, status: Status) -> Pool | None:
        """Return the pool for a function's new capture on the stream, if the stream can have one to itself."""
        self._sweep()
        pool = next((pool for pool in self._pools if pool.stream == stream), None)
        if pool is None and len(self.serving(status)) < _MAX_POOLS:
            self._pools.append(pool := Pool(self, stream))
        return pool

    def free_bytes(self) -> int:
        """Return how large an arena can be without adding much: as one that there is, or as a part of a pool."""
        arenas = [arena.nbytes for pool in self._pools for arena in pool.arenas()]
        pools = [self.ops.pool_bytes(pool.handle) // 4 for pool in self._pools]
        return max([_LITTLE, *arenas, *pools])

    def serving(self, status: Status) -> list[Pool]:
        return [pool for pool in self._pools if pool.serves(status)]

    def usable(self, graphs: Sequence[Any], stream: Any) -> Any:
        """Return a graph that can run on the stream now, without waiting for another stream, or None."""
        for graph in graphs:
            if graph.pool.stream is stream or graph.pool.stream == stream:
                return graph
        can_tell = "query" in self.ops.capabilities
        return next((graph for graph in graphs if can_tell and graph.pool.move_if_idle(stream)), None)

    def take_over(self, stream: Any, among: Sequence[Pool] = ()) -> Pool | None:
        """Queue the stream behind the last user of one of these pools, or of any, that has nothing leased."""
        pool = next((pool for pool in among or self._pools if not pool.is_leased()), None)
        if pool is None:
            return None
        if pool.speculating is not None or pool.has_leased:
            pool.mark_done()
        self.ops.wait_event(stream, pool.done)
        pool.stream = stream
        return pool

    def drop(self, pool: Pool) -> None:
        for graph in list(pool.graphs):
            graph.drop()
        pool.leased.clear()  # What is leased is now its holder's.
        self._pools = [other for other in self._pools if other is not pool]

    def release(self, status: Status) -> None:
        self.abandoned.append(status)
        self._sweep()

    def _sweep(self) -> None:
        while self.abandoned:
            status = self.abandoned.pop()
            for pool in self._pools:
                for graph in [graph for graph in pool.graphs if graph.status is status]:
                    graph.drop()
                if not pool.graphs:
                    self.drop(pool)


class Memory:
    """The pools of one function, or of several that take turns, under one lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._on: dict[tuple[DeviceOpOverrides, int], Pools] = {}

    def on(self, ops: DeviceOpOverrides, index: int) -> Pools:
        with self.lock:
            if (ops, index) not in self._on:
                self._on[ops, index] = Pools(ops, index, self.lock)
            return self._on[ops, index]

    def sizes(self, status: Status) -> dict[Pool, int]:
        with self.lock:
            return {pool: pool.measure() for pools in self._on.values() for pool in pools.serving(status)}

    def release(self, status: Status) -> None:
        """Drop one function's graphs, and each pool that then has none."""
        with self.lock:
            for pools in self._on.values():
                pools.release(status)

    def abandon(self, status: Status) -> None:
        """This is the same from a finalizer, which may interrupt another function here.

        The next capture then does it.
        """
        if self.lock._is_owned() or not self.lock.acquire(blocking=False):  # type: ignore[attr-defined]
            for pools in list(self._on.values()):
                pools.abandoned.append(status)
            return
        try:
            self.release(status)
        finally:
            self.lock.release()
