"""Graphs that draw random numbers.

Each has a generator of its own, which is set to the default one before a replay. The default one is then free to
move on when the replay's results are taken, and a failed capture cannot leave it in capture mode.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from devabs.backends.cuda import graphs
from devabs.backends.other_threads import refuse_beside_threads
from devabs.compat import versions
from devabs.overrides import BoundGraph


class RngGraph:
    def __init__(self, index: int) -> None:
        self._default = torch.cuda.default_generators[index]
        self._own = self._default.clone_state()
        self._increment: int | None = None  # This is known after a replay.
        self.graph: Any = None

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        if versions.CUDA_GRAPH_HOLDS_THE_GENERATOR:
            refuse_beside_threads("before torch 2.13 a draw of its own would raise during a capture")
        state = self._default.graphsafe_get_state()
        self._default.graphsafe_set_state(self._own)
        try:
            yield
        finally:
            self._default.graphsafe_set_state(state)
            if not versions.CUDA_GRAPH_HOLDS_THE_GENERATOR:  # Other threads may have drawn.
                self._shared_state().set_state(self._own.get_state())

    def _shared_state(self) -> torch.Generator:
        """Return another handle on the default generator's state. To set that one itself reseeds cuDNN's RNNs."""
        return self._default.graphsafe_get_state()

    def replay(self) -> None:
        default, is_known = self._shared_state(), self._increment is not None
        seed, offset = default.initial_seed(), default.get_offset()
        # This goes first, since other threads run during the launch.
        default.set_offset(offset + (self._increment or 0))
        increment = self._replay_at(seed, offset)
        if not is_known:
            default.set_offset(default.get_offset() + increment)

    def replay_ahead(self) -> None:
        self._ahead = self._default.initial_seed(), self._default.get_offset()
        self._replay_at(*self._ahead)

    def commit(self) -> bool:
        now = self._shared_state()
        if is_unmoved := (now.initial_seed(), now.get_offset()) == self._ahead:
            now.set_offset(self._ahead[1] + (self._increment or 0))
        return is_unmoved

    def _replay_at(self, seed: int, offset: int) -> int:
        self._own.manual_seed(seed).set_offset(offset)
        self.graph.replay()
        self._increment = increment = self._own.get_offset() - offset
        return increment

    def instantiate(self) -> None:
        self.graph.instantiate()

    def raw_cuda_graph(self) -> int:
        return int(self.graph.raw_cuda_graph())

    def raw_cuda_graph_exec(self) -> int:
        return int(self.graph.raw_cuda_graph_exec())


class TorchBoundGraph(BoundGraph):
    def replay(self, stream: Any, values: Sequence[Any], speculative: bool) -> None:
        if speculative and isinstance(self.graph, RngGraph):
            self.graph.replay_ahead()
        else:
            super().replay(stream, values, speculative)

    def commit_rng(self) -> bool:
        return bool(self.graph.commit())


def capture(fn: Callable[[], object], streams: Sequence[Any], index: int, pool: graphs.Pool) -> RngGraph:
    """Just before a capture, torch fills the graph's seed and offset on the capturing stream.

    That must come after replays whose memory they take over, and before a replay fills them on its own stream.
    """
    current = torch.cuda.current_stream(index)
    streams[0].wait_stream(current)
    with (graph := RngGraph(index)).capturing():
        graph.graph = graphs.capture(fn, streams, pool, through_torch=True)
    current.wait_stream(streams[0])
    return graph
