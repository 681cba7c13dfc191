"""Replays work whose sizes vary through resizable graphs, and captures each size only where those cannot serve."""

from collections.abc import Container
from typing import Any

import torch

from devabs.compat.tensors import generator_state
from devabs.execution.replay.budget import SHORT, budget
from devabs.execution.replay.cache import WARM_UP, GraphCache, Shape
from devabs.execution.replay.graph import CapturedGraph
from devabs.execution.replay.pools import Pools
from devabs.execution.replay.resizable import ResizableGraph
from devabs.execution.replay.sizes import Sized, Sizer
from devabs.execution.status import Status
from devabs.execution.work import Direct, Work


class ResizingCache(GraphCache):
    def __init__(self, pools: Pools, status: Status, sizer: Sizer) -> None:
        super().__init__(pools, status)
        self._sizer, self._generation = sizer, 0
        self._first: Shape | None = None  # that of the call which tuned the kernels

    def _run(self, work: Work, direct: Direct, args: list[Any], stream: Any) -> list[Any]:
        if self._ops.replay_is_wrapped:
            self._sizer.refuse("a plugin wraps hooks that a resizable graph would go round")
        if not (self._first or self._sizer.is_refused or self._status.frozen):
            return self._run_first(work, direct, args, stream)
        if not work.signature.repeatable:
            return super()._run(work, direct, args, stream)
        try:
            return super()._run(work, direct, list(args), stream)
        except torch.OutOfMemoryError:  # what a replay allocates grows with its sizes
            if not budget.give_way(self._device):
                raise
        return direct.run(args)

    def _run_first(self, work: Work, direct: Direct, args: list[Any], stream: Any) -> list[Any]:
        """Tune the kernels and build the variants. Then replay, if it can be repeated, for the bits of later calls."""
        kept = list(args)
        with self._status.lock:
            shape = self._shape(work.signature, args)
        results = self._not_replayed(WARM_UP, work, direct, shape, args, stream)
        with self._status.lock:
            if shape.refusal:
                self._sizer.refuse(shape.refusal)
            self._first, sized = shape, self._sizer.fit(kept)
        if not sized or sized.why_exact or self._status.explaining or not work.signature.repeatable:
            return results
        if shape.placement.may_learn(kept, self._varying(sized)):
            return results
        del results
        return self._run(work, direct, kept, stream)

    def _warm(self, work: Work, direct: Direct, shape: Shape, args: list[Any], stream: Any) -> list[Any]:
        """A resizable graph is launched without torch, so nothing would give its kernels new random numbers."""
        if not work.signature.may_draw:
            return super()._warm(work, direct, shape, args, stream)
        place = torch.device(self._ops.info.torch_device, self._index)
        before, results = generator_state(place), super()._warm(work, direct, shape, args, stream)
        if generator_state(place) != before:
            self._sizer.refuse("a custom operator draws random numbers")
        return results

    def _look_up(self, work: Work, args: list[Any], stream: Any) -> tuple[Any, Shape, CapturedGraph | str]:
        sizer = self._sizer
        if not (self._first or sizer.is_refused) or not (sized := sizer.fit(args)):
            return super()._look_up(work, args, stream)
        if sizer.generation != self._generation:
            self._drop_outgrown()
        shape, captures = self._shape_of(sized, args), self._status.captures
        found = self._find(sized, shape, args, stream)
        if found is SHORT:
            sizer.shrink(sized)
        elif found == shape.refusal:
            sizer.refuse(shape.refusal)
            return super()._look_up(work, args, stream)
        elif captures != self._status.captures and not sized.why_exact:
            for other in sizer.others(args):
                self._find(other, self._shape_of(other, args), args, stream)
            found = found if found in shape.graphs else SHORT
        return sized, shape, found

    def _shape_of(self, sized: Sized, args: list[Any]) -> Shape:
        shape = self._shape(sized.signature, args, sized.key)
        if self._first and not (shape.has_recurred or sized.why_exact):  # no library in it meets a new size
            self._shape(sized.signature, args, sized.key).warmed = self._first.warmed
            shape.placement.start_from(self._first.placement)
        return shape

    def _drop_outgrown(self) -> None:
        self._generation = self._sizer.generation
        for key in [key for key in self._shapes if isinstance(key, Sized.Key)]:
            for graph in list(self._shapes.pop(key).graphs):
                graph.drop()

    def _new_graph(self, work: Work, *rest: Any) -> CapturedGraph:
        return ResizableGraph(work, *rest) if isinstance(work, Sized) else CapturedGraph(work, *rest)

    def _varying(self, work: Work) -> Container[int]:
        return work.formulas.sized_inputs if isinstance(work, Sized) else ()
