"""A simulated graph that is given other addresses, sizes and random numbers at each launch."""

from collections.abc import Sequence
from typing import Any

import torch

from devabs.overrides import Bindings, BoundGraph, DeviceOpOverrides
from devabs_sim.graphs import Graph
from devabs_sim.machine import Stream


class SimBoundGraph(BoundGraph):
    """Each change is a launch on the stream, so it reaches none of the replays before it."""

    def __init__(self, ops: DeviceOpOverrides, graph: Graph, bindings: Bindings, index: int) -> None:
        super().__init__(ops, graph, bindings, index)
        self._moving, self._sizes, self._uses_rng = bindings.moving, bindings.sizes, bindings.uses_rng

    def replay(self, stream: Stream, values: Sequence[Any], speculative: bool) -> None:
        def run() -> None:
            if self._sizes is not None:
                self._sizes[:] = values
            if not (speculative and self._uses_rng):
                return self.ops.replay(self.graph, stream)
            with torch.random.fork_rng([]):
                self._before = torch.get_rng_state()
                self.ops.replay(self.graph, stream)
                self._after = torch.get_rng_state()

        self.ops.launch(stream, run)

    def commit_rng(self) -> bool:
        if is_unmoved := torch.get_rng_state().equal(self._before):
            torch.set_rng_state(self._after)
        return is_unmoved

    def move(self, stream: Stream, tensors: Sequence[torch.Tensor]) -> None:
        others = [tensor.detach() for tensor in tensors]

        def point() -> None:
            for tensor, other in zip(self._moving, others):  # The captured launches hold these.
                tensor.data = other

        self.ops.launch(stream, point)
