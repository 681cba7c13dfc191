"""Host and device memory over 100,000 calls at 10,000 sizes, and the mean time of a call.

Run it as ``python benchmarks/memory_soak.py [device]``. It reads the host's memory from Linux's /proc.
"""

import random
import resource
import sys
import time
from pathlib import Path

import torch

import devabs


def main(device: str | None = None) -> None:
    devabs.set_device(device)
    place, pick = devabs.current_device().torch_device, random.Random(0)
    weight = torch.nn.Parameter(torch.randn(64, 64, device=place), requires_grad=False)
    fast = devabs.compile(lambda x: (x @ weight).relu() + x @ weight.T, dynamic=True)
    print("calls  captures  replays  held MiB  device MiB  host MiB  µs")
    start = time.perf_counter()
    for call in range(1, 100_001):
        fast(torch.ones(pick.randrange(2, 10_002), 64, device=place))
        if call % 10_000 == 0:
            stats, reserved = fast.stats(), torch.cuda.memory_reserved() if place.type == "cuda" else 0
            host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
            each, start = (time.perf_counter() - start) * 100, time.perf_counter()
            sizes = stats.bytes_held >> 20, reserved >> 20, host >> 20
            print(call, stats.captures, stats.replays, *sizes, round(each), sep="  ")


if __name__ == "__main__":
    main(*sys.argv[1:])
