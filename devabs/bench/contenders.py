"""The ways of running a model that the benchmark compares."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import devabs
from devabs.bench.workloads import Inputs
from devabs.runtime.device import Device

Step = Callable[..., Any]

EAGER, COMPILE, REDUCE_OVERHEAD = "eager", "torch.compile", "reduce-overhead"
BY_HAND, ONE_STREAM, DEVABS = "by hand", "devabs streams=1", "devabs"
NO_REPLAY, LOADED, AOT_INDUCTOR = "devabs replay=False", "devabs loaded", "AOTInductor"


@dataclass(frozen=True)
class Config:
    device: Device
    dtype: torch.dtype
    rounds: int
    identical: int
    train: bool
    batch: int
    autotune: bool
    levers: bool
    export: bool = False
    serve: bool = False
    decode: bool = False

    def inductor_options(self) -> dict[str, Any]:
        return {"max_autotune": True} if self.autotune else {}


def contenders(
    model: torch.nn.Module, inputs: Inputs, config: Config, export: Path
) -> Iterator[tuple[str, Callable[[], Step], Any]]:
    """Yield each contender's name, what builds it, and its devabs function if it is one, in the order to build."""
    has_graphs, options = inputs[0].is_cuda, config.inductor_options()

    def stock(**more: bool) -> Step:
        return torch.compile(model, options={**options, **more})

    def ours(name: str, **more: Any) -> tuple[str, Callable[[], Step], Any]:
        fast = devabs.compile(model, device=config.device, options=options, **more)
        return name, lambda: fast, fast

    yield EAGER, lambda: model, None
    yield COMPILE, stock, None
    if has_graphs:
        yield REDUCE_OVERHEAD, lambda: stock(**{"triton.cudagraphs": True}), None
        yield ours(NO_REPLAY, replay=False)
    yield ours(ONE_STREAM, streams=1)
    yield ours(DEVABS)
    if config.export:
        devabs.export(model, inputs, export, device=config.device, options=options)
        loaded = devabs.load(export, config.device)
        yield LOADED, lambda: loaded, loaded
        yield AOT_INDUCTOR, lambda: _aot_inductor(model, inputs, options, export), None
    if config.levers:
        yield ours("no speculation", speculate=False)
        yield ours("no own kernels", own_kernels=False)
        for name, wrapper in {
            "no PDL": _NoProgrammaticLaunch,
            "no epilogues": _NoEpilogues,
            "unbound": _Unbound,
        }.items():
            plugin = devabs.register(wrapper, wraps=config.device.type)
            yield ours(name)  # it is warmed and captured before the next is asked for
            devabs.unregister(plugin)
    # Last, because building reduce-overhead frees the workspaces of earlier hand-made graphs.
    if has_graphs:
        yield BY_HAND, lambda: by_hand(stock(), inputs), None


class _NoProgrammaticLaunch:
    @devabs.hookimpl(wrapper=True)
    def start_early(self) -> Generator[None, object, object]:
        yield
        return contextlib.nullcontext()


class _NoEpilogues:
    @devabs.hookimpl(wrapper=True)
    def own_kernel(self, operator: str) -> Generator[None, object, object]:
        kernel = yield
        return None if operator.endswith("with tail") else kernel


class _Unbound:
    @devabs.hookimpl(wrapper=True)
    def bind_replay(self) -> Generator[None, object, object]:
        yield
        return None


def _aot_inductor(model: torch.nn.Module, inputs: Inputs, options: dict[str, bool], beside: Path) -> Any:
    program, path = torch.export.export(model, inputs), str(beside.with_suffix(".pt2"))
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=dict(options))
    return torch._inductor.aoti_load_package(path)


def by_hand(step: Step, inputs: Inputs) -> Step:
    """Inductor's kernels in a one-stream graph, with inputs copied in, no guards and no copy of the outputs."""
    static, graph, stream = [x.clone() for x in inputs], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*static)
    torch._C._cuda_clearCublasWorkspaces()  # so that its own land in its pool, where reduce-overhead cannot free them
    with torch.cuda.graph(graph, stream=stream):
        outputs = step(*static)

    def replay(*given: torch.Tensor, held: Step = step) -> Any:
        for buffer, x in zip(static, given):
            buffer.copy_(x)
        graph.replay()
        return outputs

    return replay
