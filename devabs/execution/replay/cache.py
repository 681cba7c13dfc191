"""Runs work by capture and replay: warms it on the first call, and captures it when the sizes recur."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Container
from typing import Any

import torch

from devabs.compat import settings
from devabs.compat.tensors import saving_is_hooked
from devabs.errors import UsageError
from devabs.execution.aliasing import overlaps_a_mutated
from devabs.execution.call import current_call
from devabs.execution.replay import remembered
from devabs.execution.replay.budget import SHORT, budget
from devabs.execution.replay.graph import CapturedGraph
from devabs.execution.replay.inputs import MAX_CAPTURES, Placement
from devabs.execution.replay.leases import MAX_LEASES
from devabs.execution.replay.outputs import NotReplayable, why_not_rebuilt
from devabs.execution.replay.pools import Pool, Pools
from devabs.execution.replay.relocation import MoveRefused
from devabs.execution.replay.sizes import key_of
from devabs.execution.status import Status
from devabs.execution.work import Direct, Signature, Work
from devabs.report.stats import Kind
from devabs.runtime.tasks import Tasks

MAX_SHAPES = 1024
_MAX_REFUSALS = 3  # some causes pass: memory was short, or an input had not yet been made by a replay
_MAX_UNUSED_SHAPES, _MAX_UNUSED_THREADS = 16, 64  # that were warmed and have not come back

# Why a call is not replayed. The first alone needs no report, while captures follow it.
WARM_UP = "it is the first at its sizes"
_FULL = "captured graphs hold all the memory that devabs.set_replay_limit allows"
_FROZEN = "the function is frozen, and no captured graph fits these inputs"
_NEW_SHAPES = (
    "calls keep bringing new sizes or Python numbers that no graph serves, and only those that recur are captured. "
    "Pad to a few sizes, and pass a changing number as a tensor on the device"
)
_CANNOT_FOLLOW = "state came at new addresses, which the graph cannot follow"
_NEW_THREADS = "calls keep coming from new threads, and each thread's first is not captured. Use a pool of threads"


class Shape:
    def __init__(self, signature: Signature) -> None:
        self.graphs: list[CapturedGraph] = []  # the latest first
        self.placement = Placement(signature)
        self.warmed: set[int] = set()  # libraries set themselves up per thread, which a capture forbids
        self.has_recurred = False
        self.refusals = 0
        self.refusal = ""
        self.lacked = 0  # the bytes that its graph took, if the device had no room for them


class GraphCache:
    """One function's captured graphs of one piece of work. That is passed in, since it may hold this."""

    def __init__(self, pools: Pools, status: Status, refusal: Kind = "no replay") -> None:
        self.refuses_draws = False
        self._pools, self._status, self._refusal = pools, status, refusal
        self._device = self._ops, self._index = pools.ops, pools.index
        self._shapes: OrderedDict[object, Shape] = OrderedDict()
        self._unused_shapes = 0

    def run(self, work: Work, direct: Direct, args: list[Any]) -> list[Any]:
        ops = self._ops
        if ops.current_device() != self._index:
            with ops.device_guard(self._index):
                return self.run(work, direct, args)
        stream = ops.current_stream(self._index)
        if ops.is_capturing(stream):
            self._status.fall_back("one stream", "the call is being recorded into the caller's own graph")
            return direct.warm(args)
        return self._run(work, direct, args, stream)

    def _run(self, work: Work, direct: Direct, args: list[Any], stream: Any) -> list[Any]:
        with self._status.lock:
            captures = self._status.captures
            shape, outcome = self._try_replay(work, args, stream)
            if self._status.captures != captures and work.signature.partly_mutated:
                self._capture_first_calls(stream)
        if isinstance(outcome, str):
            return self._not_replayed(outcome, work, direct, shape, args, stream)
        if isinstance(outcome, Tasks):
            self._ops.drain(stream, self._index)
            return outcome.check()
        return outcome

    def _try_replay(self, work: Work, args: list[Any], stream: Any) -> tuple[Shape, list[Any] | Tasks | str]:
        """Return the call's shape, and its results or why it has no graph."""
        sized, shape, found = self._look_up(work, args, stream)
        if isinstance(found, str):
            return shape, found
        replays = found.replays
        try:
            return shape, self._replay(work.signature, found, args, stream, sized)
        except MoveRefused as why:  # No input has been written yet.
            found.drop()
            self._status.note("new capture", f"{_CANNOT_FOLLOW}: {why}")
            return self._try_replay(work, args, stream) if replays else (shape, f"{_CANNOT_FOLLOW}: {why}")

    def _look_up(self, work: Work, args: list[Any], stream: Any) -> tuple[Any, Shape, CapturedGraph | str]:
        """What a resizable graph needs to be told, the call's shape, and its graph or why it has none."""
        shape = self._shape(work.signature, args)
        return None, shape, self._find(work, shape, args, stream)

    def _new_graph(self, work: Work, *rest: Any) -> CapturedGraph:
        return CapturedGraph(work, *rest)

    def _varying(self, work: Work) -> Container[int]:
        """The inputs whose sizes differ between replays."""
        return ()

    def _capture_first_calls(self, stream: Any) -> None:
        """A step that extends a cache is part of a request, and the call that began this one will begin the next."""
        for cache, (reference, shape, sketch, chosen) in list(self._status.warmed_once.items()):
            if cache._device == self._device and chosen == settings.current() and not shape.graphs:
                del self._status.warmed_once[cache]
                if (work := reference()) and not work.signature.saved() and (args := remembered.recall(sketch)):
                    cache._find(work, shape, args, stream)

    def _not_replayed(
        self, reason: str, work: Work, direct: Direct, shape: Shape, args: list[Any], stream: Any
    ) -> list[Any]:
        """Every call that is not replayed comes here, and is reported unless it is a warm-up that may still pay."""
        if reason is not WARM_UP:
            self._status.fall_back(self._refusal, reason)
        elif self._unused_shapes > _MAX_UNUSED_SHAPES and not shape.has_recurred:
            self._status.fall_back("no replay", _NEW_SHAPES)
        elif len(shape.warmed) > _MAX_UNUSED_THREADS:
            self._status.fall_back("no replay", _NEW_THREADS)

        def run(args: list[Any]) -> list[Any]:
            return self._warm(work, direct, shape, args, stream) if reason is WARM_UP else direct.run(args)

        return budget.run_or_give_way(self._device, run, args) if work.signature.repeatable else run(args)

    def _shape(self, signature: Signature, args: list[Any], key: object = None) -> Shape:
        key = key or (tuple(map(key_of, args)) if signature.symbolic else ())
        shape = self._shapes.get(key)
        if shape is None:
            shape = self._shapes[key] = Shape(signature)
            self._unused_shapes += 1
            if len(self._shapes) > MAX_SHAPES:
                for graph in list(self._shapes.popitem(last=False)[1].graphs):
                    graph.drop()
        elif not shape.has_recurred:
            shape.has_recurred = True
            self._unused_shapes -= 1
        self._shapes.move_to_end(key)
        return shape

    def _warm(self, work: Work, direct: Direct, shape: Shape, args: list[Any], stream: Any) -> list[Any]:
        shape.placement.watch(args)
        if not (work.signature.symbolic or work.signature.is_backward) and (sketch := remembered.remember(args)):
            self._status.warmed_once[self] = weakref.ref(work), shape, sketch, settings.current()
        kept = list(args) if self._status.explaining else None
        # Timing runs the work, so it must see the inputs as they are before the call writes them.
        results = None if kept is not None and work.measure(args) else direct.warm(args)
        if self._ops.queues_on_host and (reason := why_not_rebuilt(results)):  # its captures have no results to check
            shape.refusals, shape.refusal = _MAX_REFUSALS, reason
        shape.warmed.add(threading.get_ident())
        if kept is not None:
            with self._status.lock:
                if isinstance(found := self._find(work, shape, kept, stream), str):
                    self._status.fall_back(self._refusal, found)
        return direct.warm(args) if results is None else results

    def _find(self, work: Work, shape: Shape, args: list[Any], stream: Any) -> CapturedGraph | str:
        """Return a graph for this call, capturing one if it is time to, or else why there is none."""
        signature, pools = work.signature, self._pools
        if signature.may_alias and signature.mutated and overlaps_a_mutated(args, signature.mutated):
            return "an input that is written in place overlaps another"
        alike = [graph for graph in shape.graphs if graph.fits(args)]
        alike = alike or [graph for graph in shape.graphs if graph.can_follow(args)]
        may_lease = not saving_is_hooked()  # a hook may hand the memory to another stream, and tell only the allocator
        fitting = [graph for graph in alike if (may_lease or not graph.saved) and graph.pool.allows(graph)]
        if len(fitting) > 1:  # the fewest copies, then the earliest, since a lease holds up those before it
            fitting.sort(key=lambda graph: (not graph.saved, len(graph.copied), graph.serial))
        usable = self._usable(fitting, stream)
        if usable and not shape.placement.has_settled(usable, args):
            return usable
        if (refusal := self._why_no_capture(shape)) is WARM_UP:
            return usable or refusal
        fitting = [graph for graph in fitting if graph in shape.graphs]  # the budget may have evicted them
        pool = None if refusal else pools.room_for(stream, self._status)
        if pool is None and fitting and (taken := pools.take_over(stream, [graph.pool for graph in fitting])):
            return next(graph for graph in fitting if graph.pool is taken)
        if refusal:
            return usable if usable in fitting else refusal
        if not (pool := pool or pools.take_over(stream)):
            return "forwards on too many other streams have not had their backwards yet"
        budget.track(pool)
        leases = may_lease and sum(bool(graph.saved) for graph in alike) < MAX_LEASES
        try:
            return self._capture(work, shape, args, [] if alike else shape.graphs, pool, leases)
        finally:
            if not pool.graphs:
                pools.drop(pool)

    def _usable(self, graphs: list[CapturedGraph], stream: Any) -> CapturedGraph | None:
        """One that can run on the stream now, without waiting for another stream."""
        for graph in graphs:
            if graph.pool.stream is stream or graph.pool.stream == stream:
                return graph
        can_tell = "query" in self._ops.capabilities
        return next((graph for graph in graphs if can_tell and graph.pool.move_if_idle(stream)), None)

    def _why_no_capture(self, shape: Shape) -> str | None:
        if self._status.frozen:
            return _FROZEN
        if shape.refusals >= _MAX_REFUSALS:
            return shape.refusal
        if threading.get_ident() not in shape.warmed:
            return WARM_UP
        if shape.lacked and not budget.has_room(self._device, shape.lacked):
            return SHORT
        return None if budget.admits() else _FULL

    def _capture(
        self, work: Work, shape: Shape, args: list[Any], unfit: list[CapturedGraph], pool: Pool, leases: bool
    ) -> CapturedGraph | str:
        before = pool.size
        if unfit and unfit[0].relocation and (why := unfit[0].relocation.why_not_reached(args)):
            self._status.note("new capture", f"{_CANNOT_FOLLOW}: {why}")
        try:
            kind, call = self._ops.info.torch_device, self._status.calls
            static, copied = shape.placement.decide(args, unfit, kind, call, self._varying(work))
            work.fit_streams(args, pool.handle)
            saved = work.signature.saved() if leases else frozenset()
            graph = self._new_graph(work, args, static, copied, pool, saved, self._status)
            if work.signature.speculable and current_call.get().is_at_first_graph:
                graph.bind()
        except UsageError:
            raise
        except torch.OutOfMemoryError:
            shape.refusals, shape.refusal = shape.refusals + 1, SHORT
            shape.lacked = max(pool.measure() - before, 1)
            pool.give_up(SHORT)  # it keeps what the capture took
            return SHORT
        except Exception as error:
            shape.refusals += 1
            shape.refusal = str(error).strip().partition("\n")[0]
            if not isinstance(error, NotReplayable):
                shape.refusal = f"the capture failed with {type(error).__name__}: {shape.refusal}"
            if work.signature.draws:
                self.refuses_draws, shape.refusal = True, f"random kernels stay outside graphs, since {shape.refusal}"
            return shape.refusal
        self._status.warmed_once.pop(self, None)
        graph.file_in(shape.graphs, pool.graphs)
        self._status.captures += 1
        size = pool.measure()
        budget.make_room(self._device)
        shape.lacked = 0 if pool.graphs else size
        if len(shape.graphs) > MAX_CAPTURES:
            shape.graphs[-1].drop()
        return graph if pool.graphs else SHORT

    def _replay(
        self, signature: Signature, graph: CapturedGraph, args: list[Any], stream: Any, sized: Any
    ) -> list[Any] | Tasks | str:
        graph.follow(args, stream)
        with graph.lifeline.lock:
            if not graph.lifeline.is_whole:  # new memory has taken the old addresses, or another thread has moved one
                _held = [args[position].untyped_storage() for position in graph.static]
                if not graph.fits(args):
                    return "another thread moved a tensor during the call"
            if signature.speculable and (call := current_call.get()).is_at_first_graph:
                call.replayed = graph, args, sized
            graph.pool.speculating = None
            if graph.saved:
                graph.is_queued = True
                graph.pool.lease(graph)
            results: list[Any] | Tasks
            if self._ops.queues_on_host:
                # One launch, so that nothing comes between the copies and the replay, and no wait under the lock.
                results = tasks = Tasks()
                self._ops.launch(stream, tasks(lambda: tasks.results.extend(graph.run(args, stream, sized))))
            else:
                results = graph.run(args, stream, sized)
        self._ops.record_event(graph.pool.done, stream)
        graph.replays += 1
        self._status.replays += 1
        return results
