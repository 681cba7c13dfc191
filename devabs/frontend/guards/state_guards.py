"""Guards the Python state that Dynamo takes to be constant, such as hooks, methods and lists inside tuples."""

import enum
import functools
import inspect
import os
import re
import types
import weakref
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import AttrSource, GetItemSource, GlobalWeakRefSource, TypeSource

from devabs.compat import versions
from devabs.compat.native import native
from devabs.frontend.guards.conditions import guard

GLOBAL_HOOKS = [f"_global_{way}{when}_hooks" for way in ("forward", "backward") for when in ("", "_pre")]
_C10D, _ABOUT_THE_GROUP = "torch.distributed.distributed_c10d", ("is_initialized", "get_rank", "get_world_size")
_MEMBER = re.compile(r"(.*)\._(?:modules|parameters|buffers)\['([^\W\d]\w*)'\]")
_METHODS = "_devabs_methods"  # This is kept on Dynamo's output.


def guard_global_hooks(tx: Any) -> None:
    """Where there are none, Dynamo goes straight to a module's ``forward``."""
    for name in GLOBAL_HOOKS:
        install_guard(AttrSource(tx.nn_modules_globals_vt.source, name).make_guard(GuardBuilder.SEQUENCE_LENGTH))


def guard_method(tx: Any, fn: Any, receiver: Any) -> None:
    """If a function that is about to be inlined is a method of its first argument, guard that it stays that."""
    receiver = receiver.unwrap() if receiver.is_realized() else None
    if isinstance(receiver, variables.UserDefinedObjectVariable):
        cls = type(receiver.value)
    elif isinstance(receiver, variables.UserDefinedClassVariable):
        cls = receiver.value
    else:
        return
    if _METHODS not in vars(tx.output):
        vars(tx.output)[_METHODS] = _Methods(tx)
    methods = vars(tx.output)[_METHODS]
    methods.add(tx, cls, fn)
    if issubclass(cls, torch.nn.Module):
        methods.add(tx, cls, cls.__call__)


def guard_static_methods(tx: Any, cls: type) -> None:
    """Guard the static methods of a class whose instance is made in the trace, and so has no source."""
    members = {name: member for owner in reversed(cls.__mro__) for name, member in vars(owner).items()}
    for name, member in members.items():
        if type(member) is staticmethod and inspect.isfunction(member.__func__) and not name.startswith("__"):
            _guard_member(tx, cls, [name])


def source_of(tx: Any, cls: type) -> Any:
    return GlobalWeakRefSource(tx.store_global_weakref_by_id("___devabs_class", cls))


def _guard_member(tx: Any, owner: type, path: list[str]) -> None:
    install_guard(functools.reduce(AttrSource, path, source_of(tx, owner)).make_guard(GuardBuilder.CLOSURE_MATCH))


def guard_hasattr(source: Any, name: str) -> None:
    """Use Dynamo's own kind of guard, since Dynamo refuses any other on what a nested region reads."""
    install_guard(_hasattr_guard(source, name))


def _hasattr_guard(source: Any, name: str) -> Any:
    if "attr" in inspect.signature(GuardBuilder.HASATTR).parameters:
        return source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name))
    return AttrSource(source, name).make_guard(GuardBuilder.HASATTR)


def asked_by(guard: Any) -> tuple[Any, str | None]:
    """Return the source that a ``HASATTR`` guard asks, and the name. Older versions put both in one source."""
    source, name = guard.originating_source, getattr(guard.create_fn, "keywords", {}).get("attr")
    return (source.base, source.member) if name is None and isinstance(source, AttrSource) else (source, name)


def guard_environment(fn: Any, args: list[Any]) -> None:
    """If a function that is about to be inlined reads an environment variable, guard its value."""
    if fn is type(os.environ).__getitem__ and args[-1].is_python_constant():
        if type(name := args[-1].as_python_constant()) is str:
            guard(f"___devabs_getenv({name!r}) == {os.getenv(name)!r}", ___devabs_getenv=os.getenv)


def guard_process_group(fn: Any, args: list[Any]) -> None:
    """Dynamo builds in whether there is a default group, and its size and rank, though one may come or go."""
    if not args and getattr(fn, "__module__", None) == _C10D and fn.__name__ in _ABOUT_THE_GROUP:
        guard("___devabs_group() == ___then", ___devabs_group=_default_group, ___then=_default_group())


