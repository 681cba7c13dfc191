"""Runs work by capture and replay: warms it on the first call, and captures it when its key recurs.

The key is a bucket with the values of the specialized symbols. It is empty at fixed sizes, and has all sizes where no
resizable graph can serve them.
"""

import threading
from collections import OrderedDict
from typing import Any

import torch

from devabs.compat.tensors import saving_is_hooked
from devabs.errors import UsageError
from devabs.execution.aliasing import overlaps_a_mutated
from devabs.execution.call import current_call
from devabs.execution.replay import misses
from devabs.execution.replay.buckets import Buckets, Sizes, key_of
from devabs.execution.replay.budget import SHORT, budget
from devabs.execution.replay.graph import Replay
from devabs.execution.replay.inputs import MAX_CAPTURES, Placement
from devabs.execution.replay.leases import MAX_LEASES
from devabs.execution.replay.misses import SHORT_OF_MEMORY, WARM_UP, NotReplayed
from devabs.execution.replay.outputs import NotReplayable, why_not_rebuilt
from devabs.execution.replay.pools import Pool, Pools
from devabs.execution.replay.stage import MoveRefused
from devabs.execution.status import Status
from devabs.execution.work import Direct, Signature, Work
from devabs.report import progress
from devabs.report.fallbacks import Kind

MAX_ENTRIES = 1024
_MAX_REFUSALS = 3  # Some causes pass: memory was short, or an input had not yet been made by a replay.
_MAX_UNUSED_KEYS, _MAX_UNUSED_THREADS = 16, 64  # So many may be warmed and not come back, before that is reported.
_FEW_SIZES, _FOR_MANY_SIZES, _WORTH_TRIMMING = 4, 128 << 20, 64 << 20  # The last two count bytes.
_CANNOT_FOLLOW = "state came at new addresses, which the graph cannot follow"


class Entry:
    """All that is known about one key."""

    def __init__(self, signature: Signature, sizes: Sizes | None) -> None:
        self.graphs: list[Replay] = []  # The latest comes first.
        self.placement = Placement(signature)
        self.is_resizable = sizes is not None
        self.warmed: set[int] = set()  # Libraries set themselves up for each thread, which a capture forbids.
        self.has_recurred = False
        self.refusals = 0
        self.refusal = NotReplayed("")
        self.lacked = 0  # Its graph took so many bytes, if the device had no room for them.

    def drop(self) -> None:
        for graph in list(self.graphs):
            graph.drop()


