"""Times whole training steps: a forward under autocast, a backward, clipping and fused AdamW."""

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import devabs
from devabs.bench import workloads
from devabs.bench.contenders import BY_HAND, COMPILE, DEVABS, EAGER, REDUCE_OVERHEAD, Config, by_hand
from devabs.bench.measure import ERROR_LIMIT, WARM_CALLS, Measurement, settled_memory

WHOLE_STEP, ON_THE_MODEL = "reduce-overhead on the step", "devabs on the model"


class Training(Measurement):
    """Each contender trains a copy of the model, whose weights are float32."""

    is_explained = False

    def _workload(self, name: str, config: Config) -> workloads.Workload:
        self._models: dict[str, nn.Module] = {}
        made = workloads.made(name, {**self.seen, **self.unseen})
        return workloads.for_training(made, config.device.torch_device, config.batch)

    def _step(self, run: Any, **options: Any) -> Any:
        optimizer = torch.optim.AdamW(run.parameters(), 1e-4, fused=True, **options)
        kind, dtype = self._inputs[0].device.type, self._config.dtype

        def step(*inputs: torch.Tensor) -> torch.Tensor:
            optimizer.zero_grad()
            with torch.autocast(kind, dtype, dtype != torch.float32):
                loss = (run(*inputs).float() - 1).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(run.parameters(), 1.0)
            optimizer.step()
            return loss.detach()

        return step

    def _contenders(self) -> Iterator[tuple[str, Callable[[nn.Module], Any]]]:
        options = self._config.inductor_options()
        graphed = {**options, "triton.cudagraphs": True}

        def ours(name: str, subject: Any) -> Any:
            self._compiled[name] = devabs.compile(subject, device=self._config.device, options=options)
            return self._compiled[name]

        def marked(step: Any) -> Any:
            """Once any step has been marked, reduce-overhead no longer tells them apart by itself."""
            return lambda *inputs: (torch.compiler.cudagraph_mark_step_begin(), step(*inputs))[1]

        def captured(model: nn.Module) -> Any:
            return by_hand(self._step(torch.compile(model, options=options), capturable=True), self._inputs)

        yield EAGER, self._step
        yield DEVABS, lambda model: ours(DEVABS, self._step(model))
        yield ON_THE_MODEL, lambda model: self._step(ours(ON_THE_MODEL, model))
        if not self._inputs[0].is_cuda:
            yield COMPILE, lambda model: self._step(torch.compile(model, options=options))
            return
        yield REDUCE_OVERHEAD, lambda model: marked(self._step(torch.compile(model, options=graphed)))
        yield WHOLE_STEP, lambda model: marked(torch.compile(self._step(model), options=graphed))
        # This goes last, because building reduce-overhead frees the workspaces of earlier such graphs.
        yield BY_HAND, captured

    def prepare(self, report: Callable[[str], None]) -> None:
        place, on_gpu = self._inputs[0].device, self._inputs[0].is_cuda
        for name, build in self._contenders():
            report(f"compiling: {name}")
            before, start = settled_memory() if on_gpu else 0, time.perf_counter()
            self._models[name] = model = copy.deepcopy(self._model).to(place)
            try:
                step = build(model)
                for _ in range(WARM_CALLS + 1):
                    step(*workloads.fresh(self._inputs))
            except RuntimeError as error:
                if name not in (WHOLE_STEP, BY_HAND):  # Not every model allows those.
                    raise
                self.result.setdefault("left_out", {})[name] = str(error).strip().partition("\n")[0]
                continue
            self._steps[name] = step
            devabs.synchronize(self._config.device)
            self.result["contenders"][name] = {
                "compile_s": time.perf_counter() - start,
                "peak_reserved_mib": (torch.cuda.max_memory_reserved() - before) / 2**20 if on_gpu else None,
            }
        report("checking")
        self._check_against_eager()

    def _gradients(self, name: str, inputs: workloads.Inputs) -> torch.Tensor:
        """Return the gradients of one step from the first weights."""
        model = self._models[name]
        model.load_state_dict(self._model.state_dict())
        self._steps[name](*inputs)
        return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])

    def _check_against_eager(self) -> None:
        """A model whose gradients differ between two of eager's own runs, as with dropout, gets no verdict."""
        other, inputs = (workloads.fresh(self._inputs) for _ in range(2))
        stale, again, want = (self._gradients(EAGER, each) for each in (other, inputs, inputs))
        typical = (want - stale).norm()
        is_repeatable = (want - again).norm() < typical * ERROR_LIMIT / 5
        for name, figures in self.result["contenders"].items():
            error = ((self._gradients(name, inputs) - want).norm() / typical).item()
            verdict = (error, error < ERROR_LIMIT) if is_repeatable else (None, None)
            figures["error"], figures["correct"] = verdict
