"""A partition, or a stage of one, as one function launches it on one device."""

import array
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from devabs.compat import addresses
from devabs.compat.tensors import ALIGNMENT, strided_clone
from devabs.execution import profile
from devabs.execution.call import current_call
from devabs.execution.replay.capturing import captured
from devabs.execution.side_streams import side_streams
from devabs.execution.status import Status
from devabs.execution.work import Signature
from devabs.passes import arena
from devabs.passes.dependences import dependences, has_branches
from devabs.pipeline.plan import Planner, Wrapper
from devabs.report.report import Shown

_FOR_STREAMS = 192 << 20  # More streams may add so many bytes to a graph's memory, or a third of it if that is more.
# In training it is these or a tenth, since the gradients and the optimizer's state need room too.
_IN_TRAINING = 48 << 20
_FEW_ROOTS, _LAG_OF_ROOTS, _LAG_IN_TRAINING = 32, 2, 6  # A lag counts launches for each stream.

# Given a Python wrapper whose kernels have run, one call's numbers and a device's index: its twin in C++, or why not.
ToCpp = Callable[[Planner, Wrapper, list[Any], int], Wrapper | str]


class BoundPartition:
    """Launches one stage, either under capture or directly. ``limits`` are of streams, without replay and with it."""

    def __init__(
        self,
        planner: Planner,
        signature: Signature,
        index: int,
        limits: tuple[int, int],
        aligned: Sequence[int],
        status: Status,
        to_cpp: ToCpp | None,
    ) -> None:
        self.signature, self.used = signature, planner.program.used_inputs()
        self.uses_rng = signature.uses_rng and any(launch.random for launch in planner.program.launches)
        self._planner, self._ops, self._index, self._status, self._to_cpp = planner, planner.ops, index, status, to_cpp
        self._direct_limit, self._replay_limit = limits
        self._is_auto = status.options.streams == "auto"
        self._sparing = self._library_streams(halved=signature.trains)
        self._has_fitted = False
        self._costs: list[float] | None = None  # This function's report measured these.
        self._untimed: str | None = None
        self._aligned, self._places = aligned, addresses.reader(aligned)
        self._low_bits = int.from_bytes(array.array("Q", [ALIGNMENT - 1] * len(aligned)))

    def variant(self, planner: Planner, plan_now: bool) -> "BoundPartition":
        """Return the same work by another program, whose inputs begin with this one's."""
        limits = self._direct_limit, self._replay_limit
        other = BoundPartition(planner, self.signature, self._index, limits, self._aligned, self._status, None)
        other._sparing = self._library_streams(halved=True)
        if plan_now:
            other._captured(other._replay_limit)
        return other

    def _library_streams(self, halved: bool) -> int:
        """Return 0 for any.

        Training gains little from more than a few, and a resizable graph's buckets would use them all.
        """
        most = self._ops.library_streams(self._index) if self._is_auto else None
        return max(1, most // (1 + halved)) if most else 0

    @functools.cached_property
    def _direct(self) -> Wrapper:
        return self._planner.wrapper(self._direct_limit, False)

    def _captured(self, limit: int) -> Wrapper:
        return self._planner.wrapper(limit, True, self._sparing, self._lag * limit * (limit > 1))

    @functools.cached_property
    def _lag(self) -> int:
        """Launches that wait for nothing, such as the casts of weights, would all run first and hold their results."""
        if self.signature.is_backward or (self.signature.trains and self.signature.symbolic):
            return _LAG_IN_TRAINING
        roots = sum(not needs for needs in dependences(self._planner.program))
        return _LAG_OF_ROOTS if roots > _FEW_ROOTS and not self.signature.trains else 0

    @property
    def streams(self) -> int:
        return self._captured(self._replay_limit).sides + 1

    def shown(self, captured: bool) -> Shown:
        wrapper = self._captured(self._replay_limit) if captured else self._direct
        return Shown(wrapper.source, wrapper.plan, costs=self._costs, untimed=self._untimed)

    def measure(self, args: list[Any]) -> bool:
        self._untimed = profile.why_not_timed(self._planner, args, self.signature.may_alias)
        if not self._untimed:
            self._costs = profile.launch_times(self._planner, self._call, args, self._index)
        return not self._untimed

    def placed(self, sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
        """This takes the place of ``fit_streams`` too, for a graph that is captured often: a stream holds about two
        buffers.
        """
        if self._is_auto:
            allowed = _IN_TRAINING if self.signature.trains else _FOR_STREAMS
            self._replay_limit = min(self._replay_limit, 1 + allowed // (2 * max([1, *sizes.values()])))
        return arena.offsets(self._captured(self._replay_limit).plan, sizes)

    def fit_streams(self, args: list[Any], pool: Any) -> None:
        """Choose the count of streams, once, under ``streams="auto"``.

        It captures the launches several times, which host code would notice.
        """
        program, limit = self._planner.program, self._replay_limit
        if self._has_fitted or not self._is_auto or limit == 1 or pool is None:
            return
        if has_branches(program) and not any(launch.on_host for launch in program.launches):
            measure = functools.partial(self._affordable, args, pool)
            self._replay_limit = self._planner.measured(f"affordable of {limit} streams", measure)
        self._has_fitted = True

    def _affordable(self, args: list[Any], pool: Any) -> int:
        """Each stream keeps memory of its own, and a pool gives none back. So the plan is widened in steps."""
        ops, limit = self._ops, self._replay_limit
        streams = side_streams(ops, self._index, "capture", limit)
        # Through .data, so that a write which is recorded and never run does not count in a tensor's version.
        inputs = [value.data if position in self.signature.mutated else value for position, value in enumerate(args)]

        def held(width: int) -> int:
            wrapper = self._captured(width)
            record = functools.partial(self._call, wrapper.call, list(inputs), streams[1 : wrapper.sides + 1])
            captured(ops, record, streams, self._index, pool, self.uses_rng)
            return ops.pool_bytes(pool)

        if not (alone := held(1)):
            return limit
        if alone > _IN_TRAINING and self.signature.saved():
            return 1  # A forward has few branches, and the backward needs the room.
        allowed = max(_IN_TRAINING, alone // 10) if self.signature.trains else max(_FOR_STREAMS, alone // 3)
        width, wider = 1, 2
        while width < wider < limit:
            width, each = wider, (held(wider) - alone) // (wider - 1)
            wider = min(2 * width, limit, 1 + allowed // max(each, 1))
        return max(width, wider)

    def run_uncaptured(self, args: list[Any]) -> list[Any]:
        """This is ``run``, for a partition that no capture will time."""
        if self._status.explaining and not current_call.get().is_enclosed:
            self.measure(args)
        return self.run(args)

    def run(self, args: list[Any]) -> list[Any]:
        if (to_cpp := self._to_cpp) is None:
            return self._launch(args)
        numbers = [None if isinstance(value, torch.Tensor) else value for value in args]
        results = self._launch(args) if self._planner.program.has_triton() else None  # Python's launch tunes them.
        self._direct, self._to_cpp = self._in_cpp(to_cpp, numbers), None
        return self._launch(args) if results is None else results

    def _in_cpp(self, to_cpp: ToCpp, numbers: list[Any]) -> Wrapper:
        python, built = self._planner.wrapper(self._direct_limit, False), self._planner.in_cpp
        if self._ops.streams_are_wrapped:
            found: Wrapper | str = f"a plugin wraps hooks of {self._ops.name} that C++ would go round"
        elif (key := (python.source, self._index)) in built:
            found = built[key]
        elif self._status.frozen:
            found = "the function is frozen, and its C++ was not built before"
        else:
            found = built[key] = to_cpp(self._planner, python, numbers, self._index)
        if isinstance(found, Wrapper):
            return found
        self._status.fall_back("python wrapper", found)
        return python

    def _launch(self, args: list[Any]) -> Any:
        ops, index, wrapper = self._ops, self._index, self._direct
        sides = side_streams(ops, index, ops.current_stream(index), wrapper.sides) if wrapper.sides else ()
        return self._call(wrapper.call, args, sides)

    def warm(self, args: list[Any]) -> list[Any]:
        return self._call(self._planner.wrapper(1, False).call, args, ())

    def record(self, args: list[Any], streams: Sequence[Any]) -> Any:
        wrapper = self._captured(self._replay_limit if len(streams) >= self.streams else len(streams))
        return self._call(wrapper.call, args, streams[1 : wrapper.sides + 1])

    def _call(self, wrapper: Callable[..., Any], args: list[Any], streams: Sequence[Any]) -> Any:
        """Call it with aligned copies of the inputs that need them."""
        if not int.from_bytes(self._places(args)) & self._low_bits:
            return wrapper(args, self._index, streams)
        copies = []
        for position in self._aligned:
            if (tensor := args[position]).data_ptr() % ALIGNMENT:
                args[position] = strided_clone(tensor)
                copies += [(tensor, args[position])] * (position in self.signature.mutated)
        results = wrapper(args, self._index, streams)
        for tensor, copy in copies:
            tensor.data.copy_(copy)
        return results
