"""A program of launches, planned, verified and loaded for one device."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from devabs.codegen.wrapper import emit_wrapper
from devabs.execution.loader import load
from devabs.execution.report import Shown
from devabs.execution.side_streams import side_streams
from devabs.frontend.tensors import ALIGNMENT, flat, reinterpret
from devabs.graph.memory import plan_memory
from devabs.graph.program import Program
from devabs.graph.schedule import schedule
from devabs.graph.verify import verify
from devabs.overrides import DeviceOpOverrides

_REUSE_WINDOW = 8  # launches; holding a dead buffer for longer would raise the peak


class Wrapper:
    def __init__(
        self, program: Program, namespace: Mapping[str, Any], ops: DeviceOpOverrides, limit: int, captured: bool
    ) -> None:
        plan = schedule(program, limit)
        # Where the host runs ahead of queued launches, a buffer that is not reused lives to the end anyway.
        runs_ahead = ops.queues_on_host and (captured or plan.streams > 1)
        plan = plan_memory(plan, len(program.launches) if runs_ahead else _REUSE_WINDOW, free_inputs=not captured)
        verify(plan)
        self.sides = plan.streams - 1
        self.shown = Shown(emit_wrapper(plan, ops, captured), plan)
        self.call = load(self.shown.source, namespace, ops=ops, reinterpret_tensor=reinterpret)


class ProgramJob:
    """The ``Job`` of one program. It holds no device memory."""

    def __init__(
        self,
        program: Program,
        wrapper: Callable[[int, bool], Wrapper],
        ops: DeviceOpOverrides,
        index: int,
        limits: tuple[int, int],
        aligned: Sequence[int],
        persistent: frozenset[int],
        is_whole: bool,
        flagged: bool,
        lendable: Callable[[], frozenset[int]],
        gradients: bool,
    ) -> None:
        self.lendable, self.gradients = lendable, gradients
        self.wrapper, self._ops, self._index, self._aligned = wrapper, ops, index, aligned
        self._direct_limit, self._replay_limit = limits
        self.written, self.persistent, self.fixed = program.written_inputs(), persistent, frozenset[int]()
        self.harmless = is_whole and not self.written and all(launch.total for launch in program.launches)
        self.symbolic, self.flagged = bool(program.scalars), flagged
        self.may_alias = not is_whole and bool(program.aliases)  # AOTAutograd merges a graph's own overlapping inputs

    @functools.cached_property
    def direct(self) -> Wrapper:
        return self.wrapper(self._direct_limit, False)

    @functools.cached_property
    def captured(self) -> Wrapper:
        return self.wrapper(self._replay_limit, True)

    @property
    def streams(self) -> int:
        return self.captured.sides + 1

    def run(self, args: list[Any]) -> list[Any]:
        ops, index, count = self._ops, self._index, self.direct.sides
        return self.call(self.direct, args, side_streams(ops, index, ops.current_stream(index), count) if count else ())

    def warm(self, args: list[Any]) -> list[Any]:
        return self.call(self.wrapper(1, False), args, ())

    def record(self, args: list[Any], streams: Sequence[Any]) -> Any:
        wrapper = self.captured if len(streams) >= self.streams else self.wrapper(len(streams), True)
        return self.call(wrapper, args, streams[1 : wrapper.sides + 1])

    def call(self, wrapper: Wrapper, args: list[Any], streams: Sequence[Any]) -> Any:
        copies = []
        for position in self._aligned:
            if (tensor := args[position]).data_ptr() % ALIGNMENT:
                args[position] = reinterpret(flat(tensor).clone(), tuple(tensor.shape), tensor.stride(), 0)
                copies += [(tensor, args[position])] * (position in self.written)
        results = wrapper.call(args, self._index, streams)
        for tensor, copy in copies:
            tensor.data.copy_(copy)
        return results