def _default_group() -> tuple[int, int] | None:
    group = torch.distributed.group.WORLD
    return None if group is None else (group.size(), group.rank())


class _Methods:
    """Those of one trace. A guard of Dynamo's for each would cost a small model a twentieth of its time."""

    def __init__(self, tx: Any) -> None:
        self._seen: set[tuple[int, int]] = set()
        self._plain: list[tuple[Any, str, Any]] = []
        if native():  # Any source will do that is cheap to reach.
            install = functools.partial(install_methods, methods=self._plain)
            install_guard(tx.nn_modules_globals_vt.source.make_guard(install))

    def add(self, tx: Any, cls: type, fn: Any) -> None:
        if (key := (id(cls), id(fn))) in self._seen:
            return
        self._seen.add(key)
        for owner, (name, *inner) in _ways_to(fn, cls):
            if native() and not inner:
                self._plain.append((weakref.ref(owner), name, weakref.ref(fn.__code__)))
            else:
                _guard_member(tx, owner, [name, *inner])


def install_methods(builder: Any, guard: Any, methods: list[tuple[Any, str, Any]]) -> None:
    check = cast(Any, native()).devabs_same_methods(methods)
    builder.get_guard_manager(guard).add_lambda_guard(check, ["a method of a class was replaced"], None)


def _ways_to(fn: Any, cls: type) -> Iterator[tuple[type, list[str]]]:
    """For each name of a function, yield the first class in which a look-up finds it, as ``super`` may, and
    the path.
    """
    for owner in cls.__mro__ if isinstance(fn, types.FunctionType) else ():
        for name, member in vars(owner).items():
            inner = {property: ["fget"], classmethod: ["__func__"]}.get(type(member), [])
            if (getattr(member, *inner) if inner else member) is fn:
                start = next(base for base in cls.__mro__ if inspect.getattr_static(base, name, None) is member)
                yield start, [name, *inner]


def guarded_attribute(tx: Any, of: Any, name: str, found: Any) -> Any:
    """Before torch 2.13, a literal or an enum's member that is read from a class has no guard."""
    value = inspect.getattr_static(of.value, name, object())
    is_plain = variables.ConstantVariable.is_literal(value) or isinstance(value, enum.Enum)
    if not is_plain or found.source or not of.source or issubclass(of.value, enum.Enum):
        return found
    return variables.VariableTracker.build(tx, value, AttrSource(of.source, name))


def holds_mutables(value: object) -> bool:
    return type(value) is tuple and any(type(item) in (list, set) or holds_mutables(item) for item in value)


def wrap_by_item(builder: Any, value: tuple[Any, ...]) -> Any:
    """Dynamo would make it one constant, and guard it by comparing it with itself."""
    builder.install_guards(GuardBuilder.SEQUENCE_LENGTH)
    items = [
        variables.VariableTracker.build(builder.tx, item, GetItemSource(builder.source, position))
        for position, item in enumerate(value)
    ]
    return variables.TupleVariable(items, source=builder.source)


def members_stay_visible(guards: list[Any], output: Any) -> list[Any]:
    """Return guards that no attribute of a module or its class comes to hide a child, a parameter or a buffer."""
    scope, found = {"L": output.local_scope, "G": output.global_scope}, dict[tuple[str, str], Any]()
    for source in (each.originating_source for each in guards):
        while (base := getattr(source, "base", None)) is not None:
            if member := _MEMBER.fullmatch(source.name):
                owner, name = member.groups()
                if (owner, name) in found:
                    break
                while base is not None and base.name != owner:
                    base = getattr(base, "base", None)
                found[owner, name] = base
            source = source.base
    added, of_classes = [], {}
    for (owner, name), source in found.items():
        if source is not None and name not in vars(module := eval(owner, {**_get_closure_vars(), **scope})):
            added.append(source.make_guard(functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)))
            if versions.CLASSES_CAN_HIDE_MEMBERS_UNSEEN:
                of_classes[type(module), name] = TypeSource(source)
    return [*added, *(_hasattr_guard(source, name) for (_, name), source in of_classes.items())]
