"""Describes a Python object by what it is made of, so that two processes can tell whether they hold the same one."""

import builtins
import enum
import functools
import hashlib
import logging
import re
import types
import typing
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch._ops import OperatorBase, OpOverloadPacket

_BY_TEXT = {type(None), bool, float, complex, str, bytes, range, type(...), type(NotImplemented), torch.Size}
_BY_TEXT |= {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.iinfo}
_NATIVE = types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType
_SLOTS = types.GetSetDescriptorType, types.MemberDescriptorType
_CONTAINERS = tuple, list, deque, set, frozenset, dict, types.MappingProxyType
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinFunctionType: ("__module__", "__qualname__", "__self__"),
    types.MethodWrapperType: ("__qualname__", "__self__"),
    types.GenericAlias: ("__origin__", "__args__"),
    types.UnionType: ("__args__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    re.Pattern: ("pattern", "flags"),
    typing.TypeVar: ("__name__", "__bound__", "__constraints__"),
    typing.ParamSpec: ("__name__",),
    numpy.ufunc: ("__name__",),
}
# Python, pickle and Dynamo add these to a class when they first need them.
_INCIDENTAL = {"__annotations__", "__annotations_cache__", "__slotnames__", "__doc__", "___needs_mutation_patch"}
_BUILTINS = sorted(
    name for name, each in vars(builtins).items() if callable(each) and name.islower() and name.isalpha()
)
_MANY = 64  # A container with more items is described only where it is known to have been read.
IMMUTABLE = 1 << 8  # This is a flag of a type.


class Uncheckable(Exception):
    """Another process could not tell whether this is the same there. The message says what it is."""


def digest(description: object) -> str:
    return hashlib.blake2b(repr(description).encode(errors="backslashreplace"), digest_size=12).hexdigest()


def is_literal(value: object) -> bool:
    return type(value) is int or type(value) in _BY_TEXT


def name_of(value: Any) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', type(value).__qualname__)}"


def scope_of(scope: dict[str, Any]) -> object:
    """Describe a function's globals, of which one may hide a builtin."""
    return scope.get("__name__"), [name for name in _BUILTINS if name in scope]


