"""Times one step of a decoder on a static cache, beside the time that reading its weights takes."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import decoders
import levers
import torch

import devabs
from devabs.bench import workloads
from devabs.bench.contenders import COMPILE, DEVABS, EAGER, REDUCE_OVERHEAD, Config
from devabs.bench.measure import WARM_CALLS, Measurement

TUNED, NO_PRODUCERS = "reduce-overhead, tuned", "no producers"


class Decoder:
    """A step that takes the first of some tokens for each sequence. When its cache is full, it starts again."""

    def __init__(self, run: Any, model: Any, prompt: torch.Tensor) -> None:
        from transformers import StaticCache

        self._run, self._model, self._prompt = run, model, prompt
        self._cache = StaticCache(model.config, max_cache_len=decoders.CACHE)
        self.restart()

    def restart(self) -> None:
        self._cache.reset()
        self._model(input_ids=self._prompt, past_key_values=self._cache, use_cache=True, logits_to_keep=1)
        self._room = decoders.CACHE - decoders.PROMPT

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        if not self._room:
            self.restart()
        self._room -= 1
        return self._run(input_ids=tokens[0], past_key_values=self._cache, use_cache=True).logits


class Decoding(Measurement):
    seen, unseen = decoders.DECODERS, decoders.UNSEEN
    takes_paths = is_explained = False

    def _workload(self, name: str, config: Config) -> workloads.Workload:
        place = config.device.torch_device
        return decoders.build(name, place, config.dtype), (torch.randint(1000, (64, config.batch, 1), device=place),)

    def _contenders(self) -> Iterator[tuple[str, Any]]:
        model, options = self._model, self._config.inductor_options()
        self._compiled[DEVABS] = devabs.compile(model, device=self._config.device, options=options)
        yield EAGER, model
        yield DEVABS, self._compiled[DEVABS]
        if not self._inputs[0].is_cuda:
            yield COMPILE, torch.compile(model, options=options)
            return
        plugin = devabs.register(levers.Declines("with heads"), wraps=self._config.device.type)
        yield NO_PRODUCERS, devabs.compile(model, device=self._config.device, options=options)
        devabs.unregister(plugin)
        yield REDUCE_OVERHEAD, torch.compile(model, options=(graphed := {**options, "triton.cudagraphs": True}))
        yield TUNED, torch.compile(model, options={**graphed, "coordinate_descent_tuning": True})

    def prepare(self, report: Callable[[str], None]) -> None:
        torch.set_grad_enabled(False)
        prompt, made = torch.randint(1000, (self._config.batch, decoders.PROMPT)).to(self._inputs[0]), []
        for name, run in self._contenders():
            report(f"compiling: {name}")
            made.append(step := Decoder(run, self._model, prompt))
            self._steps[name], start = step, time.perf_counter()
            for _ in range(WARM_CALLS):
                step(*workloads.fresh(self._inputs))
            devabs.synchronize(self._config.device)
            self.result["contenders"][name] = {"compile_s": time.perf_counter() - start, "peak_reserved_mib": None}
        report("checking")
        for step in made:
            step.restart()
        self._check_against_eager()

    def time(self) -> None:
        super().time()
        if self._inputs[0].is_cuda:
            weights = *self._model.parameters(), *self._model.buffers()
            self.result["reading_us"] = sum(each.nbytes for each in weights) / _bytes_per_us()


class Reading(Decoding):
    """Times devabs alone, beside the eager step that it is checked against."""

    def _contenders(self) -> Iterator[tuple[str, Any]]:
        return itertools.islice(super()._contenders(), 2)


def _bytes_per_us() -> float:
    """The better of a sum over 2 GiB and a copy of half, which reads and writes as much."""
    data, times = torch.randn(2, 1 << 28, device="cuda"), []
    for work in [lambda: data.sum(), lambda: data[0].copy_(data[1])] * 5:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()  # so that the device is not waiting for the host
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return float(data.nbytes / min(times))
