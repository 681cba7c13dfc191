"""What ``devabs.compile`` returns for a function."""

from __future__ import annotations

import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from devabs.compat.tensors import count_function_modes, pop_function_modes, push_function_modes
from devabs.errors import DeviceError
from devabs.execution import finding
from devabs.execution.call import Call, current_call
from devabs.execution.state import FunctionState
from devabs.frontend.dynamo import convert
from devabs.jit import steady
from devabs.jit.backend import backend_for
from devabs.jit.blocks import module_called_by, new_state
from devabs.jit.ranks import Settling
from devabs.jit.route import Route
from devabs.jit.settings import Settings
from devabs.jit.watcher import Watcher, introduce
from devabs.report.fallbacks import ALL_IN_EAGER, EXPECTED, Fallback
from devabs.report.stats import Stats
from devabs.runtime import device as devices
from devabs.runtime.opaque import never_a_frame

# Dynamo reports a break once, to whoever compiles first. Later functions of the same code hear it from here.
_breaks: weakref.WeakKeyDictionary[Any, dict[Fallback, None]] = weakref.WeakKeyDictionary()
_states: weakref.WeakSet[FunctionState] = weakref.WeakSet()


def reset() -> None:
    """Dynamo has dropped its code, so no call can reach a graph that was captured."""
    convert.given_up.clear()
    for notes in list(_breaks.values()):
        notes.clear()
    for state in list(_states):
        state.release()


