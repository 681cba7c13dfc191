"""Bounds the memory that captured graphs hold: by one limit for the whole process, and by what each device has left.

A pool only shrinks when all of its graphs go, so whole pools are evicted. A full cache admits nothing, and evicts only
once more calls have missed it than a pool has served. Otherwise sizes that cycle would be captured on every call.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from devabs.execution.replay.pools import Pool
from devabs.overrides import DeviceOpOverrides

Device = tuple[DeviceOpOverrides, int]

GRAPH_BYTES = 256 << 10  # Each graph counts for these, since it takes memory in the driver and on the host too.
SHORT = "the device is short of memory"
_SHARE = 8  # By default, graphs may hold one part in so many of a device's memory.
_IN_TRAINING = 4  # Its graphs may take so many parts, since they hold the activations that it needs in any case.
_UNKNOWN_SIZE = 64 << 30  # This stands for a device that does not say.
_FIRST_REVIEW = 1024  # So many refusals bring a review. That doubles with each eviction, since refilling costs time.


def default_limit(device: Device) -> int:
    ops, index = device
    return (ops.memory_info(index) or (0, _UNKNOWN_SIZE))[1] // _SHARE


class Budget:
    def __init__(self) -> None:
        self._chosen: int | None = None
        self._lock = threading.RLock()
        # This has each pool's replays at the last review.
        self._pools: weakref.WeakKeyDictionary[Pool, int] = weakref.WeakKeyDictionary()
        self._defaults: dict[Device, int] = {}
        self._wanted: dict[Device, int] = {}  # This is the largest allocation that failed because of graphs.
        self._refusals, self._review_at = 0, _FIRST_REVIEW
        self._reliefs = 0

    def track(self, pool: Pool) -> None:
        with self._lock:
            self._pools.setdefault(pool, 0)
            if (device := pool.device) not in self._defaults:
                self._defaults[device] = default_limit(device)
                device[0].watch_memory(device[1], functools.partial(self._allocation_failed, device))

    def _in_use(self, device: Device | None = None) -> list[Pool]:
        with self._lock:
            return [pool for pool in self._pools if pool.graphs and device in (None, pool.device)]

    def graphs_on(self, device: Device) -> int:
        return sum(graph.stage_count for pool in self._in_use(device) for graph in list(pool.graphs))

    def _used(self) -> int:
        return sum(pool.size + GRAPH_BYTES * len(pool.graphs) for pool in self._in_use())

    def _is_full(self, trains: bool) -> bool:
        if self._chosen is not None:
            return self._used() >= self._chosen
        default = sum(self._defaults[device] for device in {pool.device for pool in self._in_use()})
        return self._used() >= (default * (_IN_TRAINING if trains else 1) or 1)

    def _coldest_first(self) -> list[tuple[int, Pool]]:
        served = [(pool.replays() - before, pool) for pool, before in self._pools.items() if pool.graphs]
        return sorted(served, key=lambda pair: pair[0])

    def admits(self, trains: bool) -> bool:
        """Say whether there is room for another graph. The last one admitted may pass the limit."""
        with self._lock:
            if not self._is_full(trains):
                return True
            self._refusals += 1
            if self._refusals >= self._review_at:
                for served, pool in self._coldest_first():
                    if served < self._refusals and _trimmed(pool):
                        self._review_at *= 2
                        break
                self._refusals = 0
                self._pools.update({pool: pool.replays() for pool in self._pools})
            return False

    def set_limit(self, limit: int | None) -> int | None:
        with self._lock:
            previous, self._chosen = self._chosen, limit
            self._refusals, self._review_at = 0, _FIRST_REVIEW
            self._wanted.clear()
            for _, pool in self._coldest_first():
                if limit is not None and self._used() > limit:
                    _trimmed(pool)
            return previous

    def has_room(self, device: Device, more: int = 0) -> bool:
        """Say whether graphs that grow by so many bytes leave as much free as they hold, which the program may need
        again.

        Without replay a call's scratch memory goes back to the allocator, for any other work to use.
        """
        if (info := device[0].memory_info(device[1])) is None:
            return True
        pools = self._in_use(device)
        held = sum(pool.size for pool in pools)
        scratch = held - sum(graph.own_bytes() for pool in pools for graph in list(pool.graphs))
        return info[0] - max(scratch, 0) - more >= max(held + more, self._wanted.get(device, 0))

    def make_room(self, device: Device) -> None:
        """Evict the largest pools until those that are left have room."""
        for pool in sorted(self._in_use(device), key=lambda pool: -pool.size):
            if self.has_room(device):
                return
            pool.evict(SHORT)

    def give_way(self, device: Device) -> bool:
        """Drop the device's graphs, for a call of ours that has run out of memory, and say whether it had any."""
        self._reliefs += (dropped := sum(pool.evict(SHORT, even_frozen=True) for pool in self._in_use(device)))
        return bool(dropped)

    def run_or_give_way(self, device: Device, run: Callable[[list[Any]], Any], args: list[Any]) -> Any:
        """Run work that can be repeated. If it runs out of memory that graphs held, drop those and run it again."""
        reliefs = self._reliefs
        try:
            return run(list(args))
        except torch.OutOfMemoryError:
            self.give_way(device)
            if self._reliefs == reliefs:
                raise
        return run(args)

    def _allocation_failed(self, device: Device, size: int) -> None:
        """It is too late for that allocation, but the next like it will succeed."""
        pools, info = self._in_use(device), device[0].memory_info(device[1])
        if info is None or size > info[0] + sum(pool.size for pool in pools):
            return
        if evicted := sum(pool.evict(SHORT) for pool in pools if not pool.is_in_use_here()):
            self._reliefs += evicted
            self._wanted[device] = max(size, self._wanted.get(device, 0))


def _trimmed(pool: Pool) -> bool:
    """Evict a pool, and give its memory back to the device."""
    if evicted := pool.evict():
        ops, index = pool.device
        ops.trim_memory(index)
    return evicted


budget = Budget()
