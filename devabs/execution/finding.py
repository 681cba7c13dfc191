"""Finds the compiled functions in whatever a user holds, wherever a framework has put them."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.nn import Module

from devabs.errors import UsageError
from devabs.execution.state import FunctionState, stats_of
from devabs.report.stats import Stats


class Maker:
    """Something that compiles functions, and stands for them."""

    states: Any
    __call__: Callable[[Any], Any]


def stats(compiled: object) -> Stats:
    """Return the counters, the fallbacks taken so far and the device memory held for replay.

    ``compiled`` is a compiled or loaded function, a module with anything compiled in it, or an object that holds
    those, such as a pipeline. Several are added up.
    """
    return stats_of(_states_in(compiled))


def freeze(compiled: object) -> None:
    """Have all that ``stats`` would count compile and capture nothing more. A call that needs either falls back."""
    for state in _states_in(compiled):
        state.status.frozen = True


@contextlib.contextmanager
def thaw(compiled: object) -> Iterator[None]:
    """Let them compile and capture within the block."""
    with contextlib.ExitStack() as undo:
        for status in (state.status for state in _states_in(compiled)):
            undo.callback(setattr, status, "frozen", status.frozen)
            status.frozen = False
        yield


def release(compiled: object) -> None:
    """Drop the graphs and the memory of all that ``stats`` would count. Later calls capture again, unless frozen."""
    for state in _states_in(compiled):
        state.release()


def _states_in(subject: object) -> list[FunctionState]:
    found = list(_behind(subject))
    if not found:
        parts = subject if isinstance(subject, list | tuple) else [subject, *_attributes([subject])]
        modules = [module for part in parts if isinstance(part, Module) for module in part.modules()]
        values = [*parts, *_attributes(modules)]
        found = [state for value in values for state in _behind(value)]
    if not found:
        raise UsageError(
            f"Nothing in this {type(subject).__name__} is compiled by devabs. Pass what devabs.compile or devabs.load "
            'returned, or a module that holds it or was compiled with backend="devabs".'
        )
    return list(dict.fromkeys(found))


def _attributes(holders: Sequence[object]) -> list[object]:
    """Return their values, without running a property.

    Those of their classes hold the methods that were compiled by a decorator.
    """
    classes = dict.fromkeys(kind for holder in holders for kind in type(holder).__mro__ if kind not in (Module, object))
    return [value for owner in (*holders, *classes) for value in list(getattr(owner, "__dict__", {}).values())]


def _behind(value: Any) -> Iterator[FunctionState]:
    """Look through the wrappers that decorators put around a function."""
    while callable(value) and not isinstance(value, Module | type):
        own = getattr(value, "__dict__", {})
        if isinstance(value, Maker):
            yield from value.states
        elif isinstance(own.get("_state"), FunctionState):
            yield own["_state"]
            return
        if isinstance(value, types.MethodType | functools.partial):
            value = value.__func__ if isinstance(value, types.MethodType) else own.get("__wrapped__", value.func)
        else:
            value = own.get("__wrapped__")
