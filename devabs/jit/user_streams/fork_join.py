"""Several segments, and the user's forks and joins between them, replayed as one graph."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from devabs.codegen.stream_wrapper import emit_fork_join
from devabs.execution.call import enclosed
from devabs.execution.replay.buckets import REMEMBERED, key_of
from devabs.execution.replay.cache import GraphCache
from devabs.execution.state import FunctionState
from devabs.execution.work import Signature
from devabs.ir.trace import Placed
from devabs.passes.user_streams.fork_join import interface, streams_of
from devabs.pipeline.loader import load
from devabs.runtime.device import choosing

_OFTEN = 8  # Once sizes vary, so many calls at one of them bring its capture.


@dataclass(frozen=True)
class _OnUserStreams:
    run: Callable[[list[Any]], list[Any]]

    def warm(self, args: list[Any]) -> list[Any]:
        with enclosed():
            return self.run(args)


class ForkJoin:
    """The ``Work`` of one stage. If it cannot be captured, its segments still replay one by one.

    Its graph serves one set of sizes, and theirs serve any. So they also replay at a size that has seldom come.
    """

    uses_rng, used, fresh = False, range(sys.maxsize), list

    def __init__(
        self,
        placed: Placed,
        position: int,
        scope: Mapping[str, Any],
        state: FunctionState,
        written_by: Mapping[str, frozenset[int]],
        speculable: bool,
    ) -> None:
        fork_join, buffers = placed.ops[position], placed.trace.buffers
        numbers = streams_of(fork_join)
        name, index = placed.devices[numbers[0]]
        self._ops = ops = scope["backends"][name]
        works = [op.work for op in fork_join.ops if op.work]
        taken = interface(placed, position)[0]
        # A copy is stored back whole, so only an argument that a segment writes all of may be copied in. A write
        # through a view that is taken in here leaves the rest to other streams.
        wholly = {work.uses[p] for work in works for p in written_by.get(work.name, ())}
        partly = {buffer for work in works if work.kind == "eager" for buffer in work.written}
        partly.update(*(buffers[variable] for variable in wholly.difference(taken)))
        in_part = frozenset(p for p, variable in enumerate(taken) if buffers[variable] & partly)
        mutated = tuple(p for p, variable in enumerate(taken) if variable in wholly or p in in_part)
        hidden = any(work.hidden_state for work in works)
        self.signature = Signature(
            mutated,
            in_part,
            placed.trace.symbolic,
            speculable,
            may_alias=True,
            runs_host_code=hidden,
            has_custom_operators=not speculable,
        )
        # The user's streams share the budget for streams that the compiler adds inside their segments.
        many = "multi_stream_capture" in ops.capabilities
        self._width = max(1, state.options.stream_limit(ops, True) // len(numbers)) if many else 1
        self.streams = len(numbers) * self._width
        self.source = emit_fork_join(placed, position, scope["backends"])
        self._call = load(self.source, scope)
        self._cache = GraphCache(state.memory.on(ops, index), state.status, kind="split graph")
        self._calls_at = Counter[object]()
        self._first_sizes: object = None

    @property
    def stages(self) -> list["ForkJoin"]:
        return [self]

    def measure(self, args: list[Any]) -> bool:
        return False

    def fit_streams(self, args: list[Any], pool: Any) -> None:
        """The user has placed it."""

    def record(self, args: list[Any], streams: Sequence[Any]) -> Any:
        count = self.streams // self._width
        own, spare = streams[:count], streams[count:]
        with enclosed({stream: list(spare[n::count]) for n, stream in enumerate(own)}), choosing(self._ops):
            return self._call(args, own)

    def __call__(self, args: list[Any], without_replay: Callable[[list[Any]], list[Any]]) -> list[Any]:
        if self.signature.symbolic and self._is_rare(tuple(map(key_of, args))):
            return without_replay(args)
        written = [args[position] for position in self.signature.mutated]
        results = self._cache.run(self, _OnUserStreams(without_replay), args)
        if written:  # A replay goes round autograd's count of in-place writes.
            torch.autograd.graph.increment_version(written)
        return results

    def _is_rare(self, sizes: object) -> bool:
        self._first_sizes = self._first_sizes or sizes
        if len(self._calls_at) >= REMEMBERED:
            self._calls_at.clear()
        self._calls_at[sizes] += 1
        return self._calls_at[sizes] < _OFTEN and sizes != self._first_sizes
