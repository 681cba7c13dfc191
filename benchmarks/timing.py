"""Timers that the scripts here share."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]


def interleaved(calls: Mapping[str, Call], timer: Callable[[Call], float], rounds: int) -> dict[str, float]:
    """The median of each call's time, with the calls taking turns in a shuffled order."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            samples[name].append(timer(calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def end_to_end(call: Call) -> float:
    """Microseconds from the Python call to the end of the synchronize."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def on_device(call: Call) -> float:
    """Microseconds between two events around the call. The device is kept busy until the host has issued it all."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(10_000_000)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000