class GraphCache:
    """One function's captured graphs of one piece of work. That is an argument and no field, which would be a cycle."""

    def __init__(self, pools: Pools, status: Status, buckets: Buckets | None = None, kind: Kind = "no replay") -> None:
        self.refuses_rng = self._has_warmed = False
        self._pools, self._status, self._buckets, self._kind = pools, status, buckets, kind
        self._device = self._ops, self._index = pools.ops, pools.index
        self._entries: OrderedDict[object, Entry] = OrderedDict()
        self._unused_keys = 0
        self._generation, self._is_crowded = 0, False
        self._first: Entry | None = None  # Where sizes vary, this is of the call that tuned the kernels.

    def run(self, work: Work, direct: Direct, args: list[Any]) -> list[Any]:
        ops, buckets = self._ops, self._buckets
        if ops.current_device() != self._index:
            with ops.device_guard(self._index):
                return self.run(work, direct, args)
        stream = ops.current_stream(self._index)
        if ops.is_capturing(stream):
            self._status.fall_back("one stream", "the call is being recorded into the caller's own graph")
            return direct.warm(args)
        if buckets and not (self._first or buckets.is_refused or self._status.frozen):
            return self._run_first(buckets, work, direct, args, stream)
        if not (buckets and work.signature.repeatable):
            return self._run(work, direct, args, stream)
        try:
            return self._run(work, direct, list(args), stream)
        except torch.OutOfMemoryError:  # What a replay allocates grows with its sizes.
            if not budget.give_way(self._device):
                raise
        return direct.run(args)

    def _run_first(self, buckets: Buckets, work: Work, direct: Direct, args: list[Any], stream: Any) -> list[Any]:
        """Tune the kernels and build the variants.

        If the graph has no side effects, replay it now, so that the first call matches later ones bitwise.
        """
        kept = [] if work.signature.trains else list(args)
        with self._status.lock:
            entry = self._entry(work.signature, args, None)
        results = self._not_replayed(WARM_UP, work, direct, entry, args, stream)
        with self._status.lock:
            if entry.refusals:
                buckets.refuse(entry.refusal.reason)
            # Only autograd's first call shows what a forward saves.
            self._first, sizes = entry, None if work.signature.trains else buckets.fit(kept)
        if not sizes or sizes.why_specialized or self._status.explaining or not work.signature.repeatable:
            return results
        if entry.placement.may_learn(kept, sizes.formulas.sized_inputs):
            return results
        del results
        return self.run(work, direct, kept)

    def _run(self, work: Work, direct: Direct, args: list[Any], stream: Any) -> list[Any]:
        with self._status.lock:
            entry, outcome = self._try_replay(work, args, stream)
        if isinstance(outcome, NotReplayed):
            return self._not_replayed(outcome, work, direct, entry, args, stream)
        return outcome

    def _try_replay(self, work: Work, args: list[Any], stream: Any) -> tuple[Entry, list[Any] | NotReplayed]:
        sizes, entry, found = self._look_up(work, args, stream)
        if isinstance(found, NotReplayed):
            return entry, found
        replays = found.replays
        try:
            return entry, self._replay(found, args, sizes)
        except MoveRefused as why:  # No input has been written yet.
            found.drop()
            self._status.note("new capture", reason := f"{_CANNOT_FOLLOW}: {why}")
            return self._try_replay(work, args, stream) if replays else (entry, NotReplayed(reason))

    def _replay(self, graph: Replay, args: list[Any], sizes: Sizes | None) -> list[Any] | NotReplayed:
        graph.follow(args)
        with graph.guard.lock:
            if not graph.guard.is_whole:  # New memory has taken the old addresses, or another thread has moved one.
                _held = [args[position].untyped_storage() for position in graph.static]
                if not graph.fits(args):
                    return misses.MOVED
            if graph.signature.speculable and (call := current_call.get()).is_at_first_graph:
                call.replayed = graph, args, sizes
            graph.begin(graph.first.copies.of(args), sizes.values if sizes else (), None)
            results = graph.finish(args, sizes)
        self._status.replays += 1
        return results

    def _look_up(self, work: Work, args: list[Any], stream: Any) -> tuple[Sizes | None, Entry, Replay | NotReplayed]:
        buckets = self._buckets
        if buckets and (self._first or buckets.is_refused) and (sizes := buckets.fit(args)):
            if buckets.generation != self._generation:
                self._generation = buckets.generation
                for key in [key for key, entry in self._entries.items() if entry.is_resizable]:
                    self._entries.pop(key).drop()
                if (
                    work.signature.trains
                    and sizes.arena_bytes + (sizes.saved.size if sizes.saved else 0) > _WORTH_TRIMMING
                ):
                    self._ops.trim_memory(self._index)  # The allocator could not use what the old buffers leave.
            entry, captures = self._entry(work.signature, args, sizes), self._status.captures
            found = self._find(sizes.work, entry, args, stream, sizes)
            if found is SHORT_OF_MEMORY:
                buckets.shrink(sizes)
            elif captures != self._status.captures and not sizes.why_specialized:
                for other in buckets.others(args):
                    self._find(other.work, self._entry(work.signature, args, other), args, stream, other)
                found = found if found in entry.graphs else SHORT_OF_MEMORY
            if found is SHORT_OF_MEMORY or found is not entry.refusal:
                return sizes, entry, found
            buckets.refuse(entry.refusal.reason)
        entry = self._entry(work.signature, args, None)
        return None, entry, self._find(work, entry, args, stream, None)

    def _entry(self, signature: Signature, args: list[Any], sizes: Sizes | None) -> Entry:
        key = self._ops.settings_key(), sizes.key if sizes else tuple(map(key_of, args)) if signature.symbolic else ()
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = Entry(signature, sizes)
            if self._first and sizes and not sizes.why_specialized:  # No library in it meets a new size.
                entry.warmed, entry.has_recurred = self._first.warmed, True
                entry.placement.start_from(self._first.placement)
            self._unused_keys += not entry.has_recurred
            if len(self._entries) > MAX_ENTRIES:
                self._entries.popitem(last=False)[1].drop()
        elif not entry.has_recurred:
            entry.has_recurred = True
            self._unused_keys -= 1
        self._entries.move_to_end(key)
        return entry

    def _not_replayed(
        self, miss: NotReplayed, work: Work, direct: Direct, entry: Entry, args: list[Any], stream: Any
    ) -> list[Any]:
        """Every call that is not replayed comes here, and is reported unless it is a warm-up that may still pay."""
        if miss is not WARM_UP:
            self._status.fall_back(self._kind, miss.reason, miss.advice)
        elif self._unused_keys > _MAX_UNUSED_KEYS and not entry.has_recurred:
            self._status.fall_back("no replay", misses.NEW_SHAPES.reason, misses.NEW_SHAPES.advice)
        elif len(entry.warmed) > _MAX_UNUSED_THREADS:
            self._status.fall_back("no replay", misses.NEW_THREADS.reason, misses.NEW_THREADS.advice)

        def run(args: list[Any]) -> list[Any]:
            if miss is not WARM_UP:
                return direct.run(args)
            if self._has_warmed:  # Its kernels are tuned, and new sizes must not each pay for a thread.
                return self._warm(work, direct, entry, args, stream)
            self._has_warmed = True
            with progress.stage("tuning its kernels", self._status.clock):
                return self._warm(work, direct, entry, args, stream)

        return budget.run_or_give_way(self._device, run, args) if work.signature.repeatable else run(args)

    def _warm(self, work: Work, direct: Direct, entry: Entry, args: list[Any], stream: Any) -> list[Any]:
        entry.placement.watch(args)
        kept = list(args) if self._status.explaining and not entry.is_resizable else None
        # Timing runs the work, so it must see the inputs as they are before the call writes them.
        results = None if kept is not None and work.measure(args) else direct.warm(args)
        if reason := why_not_rebuilt(results):
            entry.refusals, entry.refusal = _MAX_REFUSALS, NotReplayed(reason)
        entry.warmed.add(threading.get_ident())
        if kept is not None:
            with self._status.lock:
                if isinstance(found := self._find(work, entry, kept, stream, None), NotReplayed):
                    self._status.fall_back(self._kind, found.reason, found.advice)
        return direct.warm(args) if results is None else results

    def _find(
        self, work: Work, entry: Entry, args: list[Any], stream: Any, sizes: Sizes | None
    ) -> Replay | NotReplayed:
        """Return a graph for this call, capturing one if it is time to, or else why there is none."""
        signature, pools = work.signature, self._pools
        if signature.may_alias and signature.mutated and overlaps_a_mutated(args, signature.mutated):
            return misses.OVERLAPS
        alike = [graph for graph in entry.graphs if graph.fits(args)]
        alike = alike or [graph for graph in entry.graphs if graph.can_follow(args)]
        may_lease = not saving_is_hooked()  # A hook may hand the memory to another stream, and tell only the allocator.
        fitting = [graph for graph in alike if (may_lease or not graph.saved) and graph.pool.allows(graph)]
        if len(fitting) > 1:  # The fewest copies win, and then the earliest, since a lease holds up those before it.
            fitting.sort(key=lambda graph: (not graph.saved, len(graph.copied), graph.serial))
        usable = pools.usable(fitting, stream)
        if usable and not entry.placement.has_settled(usable, args):
            return usable
        if (refusal := self._why_no_capture(entry, work)) is WARM_UP:
            return usable or WARM_UP
        fitting = [graph for graph in fitting if graph in entry.graphs]  # The budget may have evicted them.
        pool = None if refusal else pools.room_for(stream, self._status)
        if pool is None and fitting and (taken := pools.take_over(stream, [graph.pool for graph in fitting])):
            return next(graph for graph in fitting if graph.pool is taken)
        if refusal:
            return usable if usable in fitting else refusal
        if not (pool := pool or pools.take_over(stream)):
            return misses.ALL_LEASED
        budget.track(pool)
        leases = may_lease and sum(bool(graph.saved) for graph in alike) < MAX_LEASES
        saved = signature.saved() if leases else frozenset()
        try:
            with progress.stage("capturing", self._status.clock):
                return self._capture(work, entry, args, [] if alike else entry.graphs, pool, saved, sizes)
        finally:
            if not pool.graphs:
                pools.drop(pool)

    def _why_no_capture(self, entry: Entry, work: Work) -> NotReplayed | None:
        if self._status.frozen:
            return misses.FROZEN
        if entry.refusals >= _MAX_REFUSALS:
            return entry.refusal
        if threading.get_ident() not in entry.warmed:
            return WARM_UP
        if work.signature.trains and not entry.is_resizable and self._has_too_many_sizes():
            return misses.MANY_SIZES
        if entry.lacked and not budget.has_room(self._device, entry.lacked):
            return SHORT_OF_MEMORY
        if (most := self._ops.info.max_graphs) is not None and budget.graphs_on(self._device) + len(work.stages) > most:
            return misses.TOO_MANY
        return None if budget.admits(work.signature.trains) else misses.FULL

    def _has_too_many_sizes(self) -> bool:
        """In training each size's graph holds its activations. Once they are many and large, they go for good."""
        if not self._is_crowded and len(self._entries) > _FEW_SIZES and self._status.options.replay != "require":
            for pool in (pool for pool in self._pools.serving(self._status) if pool.size > _FOR_MANY_SIZES):
                self._is_crowded = pool.evict()
                self._ops.trim_memory(self._index)
        return self._is_crowded

    def _capture(
        self,
        work: Work,
        entry: Entry,
        args: list[Any],
        unfit: list[Replay],
        pool: Pool,
        saved: frozenset[int],
        sizes: Sizes | None,
    ) -> Replay | NotReplayed:
        before = pool.size
        if unfit and unfit[0].relocation and (why := unfit[0].relocation.why_not_reached(args)):
            self._status.note("new capture", f"{_CANNOT_FOLLOW}: {why}")
        try:
            place = torch.device(self._ops.info.torch_device, self._index)
            static, copied = entry.placement.decide(
                args, unfit, place, self._status.calls, sizes.copied(args) if sizes else ()
            )
            if not sizes:  # ``placed`` fits the streams of a resizable graph.
                work.fit_streams(args, pool.handle)
            graph = Replay(work, args, static, copied, pool, saved, self._status, sizes)
        except UsageError:
            raise
        except torch.OutOfMemoryError:
            entry.refusals, entry.refusal = entry.refusals + 1, SHORT_OF_MEMORY
            entry.lacked = max(pool.measure() - before, 1)
            pool.give_up(SHORT)  # It would keep what the capture took.
            return SHORT_OF_MEMORY
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            if not isinstance(error, NotReplayable):
                reason = f"the capture failed with {type(error).__name__}: {reason}"
            if work.signature.uses_rng and not sizes:
                self.refuses_rng, reason = True, f"random kernels stay outside graphs, since {reason}"
            entry.refusals, entry.refusal = entry.refusals + 1, NotReplayed(reason)
            return entry.refusal
        graph.file_in(entry.graphs, pool.graphs)
        self._status.captures += 1
        size = pool.measure()
        budget.make_room(self._device)
        entry.lacked = 0 if pool.graphs else size
        if len(entry.graphs) > MAX_CAPTURES:
            entry.graphs[-1].drop()
        return graph if pool.graphs else SHORT_OF_MEMORY