class Describer:
    """Numbers the objects that it meets, so that equal descriptions also agree on which are one and the same.

    What lies inside the object that was asked for is left *closed* if it is a class, an instance or a large container.
    """

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}  # These go by the objects' ids, as ``closed`` does.
        self.closed: set[int] = set()

    def whole(self, value: Any) -> object:
        """Describe all that compares or behaves differently, or raise ``Uncheckable``."""
        return self._describe(value, True)

    def outline(self, value: Any) -> object:
        return self._describe(value, False)

    def without_closure(self, function: Any) -> object:
        """Describe a function's code, and leave the function closed if it is new."""
        if id(function) not in self.numbers:
            self.closed.add(id(function))
        scope, number = scope_of(function.__globals__), self._number(function)
        return number, scope, name_of(function), list(vars(function)), self.outline(function.__code__)

    def _number(self, value: Any) -> int:
        if (number := self.numbers.setdefault(id(value), len(self.objects))) == len(self.objects):
            self.objects.append(value)
        return number

    def _describe(self, value: Any, opens: bool) -> object:
        kind = type(value)
        if kind is int:
            return hex(value), "int"
        if kind in _BY_TEXT:
            return repr(value), kind.__name__
        if kind in (tuple, frozenset):  # Whether two equal ones are the same object is Python's choice.
            return kind.__name__, self._items(value, opens)
        if kind in _PARTS:  # A bound method, for one, is made anew on each access.
            return kind.__name__, [self.outline(getattr(value, part)) for part in _PARTS[kind]]
        if issubclass(kind, (*_NATIVE, *_SLOTS)):
            return value.__qualname__
        if id(value) in self.numbers and not (id(value) in self.closed and (opens or kind is types.FunctionType)):
            return self.numbers[id(value)]
        self.closed.discard(id(value))
        return self._number(value), self._contents(value, kind, opens)

    def _contents(self, value: Any, kind: type, opens: bool) -> object:
        if kind is types.FunctionType:
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
            own = [item for name, item in vars(value).items() if name != "_torchdynamo_wrapper_id"]
            parts = value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *own
            return scope_of(value.__globals__), name_of(value), list(vars(value)), list(map(self.outline, parts))
        if kind is types.CodeType:
            return _code_digest(value), [self.outline(each) for each in value.co_consts if type(each) is types.CodeType]
        if issubclass(kind, types.ModuleType):
            return vars(value).get("__name__")
        if issubclass(kind, OperatorBase | OpOverloadPacket):
            return str(value)
        if issubclass(kind, weakref.ref):
            return self.outline(value())
        if issubclass(kind, logging.Logger):  # What it prints is no part of a graph.
            return value.name
        is_small = kind in _CONTAINERS and len(value) <= _MANY
        if not (opens or is_small or issubclass(kind, enum.Enum | functools._lru_cache_wrapper)):
            self.closed.add(id(value))
            return name_of(value if issubclass(kind, type) else kind)
        if issubclass(kind, type):
            return self._class(value)
        return self._describe(kind, opens), self._instance(value, kind, opens)

    def _class(self, kind: type) -> object:
        if kind.__flags__ & IMMUTABLE:
            return name_of(kind)
        members = [(name, self.outline(vars(kind)[name])) for name in sorted(vars(kind).keys() - _INCIDENTAL, key=str)]
        return name_of(kind), list(map(self.whole, (type(kind), *kind.__bases__))), members

    def _instance(self, value: Any, kind: type, opens: bool) -> object:
        if issubclass(kind, enum.Enum):
            return value._name_, self.outline(value._value_)
        if issubclass(kind, numpy.generic | numpy.dtype):
            return repr(value)
        own = object.__getstate__(value) if not issubclass(kind, _CONTAINERS) or kind.__dictoffset__ else None
        attributes = [self._items(each or {}, False) for each in (own if type(own) is tuple else (own,))]
        if issubclass(kind, _CONTAINERS):
            return self._items(value, opens), attributes
        if scalar := next((base for base in (int, float, str, bytes) if issubclass(kind, base)), None):
            return scalar.__repr__(value), attributes  # type: ignore[call-arg]
        if not (issubclass(kind, functools._lru_cache_wrapper) or _is_python(kind)):
            raise Uncheckable(f"a {name_of(kind)} has state that Python cannot see")
        return attributes

    def _items(self, container: Any, opens: bool) -> Sequence[object]:
        if isinstance(container, dict | types.MappingProxyType):
            return [(self._describe(key, opens), self._describe(item, opens)) for key, item in container.items()]
        if isinstance(container, set | frozenset):  # Its order changes from process to process.
            return sorted(digest(Describer().outline(item)) for item in container)
        return [self._describe(item, opens) for item in container]


def _is_python(kind: type) -> bool:
    """Say whether an instance has nothing but its ``__dict__`` and its slots."""
    native = next(base for base in kind.__mro__ if base.__flags__ & IMMUTABLE or "__module__" not in vars(base))
    return native.__basicsize__ == object.__basicsize__ or native is types.SimpleNamespace


def _code_digest(code: types.CodeType) -> str:
    if (known := _digests.get(id(code))) is None:
        constants = [Describer().outline(each) for each in code.co_consts if type(each) is not types.CodeType]
        names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars, code.co_qualname
        takes = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        lines = code.co_filename, code.co_firstlineno, code.co_linetable
        text = digest((code.co_code, code.co_exceptiontable, constants, names, takes, lines))
        known = _digests[id(code)] = text, weakref.ref(code, functools.partial(_digests.pop, id(code)))
    return known[0]


_digests: dict[int, tuple[str, object]] = {}


def reached_from(functions: Iterable[Any]) -> Iterator[Any]:
    """Yield these, and the functions that they name through their globals, for code that runs out of Dynamo's sight."""
    given = list(functions)
    return iter({id(each): each for each in (*given, *(scope[name] for scope, name in named_by(given)))}.values())


def named_by(functions: Iterable[Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield where these find the functions that they name, and where those find theirs."""
    pending, seen = [(each, 0) for each in functions], set[int]()
    for function, depth in pending:
        if type(function) is types.FunctionType and depth < 2 and id(function) not in seen:
            seen.add(id(function))
            scopes, names = [function.__globals__], function.__code__.co_names
            for scope in scopes:
                found = {name: scope[name] for name in names if name in scope}
                modules = (vars(each) for each in found.values() if isinstance(each, types.ModuleType))
                scopes += [each for each in modules if all(each is not other for other in scopes)]
                for name in (name for name, each in found.items() if type(each) in _ROUTINES):
                    pending.append((found[name], depth + 1))
                    yield scope, name


_ROUTINES = types.FunctionType, types.BuiltinFunctionType
