"""Microseconds of the host for a steady call, beside reduce-overhead: ``host_time.py function step``.

Calls are timed a few at a time, and the device is waited for between those.
"""

import functools
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import models
import services
import torch
import trainees
from timing import Call, interleaved

import devabs

Compile = Callable[[Any], Any]
COMPILERS = {"reduce-overhead": functools.partial(torch.compile, mode="reduce-overhead"), "devabs": devabs.compile}
PLACE, HALF, CALLS = torch.device("cuda"), torch.bfloat16, 32


def function(compile: Compile) -> Call:
    return functools.partial(compile(lambda x: (x * 2).relu() + 1), torch.randn(8, 64, device=PLACE))


def mobilenet(compile: Compile) -> Call:
    model, inputs = models.build("mobilenet_v3", PLACE, HALF)
    return functools.partial(compile(model), *inputs)


def minilm(compile: Compile, lengths: tuple[int, ...] = (64,), by_block: bool = False) -> Call:
    service = services.SERVICES["minilm"]
    model: Any = service.build().to(PLACE, HALF).eval()
    if by_block:
        model.model.encoder.layer = torch.nn.ModuleList(map(compile, model.model.encoder.layer))
    fast = model if by_block else compile(model)
    requests = itertools.cycle([service.inputs((1, length), PLACE, HALF) for length in lengths])
    return lambda: fast(*next(requests))


def step(compile: Compile) -> Call:
    model, (x,) = trainees.TRAINEES["policy"]()
    optimizer = torch.optim.AdamW(model.to(PLACE).parameters(), fused=True)

    def take(x: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    return torch.enable_grad()(functools.partial(compile(take), x.to(PLACE)))


CASES: dict[str, Callable[[Compile], Call]] = {"function": function, "mobilenet": mobilenet, "minilm": minilm}
CASES |= {"lengths": functools.partial(minilm, lengths=(24, 64, 100)), "step": step}
CASES["blocks"] = functools.partial(minilm, by_block=True)


def on_host(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        torch.compiler.cudagraph_mark_step_begin()
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CASES:
        torch.compiler.reset()
        calls = {way: CASES[name](compile) for way, compile in COMPILERS.items()}
        interleaved(calls, on_host, 4)
        print(name, {way: round(each, 1) for way, each in interleaved(calls, on_host, 200).items()}, flush=True)
