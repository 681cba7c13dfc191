"""What each function and method of the stream API does in a trace, in devabs's spelling and in torch's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import SymNodeVariable, TensorVariable
from torch._dynamo.variables.base import VariableTracker

from devabs.errors import DevabsError, DeviceError, UsageError
from devabs.frontend.dynamo.variables import (
    ContextVariable,
    DeviceVariable,
    ObjectVariable,
    Tracing,
    constant,
    graph_break,
    is_library,
)
from devabs.frontend.fx import markers
from devabs.overrides import registry
from devabs.runtime import device as devices
from devabs.runtime import streams
from devabs.runtime.device import Device

Handler = Callable[..., VariableTracker]


def _checked(handler: Handler) -> Handler:
    """Bad input is a graph break that carries its error: eager raises it again, and fullgraph passes it on."""

    @functools.wraps(handler)
    def run(tx: Any, *args: Any, **kwargs: Any) -> VariableTracker:
        args, kwargs = tuple(map(_realized, args)), {name: _realized(value) for name, value in kwargs.items()}
        try:
            inspect.signature(handler).bind(tx, *args, **kwargs)
        except TypeError as error:
            graph_break(f"Bad arguments for a stream operation: {error}")
        try:
            return handler(tx, *args, **kwargs)
        except DevabsError as error:
            graph_break(str(error), error)

    return run


def _realized(value: Any) -> Any:
    return value.realize() if isinstance(value, VariableTracker) else value


def _value(variable: Any) -> Any:
    if variable is None or isinstance(variable, str):
        return variable
    if not variable.is_python_constant():
        graph_break("A device, and the arguments of a stream or an event, must be constants.")
    return variable.as_python_constant()


def _is_none(variable: Any) -> bool:
    return variable is None or (variable.is_python_constant() and variable.as_python_constant() is None)


def _stream(variable: Any) -> ObjectVariable:
    if not (isinstance(variable, ObjectVariable) and variable.device):
        raise UsageError(f"Expected a stream but got {variable.python_type_name()}. Make one with devabs.Stream().")
    return variable


def _event(variable: Any) -> ObjectVariable:
    if not isinstance(variable, ObjectVariable) or variable.device:
        raise UsageError(f"Expected an event but got {variable.python_type_name()}. Make one with devabs.Event().")
    return variable


def _device(tx: Any, backend: str | None, device: Any = None) -> Device:
    """Resolve a device argument. ``backend`` is set for torch's spelling, where the function names the backend."""
    state, value = Tracing.of(tx), _value(device)
    if value is None or isinstance(value, int):
        value = f"{backend or state.default_backend()}{'' if value is None else f':{value}'}"
    ops, index = devices.parse(value)
    if backend not in (None, ops.name):
        raise DeviceError(f"Expected a {backend} device, but got {value}.")
    return devices.name_of(ops, state.index(ops.name) if index is None else index)


def _native_backend(value: Any) -> str | None:
    """Return the backend that one of torch's functions, classes or objects belongs to."""
    owners = value.__mro__ if inspect.isclass(value) else [value]
    modules = [parts for owner in owners if (parts := str(getattr(owner, "__module__", "")).split("."))[0] == "torch"]
    named = registry.backend_of(modules[0][1]) if modules and modules[0][1:] not in ([], ["accelerator"]) else None
    ops = named or registry.first_available()
    return ops.name if "native" in ops.capabilities else None


def _on(tx: Any, event: ObjectVariable, stream: Any) -> ObjectVariable | Device:
    if not _is_none(stream):
        return _stream(stream)
    return _device(tx, None if isinstance(event.value, streams.Event) else _native_backend(type(event.value)))


def _emit(tx: Any, operation: str, *operands: Any) -> VariableTracker:
    Tracing.of(tx).emit(operation, *operands)
    return constant(None)


def _ask(tx: Any, operation: str, kind: str, *operands: Any) -> VariableTracker:
    """Trace an answer that only the device has. Like ``Tensor.item``, it breaks the graph unless that is forbidden."""
    if not (tx.one_graph or torch._dynamo.config.capture_scalar_outputs):
        graph_break(f"{operation} gives a value that is only known at run time.")
    proxy, shapes = Tracing.of(tx).emit(operation, *operands), tx.output.shape_env
    with shapes.ignore_fresh_unbacked_symbols():
        value = shapes.create_unbacked_symbool() if kind == "bool" else shapes.create_unbacked_symfloat()
    proxy.node.meta["example_value"] = value
    return SymNodeVariable(proxy, value)


def _make(tx: Any, cls: type, backend: str | None, /, *args: Any, **kwargs: Any) -> VariableTracker:
    if cls not in markers.classes:
        markers.classes.append(cls)
    values, named = tuple(map(_value, args)), tuple((name, _value(value)) for name, value in kwargs.items())
    spelled = functools.partial(torch.utils._pytree.tree_map_only, (torch.device, Device), str)
    arguments = (markers.classes.index(cls), str(_device(tx, backend)), spelled(values), spelled(named))
    return Tracing.of(tx).made_ahead(markers.construct, *arguments)


# Methods


def _wait_event(tx: Any, self: ObjectVariable, event: Any) -> VariableTracker:
    return _emit(tx, "wait", _event(event), self)


def _wait_stream(tx: Any, self: ObjectVariable, stream: Any) -> VariableTracker:
    streams.check_same_backend(streams.as_stream(self.value), streams.as_stream(_stream(stream).value))
    return _emit(tx, "wait_stream", self, stream)


def _record_event(tx: Any, self: ObjectVariable, event: Any = None) -> VariableTracker:
    if _is_none(event):
        assert self.device
        native = not isinstance(self.value, streams.Stream) and registry.get_backend(self.device.type).native_types()
        event = _make(tx, native[1] if native else streams.Event, self.device.type)
    _emit(tx, "record", _event(event), self)
    return event


