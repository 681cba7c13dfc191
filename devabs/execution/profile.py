"""Times a program's launches for ``explain``, on inputs that the caller does not see change."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from devabs.compat.tensors import strided_clone
from devabs.pipeline.plan import Planner

_MAX_COPIED = 256 << 20  # At most so many bytes of mutated inputs are copied.
_QUEUED = 24  # So many launches are queued behind one delay.
_SHORTEST_DELAY, _LONGEST_DELAY = 0.004, 0.05  # These are seconds. A first run may take far longer, to compile.

# It calls a wrapper with arguments and streams.
Launcher = Callable[[Callable[..., Any], list[Any], Sequence[Any]], Any]


def why_not_timed(planner: Planner, args: list[Any], may_alias: bool) -> str | None:
    """Return why the backend cannot time a program, or running it again could be noticed, or None."""
    program, ops = planner.program, planner.ops
    if ops.info.torch_device != "cpu" and "timing" not in ops.capabilities:
        return f"the {ops.name} backend has no event timing"
    for launch in program.launches:
        if launch.on_host or not launch.is_capturable:
            return launch.uncapturable or f"{launch.name} has effects beyond its arguments"
    written = [args[position] for position in program.written_inputs()]
    if written and (may_alias or any(type(t) not in (torch.Tensor, torch.nn.Parameter) for t in written)):
        return "it writes inputs that a copy would not stand for"
    return "it writes inputs that are too large to copy" if sum(t.nbytes for t in written) > _MAX_COPIED else None


def launch_times(planner: Planner, launch: Launcher, args: list[Any], index: int) -> list[float]:
    """Return microseconds for each launch alone: the least of three runs, less what timing nothing takes.

    A launch that finds the device idle would be charged the host's time. So launches are queued behind delays, each
    twice as long as the host took for the same launches in the run before.
    """
    ops, stream = planner.ops, planner.ops.current_stream(index)
    spans: list[tuple[Any, Any]] = []
    delays: dict[int, float] = {}
    began = 0.0

    def now() -> Any:
        if ops.info.torch_device == "cpu":
            return time.perf_counter()
        ops.record_event(event := ops.new_event(index, True), stream)
        return event

    def between(start: Any, end: Any) -> float:
        if isinstance(end, float):
            return (end - start) * 1e6
        ops.synchronize_event(end)
        return ops.elapsed_time(start, end) * 1e3

    @contextlib.contextmanager
    def timer() -> Iterator[None]:
        nonlocal began
        group, place = divmod(len(spans), _QUEUED)
        if not place:
            ops.occupy(stream, min(max(delays.get(group, 0), _SHORTEST_DELAY), _LONGEST_DELAY))
            began = time.perf_counter()
        start = now()
        yield
        spans.append((start, now()))
        delays[group] = 2 * (time.perf_counter() - began)

    wrapper, runs = planner.timed(timer), []
    for _ in range(3):
        inputs = list(args)  # Each run starts from the call's own values, so none can fail where the call would not.
        for position in planner.program.written_inputs():
            tensor = args[position].detach()
            inputs[position] = strided_clone(tensor)
        spans.clear()
        with timer():
            pass
        launch(wrapper, inputs, ())
        runs.append([between(*span) for span in spans])
    nothing, *least = map(min, *runs)
    return [round(max(cost - nothing, 0.1), 1) for cost in least]
