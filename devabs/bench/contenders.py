"""The ways of running a model that the benchmark compares."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

import devabs
from devabs.bench.workloads import Inputs

Step = Callable[..., list[torch.Tensor]]

EAGER, COMPILE, REDUCE_OVERHEAD = "eager", "torch.compile", "reduce-overhead"
BY_HAND, ONE_STREAM, DEVABS = "by hand", "devabs streams=1", "devabs"


def as_step(run: Any, model: torch.nn.Module, train: bool) -> Step:
    """One timed step: a forward that returns its output, or a forward and backward that return the gradients."""
    if not train:
        return lambda *inputs: [run(*inputs)]
    parameters = list(model.parameters())
    weights: list[torch.Tensor] = []

    def step(*inputs: torch.Tensor) -> list[torch.Tensor]:
        for parameter in parameters:
            parameter.grad = None
        output = run(*inputs)
        if not weights:  # fixed and random, since the plain sum of a normalised output has no gradient
            generator = torch.Generator().manual_seed(0)
            weights.append(torch.randn(output.shape, generator=generator).to(output))
        output.backward(weights[0])
        return [parameter.grad for parameter in parameters if parameter.grad is not None]

    return step


def contenders(
    model: torch.nn.Module, inputs: Inputs, device: str, train: bool
) -> Iterator[tuple[str, Callable[[], Step], Any]]:
    """Yield each contender's name, what builds it, and its devabs function if it is one, in the order to build."""
    has_graphs = inputs[0].is_cuda
    compiled = as_step(torch.compile(model), model, train)
    yield EAGER, lambda: as_step(model, model, train), None
    yield COMPILE, lambda: compiled, None
    if has_graphs:
        yield REDUCE_OVERHEAD, lambda: as_step(torch.compile(model, mode="reduce-overhead"), model, train), None
    one, auto = devabs.compile(model, device=device, streams=1), devabs.compile(model, device=device)
    yield ONE_STREAM, lambda: as_step(one, model, train), one
    yield DEVABS, lambda: as_step(auto, model, train), auto
    if has_graphs:  # last, because building reduce-overhead frees the workspaces of earlier hand-made graphs
        yield BY_HAND, lambda: _by_hand(compiled, inputs), None


def _by_hand(step: Step, inputs: Inputs) -> Step:
    """Inductor's kernels in a one-stream graph, with inputs copied in, no guards and no copy of the outputs."""
    static, graph, stream = [x.clone() for x in inputs], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*static)
    with torch.cuda.graph(graph, stream=stream):
        outputs = step(*static)

    def replay(*given: torch.Tensor) -> list[torch.Tensor]:
        for buffer, x in zip(static, given):
            buffer.copy_(x)
        graph.replay()
        return outputs

    return replay
