"""Keeps a function's counters, histories and messages from ending its graph, or compiling it again on each call.

Dynamo builds in the value of a counter, and the length of a list that is only appended to.
"""

import contextlib
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import (
    ConstantVariable,
    NewGlobalVariable,
    StringFormatVariable,
    SymNodeVariable,
    TupleVariable,
)
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.lazy import LazyVariableTracker

from devabs.frontend.dynamo import late_text, training
from devabs.frontend.dynamo.variables import constant
from devabs.frontend.guards.conditions import guard
from devabs.frontend.guards.hooks import is_ours

_APPENDED, _KIND = "_devabs_appended", "append"  # Dynamo's output has the lists under the first name.
_MESSAGES = re.compile(r"(debug|info|warning|error|critical)(_once)?|log")  # Transformers adds those that end so.


class _Later(VariableTracker):
    """A method that is called after the graph."""

    def reconstruct(self, codegen: Any) -> None:
        codegen(self.source)


class _Append(_Later):
    """A list's ``append``. The trace never sees the list."""

    def __init__(self, value: list[Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.value = value

    def python_type(self) -> type:
        return types.BuiltinMethodType

    def call_function(self, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> VariableTracker:
        if kwargs or len(args) != 1 or not (_is_a_value(args[0]) and tx.output.is_root_tracer()):
            training.restart_without("a list is given more than numbers, text and tensors", [_KIND])
        tx.output.root_tx.debug_locals.append((self, list(args)))
        vars(tx.output).setdefault(_APPENDED, []).append(self.value)
        return constant(None)


def _is_a_value(variable: Any) -> bool:
    if _is_lazy(variable):
        return type(variable.peek_value()) in (int, float, str, torch.Tensor)
    if isinstance(variable := variable.unwrap(), TupleVariable):
        return all(map(_is_a_value, variable.items))
    if isinstance(variable, StringFormatVariable):
        return all(map(_is_a_value, (*variable.sym_args, *variable.sym_kwargs.values())))
    return variable.is_tensor() or isinstance(variable, ConstantVariable | SymNodeVariable)


def _is_lazy(variable: Any) -> bool:
    return issubclass(type(variable), LazyVariableTracker) and not variable.is_realized()


def _may_call_later(tx: Any) -> bool:
    return is_ours(tx.output) and not (tx.one_graph or tx.output.export)


def _defers(tx: Any, value: object) -> bool:
    if type(value) is not list or not _may_call_later(tx):
        return False
    return value not in tx.output.side_effects and not training.why_refused(tx, _KIND)


def load_attr(original: Any, tx: Any, name: str) -> Any:
    if not (name == "append" and _is_lazy(top := tx.stack[-1]) and top.source and _defers(tx, top.peek_value())):
        return original(tx, name)
    install_guard(top.source.make_guard(GuardBuilder.TYPE_MATCH))
    tx.stack[-1] = _Append(top.peek_value(), source=AttrSource(top.source, name))
    return None


def call_logger(original: Any, logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    is_plain = _MESSAGES.fullmatch(name) and logger.source and not kwargs and all(map(_is_a_value, args))
    if not (is_plain and _may_call_later(tx) and tx.output.is_root_tracer()):
        return original(logger, tx, name, args, kwargs)
    late_text.note(tx, args)
    tx.output.root_tx.debug_locals.append((_Later(source=AttrSource(logger.source, name)), list(args)))
    return constant(None)


def format_value(original: Any, tx: Any, specification: Any, flags: int) -> Any:
    top = tx.stack[-1]
    if not (is_ours(tx.output) and isinstance(top.realize(), SymNodeVariable) and top.python_type() is float):
        return original(tx, specification, flags)
    conversion = ("", "!s", "!r", "!a")[flags & 3]
    tx.stack[-1] = StringFormatVariable(f"{{{conversion}:{specification.as_python_constant()}}}", [top.realize()], {})
    return None


def variable_for(builder: Any, value: Any) -> VariableTracker | None:
    """A graph break in its argument hands the method itself to the next frame."""
    if not (_is_an_append(value) and _defers(builder.tx, value.__self__)):
        return None
    guard(f"___devabs_appends({builder.source.name})", ___devabs_appends=_is_an_append)
    return _Append(value.__self__, source=builder.source)


def _is_an_append(value: Any) -> bool:
    return type(value) is types.BuiltinMethodType and type(value.__self__) is list and value.__name__ == "append"


@contextlib.contextmanager
def for_one_frame() -> Iterator[None]:
    """Undo what ``check`` adds to torch's settings."""
    before = torch.compiler.config.dynamic_sources
    try:
        yield
    finally:
        torch.compiler.config.dynamic_sources = before


def check(original: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    """At the end of a trace, start it again if it has seen such a list after all, or has built a counter in."""
    late_text.check(output)
    if is_ours(output) and not InstructionTranslator.current_tx().one_graph:
        if any(each in output.side_effects for each in vars(output).get(_APPENDED, ())):
            training.restart_without("the function reads a list that it appends to", [_KIND])
        config = torch.compiler.config
        if counters := [name for name in _counters(output) if name not in config.dynamic_sources.split(",")]:
            config.dynamic_sources = ",".join(filter(None, (config.dynamic_sources, *counters)))
            training.restart_without("it counts", [])
    return original(output, *args, **kwargs)


def _counters(output: Any) -> list[str]:
    """Return patterns for the sources of the attributes and globals that the trace has advanced by a constant."""
    found = []
    for holder, stored in output.side_effects.store_attr_mutations.items():
        is_global = isinstance(holder, NewGlobalVariable)
        old = output.root_tx.f_globals if is_global else getattr(getattr(holder, "value", None), "__dict__", {})
        for name, new in stored.items() if holder.source else ():
            if type(old.get(name)) is int and (_is_lazy(new) or isinstance(new, ConstantVariable)):
                value = new.peek_value() if _is_lazy(new) else new.as_python_constant()
                source = holder.source if is_global else AttrSource(holder.source, name)
                found += [f"{re.escape(source.name)}$"] * (type(value) is int and value == old[name] + 1)
    return [name for name in found if "," not in name and " " not in name]
