"""The ways of running a model that the benchmark compares."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import devabs
from devabs.bench.workloads import Inputs
from devabs.runtime.device import Device

Step = Callable[..., Any]
Contender = tuple[str, Callable[[], Step], Any]  # Its name, what builds it, and its devabs function if it is one.
Further = Callable[[Callable[..., Contender]], Iterable[Contender]]

EAGER, COMPILE, REDUCE_OVERHEAD = "eager", "torch.compile", "reduce-overhead"
BY_HAND, ONE_STREAM, DEVABS = "by hand", "devabs streams=1", "devabs"
NO_REPLAY, LOADED, AOT_INDUCTOR = "devabs replay=False", "devabs loaded", "AOTInductor"


@dataclass(frozen=True)
class Config:
    device: Device
    dtype: torch.dtype
    rounds: int
    identical: int
    batch: int
    autotune: bool
    export: bool = False

    def inductor_options(self) -> dict[str, Any]:
        return {"max_autotune": True} if self.autotune else {}


def contenders(
    model: torch.nn.Module, inputs: Inputs, config: Config, export: Path, further: Further
) -> Iterator[Contender]:
    """Yield them in the order to build. ``further`` is given what makes one from a name and devabs's options."""
    has_graphs, options = inputs[0].is_cuda, config.inductor_options()

    def stock(**more: bool) -> Step:
        return torch.compile(model, options={**options, **more})

    def ours(name: str, **more: Any) -> Contender:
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
    yield from further(ours)
    # Last, because building reduce-overhead frees the workspaces of earlier hand-made graphs.
    if has_graphs:
        yield BY_HAND, lambda: by_hand(stock(), inputs), None


def _aot_inductor(model: torch.nn.Module, inputs: Inputs, options: dict[str, bool], beside: Path) -> Any:
    program, path = torch.export.export(model, inputs), str(beside.with_suffix(".pt2"))
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=dict(options))
    return torch._inductor.aoti_load_package(path)


def by_hand(step: Step, inputs: Inputs) -> Step:
    """Return Inductor's kernels in a one-stream graph, with inputs copied in, no guards and no copy of the outputs."""
    static, graph, stream = [x.clone() for x in inputs], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*static)
    torch._C._cuda_clearCublasWorkspaces()  # Its own then land in its pool, where reduce-overhead cannot free them.
    with torch.cuda.graph(graph, stream=stream):
        outputs = step(*static)

    def replay(*given: torch.Tensor, held: Step = step) -> Any:
        for buffer, x in zip(static, given):
            buffer.copy_(x)
        graph.replay()
        return outputs

    return replay
