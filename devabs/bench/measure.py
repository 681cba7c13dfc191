"""Builds, checks and times one workload."""

import gc
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_leaves

import devabs
from devabs.bench import workloads
from devabs.bench.contenders import DEVABS, EAGER, LOADED, ONE_STREAM, Config, Contender, Step, contenders
from devabs.bench.samples import SAMPLES
from devabs.bench.workloads import Catalogue

WARM_CALLS = 4
# A turn has so many calls. The first finds the host's caches emptied by another contender, and is also reported apart.
TURN = 8
# An output's distance from eager's, over the distance between eager's outputs for two inputs. A stale one scores 1.
ERROR_LIMIT = 0.5
_TIME_A_LOAD = """
import sys, time, torch
start = time.perf_counter()
import devabs
devabs.load(*sys.argv[1:])
devabs.synchronize(sys.argv[2])
print(time.perf_counter() - start)
"""


def _flat(tensors: Any) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten().float() for tensor in tree_leaves(tensors) if torch.is_tensor(tensor)])


class Measurement:
    """``prepare`` may run beside other workloads' processes. ``time`` must have the machine to itself."""

    seen: ClassVar[Catalogue] = SAMPLES
    unseen: ClassVar[Catalogue] = {}  # devabs was not fitted to these, so they are reported apart.
    takes_paths = is_explained = True

    def __init__(self, name: str, config: Config, scratch: Path) -> None:
        self._config, self._export = config, scratch / "model.devabs"
        self._model, self._inputs = self._workload(name, config)
        self._steps: dict[str, Step] = {}
        self._compiled: dict[str, Any] = {}
        self.result: dict[str, Any] = {"workload": name, "unseen": name in self.unseen, "contenders": {}}

    def _workload(self, name: str, config: Config) -> workloads.Workload:
        made = workloads.made(name, {**self.seen, **self.unseen})
        return workloads.for_inference(made, config.device.torch_device, config.dtype, config.batch)

    def _further(self, ours: Callable[..., Contender]) -> Iterable[Contender]:
        return ()

    def _contenders(self) -> Iterable[Any]:
        return contenders(self._model, self._inputs, self._config, self._export, self._further)

    def prepare(self, report: Callable[[str], None]) -> None:
        config, on_gpu = self._config, self._inputs[0].is_cuda
        torch.set_grad_enabled(False)
        weights = settled_memory() if on_gpu else 0
        for name, build, compiled in self._contenders():
            report(f"compiling: {name}")
            before, start = settled_memory() if on_gpu else 0, time.perf_counter()
            self._steps[name] = step = build()
            for _ in range(WARM_CALLS):
                step(*workloads.fresh(self._inputs))
            devabs.synchronize(config.device)
            self.result["contenders"][name] = {
                "compile_s": time.perf_counter() - start,
                "peak_reserved_mib": (weights + torch.cuda.max_memory_reserved() - before) / 2**20 if on_gpu else None,
            }
            if compiled is not None:
                self._compiled[name] = compiled
        report("checking")
        self._check_against_eager()
        if ONE_STREAM in self._steps:
            self.result["identical"] = self._compared_with(ONE_STREAM)
        if config.export:
            self.result["identical_loaded"] = self._compared_with(LOADED)

    def _check_against_eager(self) -> None:
        errors: dict[str, list[float]] = {name: [] for name in self._steps}
        moves, previous = list[float](), None
        for _ in range(min(20, self._config.rounds) + 3):  # Each gets the same calls, since a step may have state.
            inputs = workloads.fresh(self._inputs)
            found = {name: _flat(step(*inputs)) for name, step in self._steps.items()}
            for name, result in found.items():
                errors[name].append((result - found[EAGER]).norm().item())
            moves += [] if previous is None else [(found[EAGER] - previous).norm().item()]
            previous = found[EAGER]
        typical = statistics.fmean(move**2 for move in moves) ** 0.5
        for name, distances in errors.items():
            error = torch.tensor(distances).max().item() / typical if typical else float("inf")
            self.result["contenders"][name].update(error=error, correct=error < ERROR_LIMIT)

    def _compared_with(self, other: str) -> dict[str, int]:
        different = 0
        for _ in range(self._config.identical):
            inputs = workloads.fresh(self._inputs)
            different += not torch.equal(_flat(self._steps[DEVABS](*inputs)), _flat(self._steps[other](*inputs)))
        return {"calls": self._config.identical, "different": different}

    def time(self) -> None:
        """Time whole calls, to the end of the synchronize. Contenders take turns of a few calls on new inputs."""
        names, device = list(self._steps), self._config.device
        wait = torch.cuda.synchronize if self._inputs[0].is_cuda else lambda: devabs.synchronize(device)
        samples: dict[str, list[float]] = {name: [] for name in names}
        streamed: dict[str, list[float]] = {name: [] for name in names}
        order = random.Random(0)
        for number in range(self._config.rounds):
            turn = [workloads.fresh(self._inputs) for _ in range(TURN)]
            # The order is shuffled, so that none always follows a slow one.
            for name in order.sample(names, len(names)):
                step = self._steps[name]
                for inputs in turn:
                    wait()
                    start = time.perf_counter()
                    step(*inputs)
                    wait()
                    samples[name].append((time.perf_counter() - start) * 1e6)
                if not number % 4:
                    start = time.perf_counter()
                    for inputs in turn * 2:
                        step(*inputs)
                    wait()
                    streamed[name].append((time.perf_counter() - start) * 1e6 / (2 * TURN))
        for name, times in samples.items():
            low, median, high = statistics.quantiles(times, n=4)
            self.result["contenders"][name].update(
                median_us=median,
                quartiles_us=[low, high],
                cold_us=statistics.median(times[::TURN]),
                back_to_back_us=statistics.median(streamed[name]),
            )
        for name, compiled in self._compiled.items():
            stats = devabs.stats(compiled)
            self.result["contenders"][name].update(
                replays=stats.replays,
                captures=stats.captures,
                right_guesses=stats.right_guesses,
                fallbacks=list(map(str, stats.fallbacks)),
            )
        if self._config.export:
            line = [sys.executable, "-c", _TIME_A_LOAD, str(self._export), str(device)]
            seconds = statistics.median(float(subprocess.check_output(line)) for _ in range(3))
            self.result.update(load_s=seconds, export_mib=self._export.stat().st_size / 2**20)
        if self.is_explained:
            options = self._config.inductor_options()
            report = devabs.explain(self._model, *self._inputs, device=device, options=options)
            self.result.update(launches=report.launches, streams=report.streams, critical_path_us=report.critical_path)


def settled_memory() -> int:
    """Return reserved memory with nothing cached, so that each contender pays for its own workspaces."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved()