class CompiledFunction:
    def __init__(self, fn: Callable[..., Any], settings: Settings) -> None:
        if not isinstance(fn, torch.nn.Module):
            functools.update_wrapper(self, fn, updated=())
        self._fn, self._settings = fn, settings
        self._device = None if settings.device is None else devices.parse(settings.device)
        # This says where the first input last was, and for which device.
        self._accepted: tuple[torch.device, int] | None = None
        # torch.compiler.disable reads these.
        self._torchdynamo_orig_callable, self._torchdynamo_wrapper_id = fn, id(self)
        module = module_called_by(fn)
        self._state = state = new_state(fn, module, settings)
        _states.add(state)
        self._notes = notes = _breaks.setdefault(_code_of(fn if module is None else module), {})
        introduce(state.status, fn if module is None else module)
        watcher = Watcher(state.status, settings.fullgraph, notes)
        self._run = convert.optimize(fn, module, backend_for(settings), settings.dynamo, watcher)
        if settings.options.capture_collectives:
            self._run = Settling(fn, self._run, state)
        self._route = Route(self._run)
        self._enter: steady.Enter = CompiledFunction._call  # The native function takes over once calls have settled.
        if settings.options.speculate:
            steady.start_building()
        # Dynamo's wrappers can outlive this object, in cycles and in its caches.
        weakref.finalize(self, state.abandon).atexit = False

    @never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._fn(*args, **kwargs)
        return self._enter(self, args, kwargs)

    @never_a_frame
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state, device = self._state, self._device
        call, status, speculator = Call(state), state.status, state.speculator
        backend_token = call_token = None
        modes = count_function_modes() and pop_function_modes()  # They are to see the program alone.
        try:
            if speculates := state.options.speculate:  # This goes first of all, since the device is idle until then.
                speculator.begin(call, args, kwargs, device[0] if device else devices.chosen_backend.get(), False)
                call.frame = id(sys._getframe())
            if not status.calls:
                for note in list(self._notes):
                    status.fall_back(note.kind, note.reason, note.advice)
            if device is not None:
                ops, index = device
                callers = ops.current_device()
                index = callers if index is None else index
                first = args[0] if args else next(iter(kwargs.values()), None)
                where = first.device if isinstance(first, torch.Tensor) else None
                if where is None or self._accepted != (where, index):
                    self._check_devices(ops, index, args, kwargs)
                    self._accepted = (where, index) if where and _is_on(where, ops, index) else None
                if index != callers:  # A guard would cost more than all of this.
                    ops.set_device(index)
                backend_token = devices.chosen_backend.set(ops)
            call_token, runs, replays = current_call.set(call), status.runs, status.replays
            if speculates and not call.launched:
                speculator.begin(call, args, kwargs, devices.chosen_backend.get(), True)
            prediction: Any = not modes and call.launched and call.launched.prediction
            if modes:
                push_function_modes(modes)
            direct = prediction and prediction.code and self._route.to(prediction.code, args, kwargs)
            result = (direct or self._run)(*args, **kwargs)
        finally:
            if modes:
                push_function_modes(modes)
            if call_token:
                current_call.reset(call_token)
            confirmed = speculator.end(call)
            if backend_token:
                devices.chosen_backend.reset(backend_token)
                if ops.current_device() != callers:
                    ops.set_device(callers)
        if confirmed and direct and prediction.planned(device and device[1]):
            self._enter = steady.native_call() or self._enter
        self._count(confirmed, runs, replays)
        return result

    def _count(self, confirmed: bool, runs: int, replays: int) -> None:
        """Count a call, at whose start the counters had these values."""
        status = self._state.status
        if outer := current_call.get().state:  # That function's call did not run in eager, then.
            outer.status.runs += 1
        if confirmed:
            status.calls += 1
            return
        if status.runs == runs:
            if switch := convert.why_switched_off():
                status.note("eager", switch, EXPECTED)
            else:
                status.fall_back(ALL_IN_EAGER.kind, ALL_IN_EAGER.reason, ALL_IN_EAGER.advice)
        status.count_call(runs, replays)

    def _check_devices(self, ops: Any, index: int, args: Any, kwargs: Any) -> None:
        """Functions may mix devices, but one with no tensor on its own was given the wrong ones."""
        groups: dict[str, Iterable[Any]] = {"inputs": tree_leaves((args, kwargs))}
        if isinstance(self._fn, torch.nn.Module) and not self._state.status.calls:
            groups["weights"] = itertools.chain(self._fn.parameters(), self._fn.buffers())
        kind = ops.info.torch_device
        for what, values in groups.items():
            tensors = [value for value in values if isinstance(value, torch.Tensor)]
            if any(_is_on(t.device, ops, index) for t in tensors):
                continue
            if stray := [t for t in tensors if t.device.type != "cpu" or (t.dim() and not t.is_pinned())]:
                target = kind if kind == "cpu" else f"{kind}:{index}"
                raise DeviceError(
                    f"This function is compiled for {ops.name}:{index}, but its {what} are on {stray[0].device}. "
                    f"Move them with .to({target!r}), or compile with device=None to follow the inputs."
                )

    def stats(self) -> Stats:
        return finding.stats(self)

    def freeze(self) -> None:
        finding.freeze(self)

    def release(self) -> None:
        finding.release(self)

    def __reduce__(self) -> Any:
        module = getattr(self, "__module__", None)
        name = getattr(self, "__qualname__", "")
        decorated = functools.reduce(
            lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(module or "")
        )
        return name if decorated is self else (type(self), (self._fn, self._settings))


class CompiledMethod(CompiledFunction):
    """Binds as its function would. Others must not: torch 2.11 cannot trace an attribute that has ``__get__``."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def compiled_function(fn: Callable[..., Any], settings: Settings) -> CompiledFunction:
    binds = hasattr(type(fn), "__get__") and not isinstance(fn, types.MethodType) and module_called_by(fn) is None
    return (CompiledMethod if binds else CompiledFunction)(fn, settings)


def _is_on(where: torch.device, ops: Any, index: int) -> bool:
    return where.type == ops.info.torch_device and where.index in (None, index)


def _code_of(fn: Any) -> Any:
    target = getattr(fn, "__func__", fn)
    is_generic = isinstance(fn, torch.nn.Module) and type(fn).__module__.startswith("torch.")
    if isinstance(target, types.FunctionType):
        return target
    return fn if is_generic else type(fn) if isinstance(fn, torch.nn.Module) else _Unshared()


class _Unshared:
    """The key for a callable whose code cannot be named."""
