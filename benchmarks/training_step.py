"""A whole training step on CUDA: devabs, reduce-overhead on the model, and the step captured by hand.

Run it as ``python benchmarks/training_step.py [model ...]``. Each model has a process. They are timed in turn.
"""

import copy
import functools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import devabs
from devabs.bench import workloads
from devabs.bench.measure import settled_memory

WARM, ROUNDS, TURN = 5, 25, 8


def policy() -> workloads.Workload:
    layers = nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 16)
    return nn.Sequential(*layers), (torch.randn(256, 64),)


def gpt2() -> workloads.Workload:
    import transformers

    drops = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    config = transformers.GPT2Config(n_layer=4, n_embd=256, n_head=4, vocab_size=1024, use_cache=False, **drops)
    model = workloads.Pick(transformers.GPT2LMHeadModel(config), ["input_ids"], "logits")
    return model, (torch.randint(1024, (8, 128)),)


def resnet18() -> workloads.Workload:
    import torchvision

    return torchvision.models.resnet18(num_classes=10), (torch.randn(64, 3, 32, 32),)


MODELS = {"policy": policy, "gpt2": gpt2, "resnet18": resnet18} | {n: workloads.WORKLOADS[n] for n in ("moe", "ranker")}


def step_of(model: Any, **options: bool) -> Callable[..., torch.Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, **options)

    def step(*inputs: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = (model(*inputs).float() - 1).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


def by_hand(model: nn.Module, inputs: workloads.Inputs) -> Callable[..., torch.Tensor]:
    step, static = step_of(torch.compile(model), capturable=True), [x.clone() for x in inputs]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*static)
    with torch.cuda.graph(graph, stream=stream):
        loss = step(*static)

    def replay(*given: torch.Tensor, held: object = step) -> torch.Tensor:
        for buffer, x in zip(static, given):
            buffer.copy_(x)
        graph.replay()
        return loss

    return replay


def measure(name: str, turn: Any, ready: Any) -> None:
    try:
        model, inputs = MODELS[name]()
        inputs = tuple(x.cuda() for x in inputs)
        builders: dict[str, Callable[[Any], Any]] = {
            "eager": step_of,
            "devabs": lambda model: devabs.compile(step_of(model)),
            "reduce-overhead": lambda model: step_of(torch.compile(model, mode="reduce-overhead")),
            "by hand": functools.partial(by_hand, inputs=inputs),
        }
        steps, notes = {}, {}
        for contender, build in builders.items():
            before, start = settled_memory(), time.perf_counter()
            steps[contender] = build(copy.deepcopy(model).cuda())
            losses = [steps[contender](*inputs).item() for _ in range(WARM)]
            notes[contender] = f"{time.perf_counter() - start:.0f} s to warm, loss {losses[0]:.4f} to {losses[-1]:.4f}"
            notes[contender] += f", {(torch.cuda.max_memory_reserved() - before) >> 20} MiB"
    finally:
        ready.wait()
    times: dict[str, list[float]] = {contender: [] for contender in steps}
    with turn:
        for contender in list(steps) * ROUNDS:
            for _ in range(TURN):
                torch.cuda.synchronize()
                start = time.perf_counter()
                steps[contender](*inputs)
                torch.cuda.synchronize()
                times[contender].append((time.perf_counter() - start) * 1e6)
        for contender, found in times.items():
            print(f"{name}, {contender}: {statistics.median(found):.0f} µs; {notes[contender]}")
        print(devabs.stats(steps["devabs"]), flush=True)


def main(*names: str) -> None:
    context, names = multiprocessing.get_context("spawn"), names or tuple(MODELS)
    shared = context.Lock(), context.Barrier(len(names))
    processes = [context.Process(target=measure, args=(name, *shared)) for name in names]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
