"""Pickles a compiled frame. The program's own objects go by their numbers, and state goes only where it is declared."""

import dataclasses
import enum
import functools
import inspect
import io
import marshal
import operator
import pickle
import pkgutil
import re
import types
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import Graph, GraphModule, map_arg
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.fx.node import map_aggregate

from devabs.frontend.descriptions import Uncheckable, is_literal, name_of
from devabs.frontend.guards.reads import KEEPS_AN_ID, Reads
from devabs.frontend.inductor.adoption import Kept
from devabs.frontend.recipes import recipe_of
from devabs.jit.traces.dependences import Dependences
from devabs.jit.traces.steps import Reader

_HOMES = "torch", "devabs", "builtins", "functools", "collections", "weakref", "copyreg", "operator", "_operator"
_COMPILERS = "devabs.", "torch._dynamo.", "torch.compiler", "torch.serialization", "copyreg"
_PLAIN = {tuple, list, dict, set, frozenset, slice, functools.partial, immutable_dict, immutable_list}
_PLAIN |= {types.MethodType, types.MethodDescriptorType, types.WrapperDescriptorType}


class Pickler(pickle.Pickler):
    """``names`` maps the globals that Dynamo has added to names that no other trace will choose."""

    def __init__(self, dependences: Dependences, reads: Reads, names: Mapping[str, str]) -> None:
        super().__init__(file := io.BytesIO())
        self.file, self.kept = file, list[Kept]()
        self._dependences, self._resumes, self._names = dependences, reads.resumes, names
        self._ids = reads.ids
        self._added = re.compile("|".join(rf"\b{re.escape(name)}\b" for name in names) or "$^")
        self._numbers = dependences.reader.describer.numbers

    def persistent_id(self, value: Any) -> tuple[str, Any] | int | None:
        if (kind := type(value)) is int and value in self._ids:
            raise Uncheckable(KEEPS_AN_ID)
        if kind is str:
            is_added = self._added.search(value)  # Such a name may have an id in it, to be unique.
            if not is_added and any(str(address) in value or f"{address:x}" in value for address in self._ids):
                raise Uncheckable(KEEPS_AN_ID)
            return ("text", self._added.sub(lambda name: self._names[name[0]], value).encode()) if is_added else None
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        if value is self._dependences.reader.frame.globals:
            return "globals", None
        if kind is Kept:
            self.kept.append(value)
            return "kept", len(self.kept) - 1
        if issubclass(kind, types.ModuleType) or (issubclass(kind, type) and not _is_by_name(value)):
            return self._dependences.number_of(value)
        if kind is types.FunctionType and not (_is_by_name(value) or self._of_function(value)):
            return self._dependences.number_of(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN or is_literal(value) or issubclass(kind, type | enum.Enum):
            return NotImplemented
        if kind is types.FunctionType:
            return self._of_function(value) or NotImplemented
        if kind is types.BuiltinFunctionType:  # One that pybind11 has made is bound to a record, which has no name.
            is_pybind = type(value.__self__).__module__.startswith("pybind11")
            return (_imported, (f"{value.__module__}:{value.__name__}",)) if is_pybind else NotImplemented
        if kind is types.CodeType:
            if id(value) in self._resumes:  # So it is the code that other entries of this frame resume in.
                return _resume_code, self._resumes[id(value)]
            return _code, (marshal.dumps(value.replace(co_consts=(), co_names=())), value.co_consts, value.co_names)
        if kind is weakref.ref:
            return _weak, (value(),)
        if issubclass(kind, GraphModule):
            return _graph_module, _parts_of(value)
        if issubclass(kind, OpOverload | OpOverloadPacket):
            return _operator, (str(value),)
        if issubclass(kind, HigherOrderOperator):
            return _operator, (f"higher_order.{value.name()}",)
        if _is_by_name(kind):
            if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
                return _made, (kind, {f.name: getattr(value, f.name) for f in dataclasses.fields(kind) if f.init})
            is_declared = kind.__module__.startswith("devabs.") and {"__getstate__", "__reduce__"} & vars(kind).keys()
            if is_declared or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
                return NotImplemented
        raise Uncheckable(f"its code or its graph holds a {name_of(kind)}")

    def _of_function(self, function: Any) -> Any:
        if recipe := recipe_of(function):
            return recipe
        if id(function.__code__) in self._resumes:
            return _resume_function, (function.__code__, function.__globals__, function.__name__, False)
        match function.__globals__.get("__name__") == "torch._dynamo.output_graph" and function.__code__.co_name:
            case "_make_fn":
                made = inspect.getclosurevars(function).nonlocals
                return _resume_function, (made["code"], made["f_globals"], made["name"], True)
            case "_clear_modes_wrapper":  # Our entry to a graph does the same.
                return operator.getitem, ([inspect.getclosurevars(function).nonlocals["mode_compiled_fn"]], 0)
        if function.__code__ is _DISABLED:
            return torch.compiler.disable, (function._torchdynamo_orig_callable,)
        return None


class Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, reader: Reader, entries: list[bytes]) -> None:
        super().__init__(io.BytesIO(data))
        self._reader, self._entries = reader, entries

    def persistent_load(self, name: Any) -> Any:
        match name:
            case "text", text:
                return text.decode()
            case "globals", _:
                return self._reader.frame.globals
            case "kept", number:
                return Kept(self._entries[number])
        return self._reader.objects[name]


