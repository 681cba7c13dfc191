"""Runs Dynamo's code for a frame straight after its guards, without Dynamo's wrapper or its hook on every frame.

That is for a call whose graph has been launched ahead, so its inputs are plain tensors under the usual dispatch modes.
"""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list as entries_of
from torch._dynamo import distributed, eval_frame
from torch.nn import Module

from devabs.compat import snapshots
from devabs.frontend.guards.lookups import Bound, Lookups, Uncovered
from devabs.frontend.guards.state_guards import GLOBAL_HOOKS
from devabs.jit.signatures import STARRED, argument_names

_PATIENCE = 64  # After a change, the way is looked for again once in so many calls.
_WRAPPED_CALL, _CALL = Module._wrapped_call_impl, Module._call_impl


class _Way(NamedTuple):
    holds: snapshots.Snapshot
    function: types.FunctionType  # Its frame is the first that the call reaches.
    receiver: tuple[Any, ...]


class _Direct(NamedTuple):
    """The way to one of Dynamo's codes. ``steady.cpp`` reads it too."""

    holds: snapshots.Snapshot
    target: Any
    original: types.CodeType
    locals_of: Callable[..., dict[str, Any]]
    run: Callable[..., Any]


class Route:
    """``wrapper`` is what Dynamo has made of a callable."""

    def __init__(self, wrapper: Any) -> None:
        cells = wrapper.__closure__ if type(wrapper) is types.FunctionType else None
        found = dict(zip(wrapper.__code__.co_freevars, cells)) if cells and _is_dynamos(wrapper) else {}
        self._target = found["fn"].cell_contents if "fn" in found else None
        self._way: _Way | None = None
        self._wait = 0
        self.known: dict[int, _Direct] = {}  # These go by the id of the code, which ``run`` keeps alive.

    def to(self, code: types.CodeType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any] | None:
        """Return what runs this code of Dynamo's, if it is for the frame that the call reaches and its guards pass."""
        if not ((way := self._way) and way.holds(self._target)) and not (way := self._find()):
            return None
        if not (direct := self.known.get(id(code))):
            locals_of, run = (_with_code(way, each) for each in (_returning_locals(way.function.__code__), code))
            direct = self.known[id(code)] = _Direct(way.holds, self._target, way.function.__code__, locals_of, run)
        for entry in entries_of(direct.original):
            if entry.code is code:
                return direct.run if entry.guard_manager.root.check(direct.locals_of(*args, **kwargs)) else None
        self.known = {}  # Dynamo has dropped that code.
        return None

    def _find(self) -> _Way | None:
        self._way, self._wait, self.known = None, self._wait - 1, {}
        if self._wait > 0 or self._target is None or not snapshots.available():
            return None
        self._wait, lookups = _PATIENCE, Lookups(self._target)
        try:
            function, receiver = _first_frame(lookups, self._target)
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                lookups.attribute(function, name)
            lookups.alive(eval_frame)
            stance = lookups.attribute(eval_frame, "_stance")
            if (lookups.attribute(stance, "stance"), lookups.attribute(stance, "backend")) != ("default", None):
                return None
            lookups.alive(distributed)
            if lookups.attribute(distributed, "_GUARD_PG") is not None:  # Ranks then agree on their guards' results.
                return None
        except Uncovered:
            return None
        if holds := lookups.snapshot():
            self._way = _Way(holds, function, receiver)
        return self._way


def _is_dynamos(wrapper: types.FunctionType) -> bool:
    return (wrapper.__code__.co_name, wrapper.__code__.co_filename) == ("compile_wrapper", eval_frame.__file__)


def _first_frame(lookups: Lookups, target: Any) -> tuple[types.FunctionType, tuple[Any, ...]]:
    """Return the function that a call comes to, and any first argument. A module without hooks passes it on."""
    if type(target) is types.FunctionType:
        return target, ()
    if type(target) not in (Bound, types.MethodType):
        raise Uncovered
    function, receiver = lookups.attribute(target, "__func__"), lookups.attribute(target, "__self__")
    if function is _WRAPPED_CALL and lookups.attribute(receiver, "_compiled_call_impl") is None:
        return _first_frame(lookups, lookups.attribute(receiver, "_call_impl"))
    if function is _CALL:
        lookups.alive(home := torch.nn.modules.module)
        for name in GLOBAL_HOOKS:
            tables = lookups.attribute(home, name), lookups.attribute(receiver, name.removeprefix("_global"))
            if any(not isinstance(table, dict) or lookups.keys(table) for table in tables):
                raise Uncovered
        return _first_frame(lookups, lookups.attribute(receiver, "forward"))
    if type(function) is not types.FunctionType:
        raise Uncovered
    return function, (receiver,)


def _with_code(way: _Way, code: types.CodeType) -> Callable[..., Any]:
    function: Any = way.function
    made = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    made.__kwdefaults__ = function.__kwdefaults__
    return types.MethodType(made, *way.receiver) if way.receiver else made


def _returning_locals(code: types.CodeType) -> types.CodeType:
    """Return code that takes the same arguments and closure, and returns them by name."""
    names = argument_names(code)
    template = _template(len(names), len(code.co_freevars))
    return template.replace(
        **{part: getattr(code, part) for part in _SIGNATURE},
        co_flags=template.co_flags | (code.co_flags & STARRED),
        co_varnames=names,
        co_consts=tuple(locals if each == "locals" else each for each in template.co_consts),
    )


_SIGNATURE = "co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_freevars", "co_name", "co_qualname"


@functools.cache
def _template(arguments: int, cells: int) -> types.CodeType:
    """The builtin is a constant in it, since the function's globals may hide that name."""
    taken, free = (", ".join(f"{kind}{n}" for n in range(count)) for kind, count in (("a", arguments), ("c", cells)))
    scope: dict[str, Any] = {}
    exec(f"def outer({free}):\n def inner({taken}):\n  return 'locals'.__call__()\n  [{free}]\n return inner", scope)
    return scope["outer"](*[None] * cells).__code__
