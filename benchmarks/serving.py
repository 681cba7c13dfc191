"""Times one model on requests whose sizes vary."""

import collections
import random
import statistics
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from services import SERVICES, UNSEEN, Sizes
from torch import nn

import devabs
from devabs.bench.contenders import DEVABS, EAGER, REDUCE_OVERHEAD, Config
from devabs.bench.measure import ERROR_LIMIT, TURN, WARM_CALLS, settled_memory

BUCKETS, FIXED, LARGEST = "reduce-overhead, padded", "devabs at one size", "devabs at the largest"
LEAD = 12  # requests that come before any is timed
_BUCKET = 32  # tokens


class _Alone(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs)


def _alone(model: nn.Module, number: int) -> nn.Module:
    """With code of its own, since Dynamo remembers by code what it has compiled, and which sizes have varied."""
    forward = types.FunctionType(_Alone.forward.__code__.replace(co_name=f"forward{number}"), globals())
    return type(f"Alone{number}", (_Alone,), {"forward": forward})(model)


def _padded(run: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def step(*inputs: torch.Tensor) -> torch.Tensor:
        batch, length = inputs[0].shape
        more = 0, -length % _BUCKET, 0, (1 << (batch - 1).bit_length()) - batch
        return run(*(nn.functional.pad(x, more) for x in inputs))[:batch, :length]

    return step


class Serving:
    """It is used as a ``Measurement`` is."""

    seen, unseen, takes_paths = SERVICES, UNSEEN, False

    def __init__(self, name: str, config: Config, scratch: Path) -> None:
        torch.manual_seed(0)
        self._service, self._config, place = (SERVICES | UNSEEN)[name], config, config.device.torch_device
        model: Any = self._service.build().eval().to(place, config.dtype)
        self._model, self._on_gpu = model.to(memory_format=torch.channels_last), place.type == "cuda"
        self._requests = self._service.requests(LEAD + TURN * config.rounds)
        ranked = sorted(self._requests, key=lambda sizes: sizes[0] * sizes[1])
        self._fixed = {FIXED: ranked[len(ranked) // 2], LARGEST: ranked[-1]}
        self._inputs = {sizes: self._service.inputs(sizes, place, config.dtype) for sizes in self._requests}
        self._steps: dict[str, Any] = {}
        self.result: dict[str, Any] = {"workload": name, "contenders": {}, "sizes": len(self._inputs)}

    def prepare(self, report: Callable[[str], None]) -> None:
        torch.set_grad_enabled(False)
        steps, models = self._steps, (_alone(self._model, number) for number in range(5))
        steps[EAGER] = self._model
        if self._on_gpu:
            steps[REDUCE_OVERHEAD] = torch.compile(next(models), mode="reduce-overhead")
            if self._service.is_text:
                steps[BUCKETS] = _padded(torch.compile(next(models), mode="reduce-overhead"))
        steps |= {name: devabs.compile(next(models), device=self._config.device) for name in (DEVABS, FIXED, LARGEST)}
        for name, step in steps.items():
            report(f"compiling: {name}")
            before, start = self._reserved(), time.perf_counter()
            for sizes in [self._fixed[name]] * WARM_CALLS if name in self._fixed else self._requests[:LEAD]:
                step(*self._inputs[sizes])
            self._wait()
            figures = {"compile_s": time.perf_counter() - start, "reserved_mib": self._reserved() - before}
            self.result["contenders"][name] = figures

    def _reserved(self) -> float:
        return settled_memory() / 2**20 if self._on_gpu else 0

    def _wait(self) -> None:
        torch.cuda.synchronize() if self._on_gpu else devabs.synchronize(self._config.device)

    def _time(self, name: str, sizes: Sizes) -> float:
        step, inputs = self._steps[name], self._inputs[self._fixed.get(name, sizes)]
        self._wait()
        start = time.perf_counter()
        step(*inputs)
        self._wait()
        return (time.perf_counter() - start) * 1e6

    def time(self) -> None:
        """Each serves the requests twice, and then a third time in turns, which is the steady state."""
        requests, figures = self._requests[LEAD:], self.result["contenders"]
        for name in [name for name in self._steps if name not in self._fixed]:
            seen, before, new = collections.Counter(self._requests[:LEAD]), self._reserved(), []
            for sizes in requests:
                new += [self._time(name, sizes)][: seen[sizes] <= 1]
                seen[sizes] += 1
            for sizes in requests * (name != EAGER):
                self._time(name, sizes)
            figures[name].update(
                new=_summary(new), reserved_mib=figures[name]["reserved_mib"] + self._reserved() - before
            )
        samples, order = collections.defaultdict[str, list[float]](list), random.Random(0)
        for start in range(0, len(requests), TURN):
            for name in order.sample(list(self._steps), len(self._steps)):
                samples[name] += [self._time(name, sizes) for sizes in requests[start : start + TURN]]
        for name, step in self._steps.items():
            figures[name].update(steady=_summary(samples[name]), error=self._error(name))
            figures[name]["correct"] = figures[name]["error"] < ERROR_LIMIT
            if name.startswith(DEVABS):
                stats = devabs.stats(step)
                counts = {key: getattr(stats, key) for key in ("calls", "captures", "replays", "right_guesses")}
                figures[name].update(counts, held_mib=stats.bytes_held / 2**20, fallbacks=list(stats.fallbacks))

    def _error(self, name: str) -> float:
        """The worst distance from eager's output, over the typical one between eager's outputs for two inputs."""
        torch.manual_seed(1)
        errors, moves, place = [], [], self._config.device.torch_device
        for sizes in self._requests[:: len(self._requests) // 8]:
            given = (self._service.inputs(self._fixed.get(name, sizes), place, self._config.dtype) for _ in range(2))
            inputs, other = given
            got, want = self._steps[name](*inputs).float(), self._model(*inputs).float()
            errors.append((got - want).square().mean())
            moves.append((self._model(*other) - want).square().mean())
        return (torch.stack(errors).max() / torch.stack(moves).mean()).sqrt().item()


def _summary(times: list[float]) -> dict[str, float]:
    rank = -(-99 * len(times) // 100) - 1
    return {"mean_us": statistics.fmean(times), "median_us": statistics.median(times), "p99_us": sorted(times)[rank]}
