"""Seconds for the first three calls in a new process: with an empty cache, then again with what that left.

``python benchmarks/compile_time.py [--jobs N] [--keep FOLDER] [workload ...]``. The workload ``switches`` holds devabs
with 50 stream switches against devabs without them. ``generate`` makes requests of three lengths, and ``step`` takes
three whole training steps. Each pair runs at the same time, so both see the same load.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import decoders
import models
import torch
from torch import nn

import devabs

OTHERS = "generate", "step", "switches"  # These are not models, and stay out of the geomean.


class Switching(nn.Module):
    """25 blocks, each with one of its two branches on a side stream, if it is given one."""

    def __init__(self, side: devabs.Stream | None) -> None:
        super().__init__()
        self.side = side
        branches = (
            nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)) for _ in range(50)
        )
        self.branches = nn.ModuleList(branches)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for first, second in zip(self.branches[::2], self.branches[1::2]):
            if self.side is None:
                x = first(x) + second(x)
                continue
            self.side.wait_stream(devabs.current_stream())
            with devabs.stream(self.side):
                y = first(x)
            z = second(x)
            devabs.current_stream().wait_stream(self.side)
            x = y + z
        return x


def first_requests(ours: bool, backend: str, place: torch.device) -> float:
    """Transformers compiles the step itself when it is given a static cache."""
    model = decoders.build("smollm2", place, torch.bfloat16)
    start = time.perf_counter()
    fast = devabs.compile(model, backend=backend) if ours else model
    static = {} if ours else {"cache_implementation": "static", "max_cache_len": 256}
    for length in (20, 33, 27):
        prompt = torch.randint(3, 1000, (1, length), device=place)
        fast.generate(prompt, min_new_tokens=8, max_new_tokens=8, pad_token_id=0, **static).tolist()
    return time.perf_counter() - start


def first_steps(ours: bool, backend: str, place: torch.device) -> float:
    model, inputs = models.build("bert", place, torch.float32)
    optimizer = torch.optim.AdamW(model.train().requires_grad_().parameters())

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        (loss := model(*inputs).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    start = time.perf_counter()
    fast = devabs.compile(step, backend=backend) if ours else torch.compile(step)
    for _ in range(3):
        fast().item()
    return time.perf_counter() - start


def first_calls(name: str, ours: bool, backend: str) -> float:
    place = devabs.current_device().torch_device
    if name in ("generate", "step"):
        return (first_requests if name == "generate" else first_steps)(ours, backend, place)
    torch.set_grad_enabled(False)
    if name == "switches":
        model, inputs = Switching(devabs.Stream() if ours else None).to(place), (torch.randn(8, 256, device=place),)
    else:
        model, inputs = models.build(name, place, torch.float32 if place.type == "cpu" else torch.bfloat16)
    start = time.perf_counter()
    fast = devabs.compile(model, backend=backend) if ours or name == "switches" else torch.compile(model)
    for _ in range(3):
        fast(*inputs)
    devabs.synchronize()
    return time.perf_counter() - start


def in_new_process(name: str, ours: bool, backend: str, folder: Path) -> float:
    cache = folder / f"{name}-{'devabs' if ours else 'baseline'}"
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(cache), "XDG_CACHE_HOME": str(cache)}
    environment["TRITON_CACHE_DIR"] = str(cache / "triton" / "0")
    command = [sys.executable, __file__, name, f"--only={'devabs' if ours else 'baseline'}", f"--backend={backend}"]
    return float(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*models.WORKLOADS, *OTHERS])
    parser.add_argument("--jobs", type=int, default=1, help="pairs to run at once")
    parser.add_argument("--backend", default="inductor", help="devabs's: aot_eager is the second tier")
    parser.add_argument("--keep", type=Path, help="leave the caches in this new folder")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(first_calls(options.names[0], options.only == "devabs", options.backend))
        return
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        folder = options.keep or Path(scratch)

        def pair(name: str) -> list[float]:
            with ThreadPoolExecutor(2) as both:
                return list(both.map(lambda ours: in_new_process(name, ours, options.backend, folder), (False, True)))

        for start in ("cold", "warm"):
            print(f"{start}: seconds for torch.compile and for devabs, and their ratio")
            ratios = {}
            for name, (theirs, ours) in zip(options.names, pool.map(pair, options.names)):
                ratios[name] = ours / theirs
                print(f"{name:14}{theirs:7.1f}{ours:7.1f}{ratios[name]:7.2f}", flush=True)
            if of_models := [ratio for name, ratio in ratios.items() if name not in OTHERS]:
                print(f"{'geomean':28}{statistics.geometric_mean(of_models):7.2f}")


if __name__ == "__main__":
    main()