_DISABLED = torch.compiler.disable(lambda: None).__code__


def _is_by_name(value: Any) -> bool:
    """Say whether a class or a function is part of the compiler or of Python, whose versions stand for its code."""
    if "<" in value.__qualname__:
        return False
    if type(value) is not types.FunctionType:
        return str(value.__module__).partition(".")[0] in _HOMES
    return value.__globals__.get("__name__", "").startswith(_COMPILERS) and value.__code__ is not _DISABLED


def _made(kind: type, fields: dict[str, Any]) -> Any:
    return kind(**fields)


def _weak(value: Any) -> Any:
    return weakref.ref(value)


def _imported(path: str) -> Any:
    return pkgutil.resolve_name(path)


def _operator(path: str) -> Any:
    return operator.attrgetter(path)(torch.ops)


def _code(bare: bytes, constants: tuple[Any, ...], names: tuple[str, ...]) -> types.CodeType:
    return marshal.loads(bare).replace(co_consts=constants, co_names=names)


def _resume_code(*args: Any) -> types.CodeType:
    return ContinueExecutionCache.lookup(*args)


def _resume_function(code: types.CodeType, scope: dict[str, Any], name: str, takes_cells: bool) -> Any:
    make = functools.partial(types.FunctionType, code, scope, name, None)
    return make if takes_cells else make(None)


@dataclasses.dataclass(frozen=True)
class _Result:
    node: int


def _parts_of(module: GraphModule) -> tuple[Any, ...]:
    if "_checkpoint_context_fn" in module.meta:
        raise Uncheckable("a checkpoint has a context_fn")
    results: Any = {node: _Result(number) for number, node in enumerate(module.graph.nodes)}
    nodes = [
        ((n.op, n.target, *map_arg((n.args, n.kwargs), results.get), n.name, n.type), n.meta.get("stack_trace"))
        for n in results
    ]
    held = (each.target for each in results if each.op in ("get_attr", "call_module"))
    return nodes, {name: operator.attrgetter(name)(module) for name in held}


def _graph_module(nodes: list[Any], held: dict[str, Any]) -> GraphModule:
    """Its code is written only if it is run, for a check or a fallback."""
    graph, made = Graph(), list[Any]()
    for (op, target, args, kwargs, name, annotation), lines in nodes:
        given: Any = map_aggregate((args, kwargs), lambda each: made[each.node] if type(each) is _Result else each)
        made.append(graph.create_node(op, target, given[0], given[1], name, annotation))
        made[-1].meta.update({"stack_trace": lines} if lines else {})
    return _LazyGraphModule(held, graph)