def _elapsed_time(tx: Any, self: ObjectVariable, end_event: Any) -> VariableTracker:
    streams.check_timing(self.value, _event(end_event).value)
    return _ask(tx, "elapsed_time", "float", self, end_event)


_METHODS: dict[tuple[bool, str], Handler] = {
    (True, "wait_event"): _wait_event,
    (True, "wait_stream"): _wait_stream,
    (True, "record_event"): _record_event,
    (True, "synchronize"): lambda tx, self: _emit(tx, "synchronize_stream", self),
    (True, "query"): lambda tx, self: _ask(tx, "query_stream", "bool", self),
    (True, "__enter__"): lambda tx, self: ContextVariable(self, None, gives_stream=True).enter(tx),
    (True, "__exit__"): lambda tx, self, *exception: ContextVariable(self, None).exit(tx),
    (False, "record"): lambda tx, self, stream=None: _emit(tx, "record", self, _on(tx, self, stream)),
    (False, "wait"): lambda tx, self, stream=None: _emit(tx, "wait", self, _on(tx, self, stream)),
    (False, "synchronize"): lambda tx, self: _emit(tx, "synchronize_event", self),
    (False, "query"): lambda tx, self: _ask(tx, "query_event", "bool", self),
    (False, "elapsed_time"): _elapsed_time,
}
ObjectVariable.methods.update({key: _checked(method) for key, method in _METHODS.items()})


# Functions. After tx, each takes the backend that its spelling names, if it names one.


def _current_stream(tx: Any, backend: str | None, device: Any = None) -> VariableTracker:
    return Tracing.of(tx).current_stream(_device(tx, backend, device))


def _default_stream(tx: Any, backend: str | None, device: Any = None) -> VariableTracker:
    return Tracing.of(tx).ambient(markers.default, _device(tx, backend, device))


def _set_stream(tx: Any, backend: str | None, stream: Any) -> VariableTracker:
    if not _is_none(stream):
        state, device = Tracing.of(tx), _stream(stream).device
        assert device
        state.emit("set_stream", stream)
        state.make_current(device.type, device)
        state.streams[device] = stream
    return constant(None)


def _set_device(tx: Any, backend: str | None, device: Any) -> VariableTracker:
    state, target = Tracing.of(tx), _device(tx, backend, device)
    state.emit("set_device", target)
    state.make_current(target.type, target)
    return constant(None)


def _stream_context(tx: Any, backend: str | None, stream: Any) -> VariableTracker:
    return ContextVariable(None if _is_none(stream) else _stream(stream), None)


def _device_guard(tx: Any, backend: str | None, device: Any) -> VariableTracker:
    does_nothing = backend is not None and isinstance(index := _value(device), int) and index < 0
    return ContextVariable(None, None if does_nothing else _device(tx, backend, device))


def _record_stream(tx: Any, backend: str | None, tensor: Any, stream: Any) -> VariableTracker:
    example = tensor.proxy.node.meta["example_value"] if isinstance(tensor, TensorVariable) else tensor
    streams.check_on_device(example, streams.as_stream(_stream(stream).value))
    return _emit(tx, "record_stream", tensor, stream)


record_stream = _checked(_record_stream)


def _synchronize(tx: Any, backend: str | None, device: Any = None) -> Any:
    return _emit(tx, "synchronize_device", _device(tx, backend, device))


_BY_NAME: dict[str, Handler] = {
    "current_stream": _current_stream,
    "default_stream": _default_stream,
    "set_stream": _set_stream,
    "stream": _stream_context,
    "StreamContext": _stream_context,
    "set_device": _set_device,
    "set_device_index": _set_device,
    "device": _device_guard,
    "device_index": _device_guard,
    "synchronize": _synchronize,
}
_OURS: dict[int, Handler] = {
    **{id(vars(home)[name]): h for name, h in _BY_NAME.items() for home in (devices, streams) if name in vars(home)},
    id(streams.record_stream): _record_stream,
    id(devices.device_guard): _device_guard,
    id(devices.current_device): lambda tx, backend: DeviceVariable(_device(tx, backend)),
}


def handler_for(target: Any) -> Handler | None:
    """Return how to trace a call of ``target``, if it is part of the stream API."""
    if id(target) in _OURS:
        return _with(_OURS[id(target)], None)
    if inspect.isclass(target) and issubclass(target, streams.Stream | streams.Event):
        return _with(_make, target, None)
    if inspect.isclass(target) and issubclass(target, torch.Stream | torch.Event):
        return _with(_make, target, _native_backend(target))
    name = getattr(target, "__name__", None) if inspect.isclass(target) or inspect.isroutine(target) else None
    if name in _BY_NAME and target is not torch.device and (backend := _native_backend(target)):
        if any(getattr(home, name, None) is target for home in (getattr(torch, backend), torch.accelerator)):
            return _with(_BY_NAME[name], backend)
    return _base_method(target, name) if any(name == key[1] for key in _METHODS) else None


def _with(handler: Handler, *leading: Any) -> Handler:
    return lambda tx, *args, **kwargs: _checked(handler)(tx, *leading, *args, **kwargs)


def _base_method(target: Any, name: Any) -> Handler | None:
    """Trace a method of a library class that is reached through ``super()`` or the class itself."""
    owner = getattr(inspect.getmodule(target), target.__qualname__.partition(".")[0], None)
    kinds = streams.Stream | streams.Event | torch.Stream | torch.Event
    if not (inspect.isclass(owner) and issubclass(owner, kinds) and is_library(owner)):
        return None
    return ObjectVariable.methods.get((issubclass(owner, streams.Stream | torch.Stream), name))
