"""How Dynamo sees streams, events and their contexts while devabs is its backend."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.exc import raise_observed_exception, unimplemented
from torch._dynamo.source import AttrSource, SyntheticLocalSource
from torch._dynamo.variables import ConstantVariable, GetAttrVariable, UserFunctionVariable, UserMethodVariable
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import GraphArg
from torch._dynamo.variables.ctx_manager import ContextWrappingVariable

from devabs.compat import versions
from devabs.frontend.fx import markers
from devabs.frontend.fx.control_flow import is_control_flow
from devabs.frontend.guards.conditions import guard
from devabs.overrides import get_backend
from devabs.runtime.device import Device, current_device, name_of
from devabs.runtime.streams import Stream, as_stream

constant = ConstantVariable.create

# What a body may do: nothing that outlasts it, since the trace cannot know whether it runs.
_IN_BODIES = {"enter_stream", "enter_device", "exit", "record", "wait", "wait_stream", "record_stream"}
_IN_BODIES |= {"synchronize_stream", "synchronize_event", "synchronize_device"}


def graph_break(explanation: str, error: Exception | None = None) -> NoReturn:
    cause = {"from_exc": error} if error else {}
    unimplemented(gb_type="devabs: stream operation", context="", explanation=explanation, hints=[], **cause)
    raise AssertionError("unreachable")


def _bound(function: Any, receiver: VariableTracker) -> VariableTracker:
    return UserMethodVariable(
        UserFunctionVariable(function) if versions.METHODS_HOLD_A_VARIABLE else function, receiver
    )


def function_of(variable: Any) -> Any:
    """Return the Python function behind the variable of a function or of a bound method."""
    return variable.fn if isinstance(variable, UserFunctionVariable) else variable.get_function()


def device_of(stream: object) -> Device:
    ours = as_stream(stream)
    return name_of(ours._ops, ours._index)


class Tracing:
    """The current device and streams at this point of one trace. What the trace has not set is the caller's."""

    def __init__(self, tx: Any) -> None:
        self.output = tx.output
        self.backend: str | None = None
        self.indices: dict[str, int] = {}
        self.streams: dict[Device, ObjectVariable | None] = {}
        self.contexts: list[tuple[Device, bool, ObjectVariable | None, str | None, int]] = []
        self._at_entry: dict[object, Any] = {}

    @staticmethod
    def of(tx: Any) -> Tracing:
        if "_devabs" not in vars(tx.output):
            tx.output._devabs = Tracing(tx)
        return tx.output._devabs

    def _once(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._at_entry:
            self._at_entry[key] = make()
        return self._at_entry[key]

    def default_backend(self) -> str:
        def at_entry() -> str:
            guard(f"___devabs_device().type == {current_device().type!r}")
            return current_device().type

        return self.backend or self._once("backend", at_entry)

    def index(self, backend: str) -> int:
        def at_entry() -> int:
            ops = get_backend(backend)
            index = ops.current_device()
            if ops.device_count() > 1:
                guard(f"___devabs_index({backend!r}) == {index}")
                self.output.add_cleanup_hook(lambda: ops.set_device(index))
            return index

        return self.indices[backend] if backend in self.indices else self._once(("index", backend), at_entry)

    def make_current(self, backend: str | None, device: Device) -> None:
        self.index(device.type)
        self.backend, self.indices[device.type] = backend, device.index
        # For real, since tracing asks torch which device a bare "cuda" means.
        get_backend(device.type).set_device(device.index)

    def current_stream(self, device: Device) -> ObjectVariable:
        return self.streams.get(device) or self.ambient(markers.current, device)

    def ambient(self, getter: Callable[[str], Stream], device: Device) -> ObjectVariable:
        def at_entry() -> ObjectVariable:
            variable = self.made_ahead(getter, str(device))
            variable.expression = f"___devabs_{getter.__name__}({str(device)!r})"
            return variable

        return self._once((getter, device), at_entry)

    def made_ahead(self, function: Callable[..., Any], *constants: object) -> ObjectVariable:
        """Have bytecode ahead of the graph call a function, and pass its result in."""
        variable = self.output.synthetic_graph_input(function, constants)
        variable.source = None  # Dynamo would otherwise guard on a local that guards cannot see.
        return variable

    def emit(self, operation: str, *operands: Any) -> Any:
        tracer = self.output.current_tracer
        while tracer is not self.output.root_tracer:
            if not is_control_flow(tracer.source_target):
                graph_break("Streams and events cannot be traced inside this higher-order operator's body.")
            if operation not in _IN_BODIES:
                graph_break(f"{operation} cannot be traced inside a branch or a loop. Move it outside.")
            tracer = tracer.parent
        values = [str(o) if isinstance(o, str) else o.proxy for o in operands]
        return self.output.create_proxy("call_function", markers.mark, (operation, *values), {})

    def enter(self, device: Device, stream: ObjectVariable | None) -> None:
        self.emit("enter_stream" if stream else "enter_device", stream or device)
        self.contexts.append((device, bool(stream), self.streams.get(device), self.backend, self.index(device.type)))
        self.make_current(device.type, device)
        if stream:
            self.streams[device] = stream

    def exit(self) -> None:
        if not self.contexts:
            graph_break("This leaves a stream or device context that was entered before the graph began.")
        self.emit("exit")
        device, had_stream, previous, backend, index = self.contexts.pop()
        if had_stream:
            self.streams[device] = previous
        self.make_current(backend, Device(f"{device.type}:{index}"))


class ObjectVariable(VariableTracker):
    """A stream or an event. It is an input of the graph, also when the function makes it: then bytecode ahead of
    the graph does, so that each call has a new and real one."""

    _nonvar_fields = {"value", "origin", "proxy", "expression", "device", *VariableTracker._nonvar_fields}  # noqa: RUF012
    # The methods by name. Filled in by the module that knows what they do.
    methods: dict[tuple[bool, str], Callable[..., VariableTracker]] = {}  # noqa: RUF012

    def __init__(self, tx: Any, value: Any, source: Any) -> None:
        super().__init__(source=source)
        self.value, self.origin = value, source
        self.device = device_of(value) if isinstance(value, Stream | torch.Stream) else None
        # How a guard gets the object. One that the function makes has none, and equals no other.
        self.expression = None if isinstance(source, SyntheticLocalSource) else source.name
        if self.expression:
            facts = ("_ops.name", "_index") if isinstance(value, Stream) else ("device_type", "device_index")
            placed = "".join(f" and {source.name}.{n} == {attrgetter(n)(value)!r}" for n in facts if self.device)
            guard(f"type({source.name}) is ___devabs_type{placed}", ___devabs_type=type(value))
        tracer = tx.output.root_tracer
        self.proxy = tracer.create_graph_input("stream" if self.device else "event", object, 0, source=source)
        self.proxy.node.meta["grapharg"] = GraphArg(source, 0, False, None, False)
        self.proxy.node.meta[markers.SLOT] = markers.Slot(self.device and str(self.device))

    def python_type(self) -> type:
        return type(self.value)

    def reconstruct(self, codegen: Any) -> None:
        codegen(self.origin)

    def var_getattr(self, tx: Any, name: str) -> VariableTracker:
        member = inspect.getattr_static(type(self.value), name, None)
        owner = next((cls for cls in type(self.value).__mro__ if name in vars(cls)), None)
        is_users = owner is not None and not is_library(owner)
        if is_users and inspect.isfunction(member):
            return _bound(member, self)
        if is_users and isinstance(member, property):
            return _bound(member.fget, self).call_function(tx, [], {})
        if (bool(self.device), name) in self.methods or name in ("__eq__", "__ne__"):
            return GetAttrVariable(self, name)
        if name == "__class__":
            return VariableTracker.build(tx, type(self.value))
        if not hasattr(self.value, name):
            raise_observed_exception(AttributeError, tx)
        value = getattr(self.value, name)
        if name in ("device", "device_index") and self.device:
            return DeviceVariable(value) if isinstance(value, Device) else constant(value)
        if owner is None or is_users:
            if self.source is not None:
                return VariableTracker.build(tx, value, AttrSource(self.source, name))
            if ConstantVariable.is_literal(value):
                return constant(value)
        elif isinstance(value, int) and (self.expression or name in ("priority", "enable_timing")):
            if self.expression:
                guard(f"{self.expression}.{name} == {value}")
            return constant(value)
        graph_break(f"The attribute {name!r} of this {type(self.value).__name__} is only known at run time.")

    tp_getattro_impl = var_getattr

    def call_obj_hasattr(self, tx: Any, name: str) -> VariableTracker:
        return constant(hasattr(self.value, name))

    def call_method(self, tx: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> VariableTracker:
        if name in ("__eq__", "__ne__"):
            return self.richcompare_impl(tx, args[0], name)
        method = self.var_getattr(tx, name) if hasattr(self.value, name) and name != "__setattr__" else None
        if isinstance(method, UserMethodVariable):
            return method.call_function(tx, args, kwargs)
        if (bool(self.device), name) not in self.methods:
            graph_break(f"{type(self.value).__name__}.{name} cannot be traced.")
        return self.methods[bool(self.device), name](tx, self, *args, **kwargs)

    def richcompare_impl(self, tx: Any, other: VariableTracker, op: str) -> VariableTracker:
        if op not in ("__eq__", "__ne__"):
            graph_break("Streams and events have no order.")
        return constant(self.compare(other.realize(), "==") == (op == "__eq__"))

    tp_richcompare_impl = richcompare_impl

    def compare(self, other: VariableTracker, operator: str) -> bool:
        """Compare as this call's objects do, and guard on the answer."""
        if other is self or not (isinstance(other, ObjectVariable) and self.expression and other.expression):
            return other is self
        answer = bool(self.value == other.value) if operator == "==" else self.value is other.value
        guard(f"({self.expression} {operator} {other.expression}) == {answer}")
        return answer

    def bool_impl(self, tx: Any) -> VariableTracker:
        return constant(True)

    nb_bool_impl = bool_impl


class DeviceVariable(ConstantVariable):
    """A device's name, with the attributes that ``Device`` adds to a string."""

    def __init__(self, value: str, **kwargs: Any) -> None:
        super().__init__(str(value), **kwargs)

    def var_getattr(self, tx: Any, name: str) -> VariableTracker:
        if name in ("type", "index", "torch_device"):
            return constant(getattr(Device(self.value), name))
        plain = constant(self.value)
        return (getattr(plain, "tp_getattro_impl", None) or plain.var_getattr)(tx, name)

    tp_getattro_impl = var_getattr


def is_library(cls: type) -> bool:
    return cls is object or cls.__module__.partition(".")[0] in ("torch", "devabs") or "_is_devabs_mix" in vars(cls)


class ContextVariable(ContextWrappingVariable):
    """``stream(s)``, ``stream(None)``, ``device_guard(d)``, or a stream in a ``with`` statement."""

    _nonvar_fields = {"device", "gives_stream", *ContextWrappingVariable._nonvar_fields}  # noqa: RUF012

    def __init__(self, stream: ObjectVariable | None, device: Device | None, gives_stream: bool = False) -> None:
        super().__init__(target_values=None)
        self.stream, self.device, self.gives_stream = stream, stream.device if stream else device, gives_stream

    def python_type(self) -> type:
        return markers.guard_again if self.device and not self.stream else markers.stream_again

    def enter(self, tx: Any) -> VariableTracker:
        if self.device:
            Tracing.of(tx).enter(self.device, self.stream)
        return self.stream if self.gives_stream else constant(None)

    def exit(self, tx: Any, *args: Any) -> VariableTracker:
        if self.device:
            # If this is a graph break, the code resumes on what is current now, which set_stream may have changed.
            state = Tracing.of(tx)
            if self.stream:
                self.stream = state.streams.get(self.device)
            else:
                self.device = Device(f"{state.backend}:{state.index(state.default_backend())}")
            state.exit()
        return constant(None)

    def copy(self) -> ContextVariable:
        return ContextVariable(self.stream, self.device)

    def call_function(self, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> VariableTracker:
        return super().call_function(tx, args, kwargs) if args else self

    def var_getattr(self, tx: Any, name: str) -> VariableTracker:
        return GetAttrVariable(self, name)

    tp_getattro_impl = var_getattr

    def call_method(self, tx: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> VariableTracker:
        if name not in ("__enter__", "__exit__"):
            graph_break(f"The method {name} of a stream context cannot be traced.")
        return self.enter(tx) if name == "__enter__" else self.copy().exit(tx)

    def reconstruct_type(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen.load_import_from(markers.__name__, self.python_type().__name__))
        codegen(self.stream or constant(self.device and str(self.device)))
        codegen.extend_output(create_call_function(1, False))
