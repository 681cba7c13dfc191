"""The Dynamo backend."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as attention

from devabs.compat.settings import attention_order, settle_attention_order
from devabs.compat.versions import warn_of_trial, why_untested
from devabs.execution.call import current_call
from devabs.execution.options import Options
from devabs.frontend.dynamo import backward, bytecode, consumed_loss, data_parallel, scaler, training
from devabs.frontend.fx import cutting, data_writes, facts, float_factors, host_results, host_scalars, own_attention
from devabs.frontend.fx.segments import segment
from devabs.frontend.guards import freezing, reads
from devabs.frontend.guards.conditions import guard
from devabs.frontend.inductor.options import Kind, settings_of
from devabs.jit.autograd.backward import records_grad
from devabs.jit.entry import entry, keeping_versions
from devabs.jit.graph import GraphRunner, PlannedForEachSize
from devabs.jit.segment import Segment
from devabs.jit.settings import Settings
from devabs.jit.state_lookup import StateLookup
from devabs.jit.step import Run, Steps, is_training
from devabs.jit.traces import lookup
from devabs.jit.user_streams.runner import StreamRunner
from devabs.runtime.device import backend_running, chosen_backend

# What the max-autotune modes set. With any other setting, the user has chosen more closely.
_AUTOTUNING = {"max_autotune", "coordinate_descent_tuning", "triton.cudagraphs"}
_SETTLED = 3  # A size that so many calls had, before any other came, is the usual one.

if not why_untested():  # Compiling then reports that.
    bytecode.install(entry)
    lookup.install()


@dataclasses.dataclass(eq=False)
class Backend:
    """Holds only what changes the kernels, so that compiled functions with the same code share Dynamo's cache."""

    inductor: Mapping[str, Any] | None  # None asks for eager's kernels.
    options: Options | None = None  # These are for graphs that have no compiled function of ours around them.
    traces_ranks: bool = False
    plans_each_size: bool = False
    stores_traces: bool = False

    __name__ = "devabs"
    traces_devabs_streams = traces_training = True

    def __call__(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        warn_of_trial()
        reads.note_graph(module)
        if self.traces_ranks:
            data_parallel.check_averaged()
        freezing.guard_folded_weights(module)
        data_writes.drop_idle_assignments(module)
        float_factors.as_multiplications(module)
        if self.inductor is not None and not records_grad(inputs):  # Only then does a replay take the number.
            for condition in host_scalars.pass_by_value(module, inputs):
                guard(condition)
        uncounted = (
            [] if cutting.has_markers(module) else data_writes.write_inputs_directly(module, consumed_loss.is_consumed)
        )
        settings = settings_of(module, self.inductor or {})
        if (is_step := is_training(module)) and (
            cutting.has_native_streams(module) or cutting.needs_cutting(module, inputs)
        ):
            has_streams = cutting.has_native_streams(module) or cutting.has_markers(module)
            cause = "a stream operation" if has_streams else "a write to part of a tensor, as_strided or another device"
            training.restart_without(f"its graph would be cut, at {cause}")
        scaler.check_updated()
        backward.check_grads(module)
        if is_step:
            training.check_steps(module)
        if is_step or records_grad(inputs):
            if any(isinstance(value, torch.SymInt) for value in inputs):
                reads.depend_on(reads.Call(_has_settled))
            training.spare_fixed_sizes(module, _has_settled())
        compiled = host_results.apart(module, inputs, functools.partial(self._with_steps, is_step=is_step))
        if settings:  # They are read now, since torch sets its order of attention kernels on first use.
            guard("___torch_backends.read() == ___then", ___torch_backends=settings, ___then=settings.read())
            places = {value.device for value in inputs if isinstance(value, torch.Tensor) and not value.is_cpu}
            for place in places if any("attention" in each for each in settings.patterns) else ():
                reads.depend_on(reads.Call(settle_attention_order, (place, attention_order())))
        return keeping_versions(compiled, uncounted) if uncounted else compiled

    def _with_steps(self, module: torch.fx.GraphModule, inputs: list[Any], is_step: bool) -> Run:
        steps = Steps(module, inputs)
        compiled = self._compiled(steps.module, steps.inputs, StateLookup(self.options), is_step)
        return steps.around(compiled)

    def _compiled(self, module: torch.fx.GraphModule, inputs: list[Any], states: StateLookup, is_step: bool) -> Run:
        if cutting.has_native_streams(module):
            return _in_eager(module, states, "torch traced its streams itself, because DDP split the graph")
        if cutting.needs_cutting(module, inputs):
            return self._streamed(module, inputs, states)
        options = self.inductor
        if (
            options
            and options.get("max_autotune")
            and options.keys() <= _AUTOTUNING
            and self._replays_own_kernels(inputs)
        ):
            options = {"max_autotune_pointwise": True}  # Own kernels cannot take the place of Inductor's templates.
        attends = options is not None and own_attention.has_candidates(module) and self._replays_own_kernels(inputs)
        runner = functools.partial(PlannedForEachSize if self.plans_each_size else GraphRunner, states=states)
        return Segment(
            module, inputs, options, states, "step" if is_step else self._kind(module, inputs), runner, attends
        ).entry

    def _kind(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Kind | None:
        if not defers_index_checks(inputs):
            return None
        graph = module.graph
        given = (tensor for node in graph.find_nodes(op="placeholder") for tensor in facts.tensors_of(node))
        has_cache = not cutting.partly_written(module).isdisjoint(map(facts.buffer_of, given))
        if not (has_cache and graph.find_nodes(op="call_function", target=attention)):
            return "pure"
        varies = any(isinstance(value, torch.SymInt) for value in inputs) and not self.plans_each_size
        return "decoder" if not (varies or records_grad(inputs)) and self._replays_own_kernels(inputs) else None

    def _replays_own_kernels(self, inputs: list[Any]) -> bool:
        """A graph that asks is compiled again for a function whose options give the other answer."""
        kinds = {value.device.type for value in inputs if isinstance(value, torch.Tensor)}
        ask = functools.partial(_replays_own_kernels, min(kinds - {"cpu"}, default="cpu"), self.options)
        guard("___replays_own_kernels() == ___did", ___replays_own_kernels=ask, ___did=ask())
        return ask()

    def _streamed(self, module: torch.fx.GraphModule, inputs: list[Any], states: StateLookup) -> StreamRunner:
        compile_segment = functools.partial(Segment, options=self.inductor, states=states)
        reads.refuse("its graph is cut, at a stream operation, a write to part of a tensor or another device")
        return StreamRunner(
            segment(module, inputs, compile_segment, functools.partial(self._streamed, states=states)), states
        )


def defers_index_checks(inputs: list[Any]) -> bool:
    """Say whether to check indices after the graph. Options play no part: functions that differ in them share kernels.

    On a device that replays, an inference graph can then be speculated. On the CPU, a check that fails inside
    a kernel of several threads would end the process.
    """
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    if len({t.device for t in tensors}) != 1:
        return False
    ops = backend_running(tensors[0].device.type, chosen_backend.get())
    return ops is not None and (tensors[0].is_cpu or ("capture" in ops.capabilities and not records_grad(tensors)))


def _has_settled() -> bool:
    return not (state := current_call.get().state) or state.status.calls >= _SETTLED


def _replays_own_kernels(device_type: str, options: Options | None) -> bool:
    options = options or (state.options if (state := current_call.get().state) else Options())
    ops = backend_running(device_type, chosen_backend.get())
    return bool(options.replay and options.own_kernels and ops and {"capture", "own_kernels"} <= ops.capabilities)


def _in_eager(module: torch.fx.GraphModule, states: StateLookup, reason: str) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        states.for_forward()[0].status.fall_back("eager", reason)
        return module(*args)

    return run


_shared: list[tuple[object, Backend]] = []


def backend_for(settings: Settings) -> Backend:
    """Code that was compiled with fewer guards must not serve a function that asked for all."""
    ranks, each_size = settings.options.capture_collectives, settings.plans_each_size
    stores = not ranks and settings.inductor is not None and settings.dynamo.get("dynamic_shapes") is None
    key = settings.inductor, settings.dynamo.get("guard_filter_fn"), ranks, each_size, stores
    backend = next((backend for known, backend in _shared if known == key), None)
    if backend is None:
        _shared.append((key, backend := Backend(settings.inductor, None, ranks, each_size, stores)))
    return backend
