"""Replays a step as two graphs, of which the first may be launched ahead of the guards.

In training, the second writes each gradient into new memory from the allocator, which is the caller's. To copy them
out would hold them twice, and to hand out the graph's own would go round ``record_stream``.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from devabs.compat.tensors import device_tensors, plain_modes
from devabs.execution.replay.cache import GraphCache
from devabs.execution.replay.graph import CapturedGraph
from devabs.execution.replay.outputs import Outputs, input_storages
from devabs.execution.replay.pools import Pool
from devabs.execution.replay.relocation import Relocation
from devabs.execution.stages import Staged
from devabs.execution.status import Status


class StagedCache(GraphCache):
    def _new_graph(self, work: Any, *rest: Any) -> CapturedGraph:
        if len(self._shapes) > 1:
            self._status.note("new capture", "new sizes need graphs of their own, because the graph is a training step")
        return StagedGraph(work, *rest)


class StagedGraph(CapturedGraph):
    """It is the head. Where launches are queued, each replay makes results of its own, so the tail is not captured."""

    def __init__(
        self,
        work: Staged,
        args: list[Any],
        static: list[int],
        copied: list[int],
        pool: Pool,
        saved: frozenset[int],
        status: Status,
    ) -> None:
        early, late = ([position for position in copied if position in used] for used in work.used)
        super().__init__(work, args, static, early, pool, saved, status)
        self._staged, self._mutated, self._tail = work, [], None
        if self._ops.queues_on_host:
            return
        used, fresh = [position for position in static if position in work.used[1]], work.new_results()
        moving = [p for p in used if p in self.moving] + list(range(len(args), len(args) + len(fresh)))
        can_move = "relocation" in self._ops.capabilities
        refusal = None if can_move or not fresh else f"the {self._ops.name} backend has no bind_addresses hook"
        if moving and can_move:
            tail, fixed = _TailWork(work, self._results, moving), [p for p in used if p not in self.moving]
            self._tail = _Tail(tail, [*args, *fresh], fixed + moving, late, pool, saved, status)
            refusal = self._tail.relocation.refusal if self._tail.relocation else None
        if refusal or not self._tail:
            self._tail = _Tail(_TailWork(work, self._results, []), args, used, late, pool, saved, status)
        if refusal and self.relocation:
            self.relocation.refusal = refusal
        elif refusal:
            status.note("copy", f"a step's gradients are copied out of its graph, because {refusal}")

    def _relocation(self, args: list[Any]) -> Relocation | None:
        return None if self.signature.trains else super()._relocation(args)

    def _first_outputs(self) -> None:
        return None

    def finish(self, args: list[Any], sized: Any) -> list[Any]:
        """A confirmed launch may come here without AOTAutograd, which would have switched modes off."""
        if (tail := self._tail) is None:
            with torch.no_grad(), plain_modes():
                return self._run_tail([*args, *self._staged.new_results()])
        if tail.relocation:
            tail.follow(args := [*args, *self._staged.new_results()], self.pool.stream)
        if not tail.copied:
            return tail.run(args, self.pool.stream, None)
        with torch.no_grad():
            return tail.run(args, self.pool.stream, None)

    def _run_tail(self, given: list[Any]) -> list[Any]:
        made = self._staged.tail.run([*given, *self._results.check()])
        outputs = Outputs(made, input_storages(given), self._ops.info.torch_device, (), False, ())
        results = outputs(given, outputs.copy())
        if self._observed:
            self._ops.observe("replay", [], outputs.owned(results), False)
        return results

    def own_bytes(self) -> int:
        held = [*self._targets, *device_tensors(getattr(self._results, "results", self._results))]
        return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in held})


@dataclass
class _TailWork:
    """The head's results are none of its arguments, so those that are the step's too get copied out."""

    staged: Staged
    passed: list[Any]
    moving: list[int]  # its state and its new results. If nothing moves, the results are the graph's own.

    def __post_init__(self) -> None:
        self.signature, self.streams = self.staged.tail.signature, self.staged.tail.streams

    def record(self, args: list[Any], streams: Sequence[Any]) -> Any:
        return self.staged.tail.record(
            [*args, *(() if self.moving else self.staged.new_results()), *self.passed], streams
        )


class _Tail(CapturedGraph):
    _work: Any

    def __init__(self, work: Any, *rest: Any) -> None:
        super().__init__(work, *rest)
        self._results = []  # or it would hold the first gradients for good

    def _relocation(self, args: list[Any]) -> Relocation | None:
        if not (moving := self._work.moving):
            return None
        found = Relocation(self._ops, self.signature, args, moving, self.static[: -len(moving)])
        found.is_plain = self._work.staged.signature.trains
        return found

    def follow(self, args: list[Any], stream: Any) -> None:
        """The head has checked the rest, and the allocator aligns all new results alike."""
        if self.relocation and (places := self._places(args)) != self._captured_at:
            self._move(self.relocation, args, stream, places)
