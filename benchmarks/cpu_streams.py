"""On the CPU, branches side by side without the GIL, against OpenMP alone.

python benchmarks/cpu_streams.py [workload ...]
"""

import contextlib
import functools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import models
import torch
from timing import interleaved

import devabs

CORES = len(os.sched_getaffinity(0))
PLANS = {"OpenMP alone": (1, CORES), "2 streams that share the cores": (2, max(1, CORES // 2))}


@functools.cache
def compiled(name: str, streams: int, threads: int) -> Callable[[], object]:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model, inputs = models.build(name, torch.device("cpu"), torch.float32)
    fast = devabs.compile(model, device="cpu", streams=streams, wrapper="cpp")
    torch.testing.assert_close(fast(*inputs), want := model(*inputs), rtol=0, atol=1e-3 * want.abs().max().item())
    assert "python wrapper" not in str(fast.stats().fallbacks), fast.stats()
    return functools.partial(fast, *inputs)


def turn(name: str, streams: int, threads: int) -> float:
    call, times = compiled(name, streams, threads), []
    for _ in range(8):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e3)
    time.sleep(0.05)  # until OpenMP's threads have stopped spinning
    return statistics.median(times)


if __name__ == "__main__":
    spawn, ratios = multiprocessing.get_context("spawn"), []
    for name in sys.argv[1:] or models.WORKLOADS:
        with contextlib.ExitStack() as stack:  # a process for each, since a thread keeps its first OpenMP setting
            pools = {plan: stack.enter_context(ProcessPoolExecutor(1, spawn)) for plan in PLANS}
            turns = {plan: functools.partial(pools[plan].submit, turn, name, *PLANS[plan]) for plan in PLANS}
            for warming in [start() for start in turns.values()]:
                warming.result()
            alone, shared = interleaved(turns, lambda start: start().result(), 9).values()
        ratios.append(alone / shared)
        print(f"{name}: {alone:.2f} ms with OpenMP alone, {shared:.2f} ms on 2 streams, {ratios[-1]:.2f}x", flush=True)
    print(f"geomean {statistics.geometric_mean(ratios):.2f}x on {CORES} cores")
