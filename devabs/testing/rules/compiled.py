"""Rules for whole programs, through the public API."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import devabs
from devabs.testing.controls import without_generated_waits
from devabs.testing.loads import load
from devabs.testing.probe import DELAY, Probe
from devabs.testing.rules.rule import expect, rule

_CALLS = 5
_late = {"seconds": DELAY / 4}  # This is no argument, since each value of one would be compiled.


@functools.cache
def late_op() -> Callable[[torch.Tensor], torch.Tensor]:
    """An operator that copies its input slowly, so that a lost wait shows."""

    @torch.library.custom_op("devabs::conformance_late", mutates_args=())
    def late(x: torch.Tensor) -> torch.Tensor:
        load(x.device, _late["seconds"])()
        return x.clone()

    late.register_fake(lambda x: torch.empty_like(x))
    late.register_autograd(lambda context, gradient: late(gradient))
    return devabs.declare_op(late, overlap=True, capture=True)


def fresh(p: Probe, index: int = 0) -> torch.Tensor:
    return torch.randint(-4, 5, (8, 8)).float().to(p.place(index))


def agrees(p: Probe, fn: Callable[..., Any], *others: Any, index: int = 0, **options: Any) -> Any:
    """Compile a function of two tensors, and hold every call's results and inputs against eager's."""
    device, _late["seconds"] = f"{p.ops.name}:{index}", p.seconds / 4
    fast, kept = devabs.compile(fn, device=device, fullgraph=True, **options), []
    for _ in range(_CALLS):
        inputs = [fresh(p, index), fresh(p, index)]
        copies = [tensor.clone() for tensor in inputs]
        results = [fast(*inputs, *others), *inputs]
        results += [tensor.clone() for tensor in results]  # They are copied at once, and not only after later calls.
        expect(p.ops.current_device() == 0, "the call changed the current device")
        with devabs.device_guard(device):
            kept.append((results, 2 * [fn(*copies, *(devabs.current_stream() for _ in others)), *copies]))
    for call, (got, wanted) in enumerate(kept, 1):
        expect(all(map(torch.equal, got, wanted)), f"call {call} differs from eager")
    if "capture" in p.ops.capabilities and options.get("replay") is not False:
        stats = fast.stats()
        expect(stats.replays >= _CALLS - 2, f"it was not replayed: {'; '.join(stats.fallbacks)}")
    return fast


def _branches() -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """The longer branch is the faster, so it waits. Memory that the other has used must not hold its result."""
    late = late_op()
    return lambda x, y: ((x @ y).relu() @ x).sign() @ y @ late(-late(x + 1)) + y


@rule("set_stream record_event wait_event", needs="compile streams", control=without_generated_waits)
def compiled_branches_agree_with_eager(p: Probe) -> None:
    """A function that the compiler spreads over streams gives eager's result, and restores the current stream."""
    before = p.ops.current_stream(0)
    agrees(p, _branches(), streams=3, replay=False)
    expect(p.ops.current_stream(0) == before, "the call changed the current stream")
    report = devabs.explain(_branches(), fresh(p), fresh(p), device=p.ops.name, streams=3, replay=False)
    expect(report.streams > 1, f"it ran on one stream: {'; '.join(report.fallbacks)}")


@rule("capture replay", needs="compile capture", control="each_replay_runs_the_work")
def replayed_branches_agree_with_eager(p: Probe) -> None:
    """A replayed function gives eager's result on each call, in memory that later calls leave alone."""
    agrees(p, _branches(), streams=3)


@rule(
    "bind_graph last_kernel",
    needs="compile capture resizing",
    control="each_replay_runs_the_work",
)
def one_graph_serves_many_sizes(p: Probe) -> None:
    """Replays at other sizes than the capture's give eager's results, also when several are in flight."""
    weight = torch.nn.Parameter(fresh(p), requires_grad=False)

    def fn(x: torch.Tensor) -> torch.Tensor:
        return (x @ weight).relu() + x.sum(0)

    fast = devabs.compile(fn, device=p.ops.name, fullgraph=True, dynamic=True)
    inputs = [torch.randint(-4, 5, (rows, 8)).float().to(p.place()) for rows in (300, 3, 299, 17, 3, 299, 17)]
    fast(inputs[0])
    captures = fast.stats().captures
    p.produce(p.ops.current_stream(0), p.cell())
    for x, got in zip(inputs, list(map(fast, inputs))):
        expect(torch.equal(got, fn(x)), f"the call with {len(x)} rows differs from eager")
    stats = fast.stats()
    is_resized = stats.captures == captures and stats.replays >= len(inputs)
    expect(is_resized, f"the first call's graphs did not serve the rest: {'; '.join(stats.fallbacks)}")


@rule("set_stream record_event wait_event", needs="compile", control="compiled_branches_agree_with_eager")
def the_users_streams_agree_with_eager(p: Probe) -> None:
    """A function that forks to a stream of its own, writes an input there and joins it gives eager's result."""
    late = late_op()

    def forked(x: torch.Tensor, y: torch.Tensor, side: devabs.Stream) -> torch.Tensor:
        main = devabs.current_stream()
        first = late(x @ y)
        side.wait_stream(main)
        with devabs.stream(side):
            y.copy_(late(first))
        second = x @ x
        main.wait_stream(side)
        return second @ y

    for replay in ("auto", False):
        agrees(p, forked, devabs.Stream(p.ops.name), replay=replay)


@rule("device_guard", needs="compile two_devices")
def a_function_runs_on_the_second_device(p: Probe) -> None:
    """A function compiled for another device runs there, and restores the current one."""
    agrees(p, _branches(), index=1, streams=3)


@rule("set_stream record_event wait_event", needs="compile", control="compiled_branches_agree_with_eager")
def compiled_gradients_agree_with_eager(p: Probe) -> None:
    """A backward that the compiler spreads over streams gives eager's gradients."""
    fn = _branches()
    fast = devabs.compile(fn, device=p.ops.name, streams=3, fullgraph=True)
    for call in range(1, _CALLS + 1):
        inputs = [fresh(p).requires_grad_(), fresh(p).requires_grad_()]
        got, want = (torch.autograd.grad(run(*inputs).sum(), inputs) for run in (fast, fn))
        expect(all(map(torch.equal, got, want)), f"call {call} differs from eager")


@rule("set_stream record_event wait_event", needs="compile", control="compiled_branches_agree_with_eager")
def eagers_kernels_run_on_streams(p: Probe) -> None:
    """With no compiler for the device, its own eager kernels are spread over streams, and replayed if it captures."""
    agrees(p, _branches(), streams=3, backend="aot_eager")


@rule("compile_subgraph", needs="compile subgraphs")
def subgraphs_agree_with_eager(p: Probe) -> None:
    """Compiled subgraphs give eager's results, leave their inputs as they are, and keep no result's memory."""
    agrees(p, lambda x, y: torch.cat([(x @ y).relu().T, x.add_(y) * 2, y[1:] - 1]), streams=3)


@rule("runs_eagerly", needs="eager_operators")
def the_operators_that_run_eagerly_are_settled(p: Probe) -> None:
    """The answer is True or False for any name, the same each time, and False for an operator that it cannot know."""
    for name in ("aten::mm", "aten::sort", "aten::nonzero"):
        first, again = p.ops.runs_eagerly(name), p.ops.runs_eagerly(name)
        expect(type(first) is bool and first == again, f"for {name} it gave {first!r}, and then {again!r}")
    expect(p.ops.runs_eagerly("devabs::conformance_late") is False, "it claims every operator")
