"""Microseconds of the host for a steady call, beside reduce-overhead: ``host_time.py function step``.

Calls are timed a few at a time, and the device is waited for between those.
"""

import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import models
import services
import torch
import trainees
from timing import Call, end_to_end, interleaved

import devabs
from devabs.bench import run
from devabs.bench.contenders import DEVABS, REDUCE_OVERHEAD, Config
from devabs.jit import steady

Compile = Callable[[Any], Any]
COMPILERS = {REDUCE_OVERHEAD: functools.partial(torch.compile, mode=REDUCE_OVERHEAD), DEVABS: devabs.compile}
IN_PYTHON = "devabs in Python"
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


class Host:
    """devabs runs twice: as it is, and with its native call off."""

    def __init__(self, name: str, config: Config, scratch: Path) -> None:
        self._case, self.result = CASES[name], {"workload": name, "contenders": {}}

    def prepare(self, report: Callable[[str], None]) -> None:
        torch.set_grad_enabled(False)
        self._calls = {way: self._case(compile) for way, compile in COMPILERS.items()}
        interleaved(self._calls, on_host, 4)
        steady.native_call = lambda: None  # The first function has its own by now.
        self._calls[IN_PYTHON] = self._case(devabs.compile)
        interleaved(self._calls, on_host, 4)

    def time(self) -> None:
        host, whole = interleaved(self._calls, on_host, 20), interleaved(self._calls, _whole, 20)
        self.result["contenders"] = {
            way: {"host_us": host[way], "median_us": whole[way], "correct": None} for way in host
        }


def _whole(call: Call) -> float:
    return statistics.median(end_to_end(lambda: (torch.compiler.cudagraph_mark_step_begin(), call())) for _ in range(8))


if __name__ == "__main__":
    config = Config(devabs.current_device(), HALF, 1, 0, 1, False)
    for result in run.run(Host, sys.argv[1:] or list(CASES), config, len(CASES))["workloads"]:
        print(result["workload"], result.get("failed") or result["contenders"])
