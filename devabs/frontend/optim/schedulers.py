"""Tells which schedulers can step ahead of a graph: those that read no tensor, and write only their own settings."""

import dis
import functools
import inspect
import numbers
import types
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy
from torch import Tensor

from devabs.frontend.optim.step import is_torchs

_STORES = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_DEREF", "STORE_GLOBAL", "IMPORT_NAME"}
_STORES |= {"DELETE_ATTR", "DELETE_SUBSCR", "DELETE_DEREF", "DELETE_GLOBAL"}
_BUILTINS = abs, min, max, pow, round, divmod, sum, len, int, float, bool, range, sorted, zip, enumerate, reversed
_READING_METHODS = {"get", "items", "keys", "values", "index", "count"}
_DEPTH = 6  # A function is followed through this many calls and attributes.

_pure: weakref.WeakSet[Any] = weakref.WeakSet()  # These functions have been found to depend on numbers alone.


def family(scheduler: Any) -> list[Any]:
    """Return a scheduler and those that it steps."""
    return [scheduler, *(each for child in vars(scheduler).get("_schedulers", ()) for each in family(child))]


def why_not_joined(scheduler: Any, precedes_an_update: bool, is_tracing: bool = False) -> str | None:
    """This is the guard too. A function that has passed once is looked at again only by a new trace."""
    for each in family(scheduler):
        own, cls = vars(each), type(each)
        is_stock = cls.__module__ == "torch.optim.lr_scheduler" and "step" not in own and "get_lr" not in own
        if not (is_stock and is_torchs(cls.step, "lr_scheduler") and is_torchs(cls.get_lr, "lr_scheduler")):
            return "its class or its methods are not torch's own"
        if precedes_an_update and own.get("cycle_momentum"):
            return "it may switch off the momentum of an update that follows it"
        for function in filter(None, (*own.get("lr_lambdas", ()), own.get("_scale_fn_custom"))):
            if is_tracing or function not in _pure:
                if not (callable(function) and _is_inert(function, (), _DEPTH)):
                    return "its function may read a tensor, or change other state"
                _pure.add(function)
    has_tensor = any(isinstance(group["lr"], Tensor) for group in scheduler.optimizer.param_groups)
    return "a rate is a tensor" if has_tensor else None


def saved(scheduler: Any) -> Callable[[], None]:
    """Return what undoes the steps that a scheduler takes from now on."""
    held: list[Any] = [*map(vars, family(scheduler)), *scheduler.optimizer.param_groups]
    copies = list(map(dict.copy, held))

    def restore() -> None:
        for now, then in zip(held, copies):
            now.clear()
            now.update(then)

    return restore


def _is_inert(value: Any, names: Container[str], depth: int) -> bool:
    """Say whether code that uses only these attribute names can get nothing but numbers from a value, and not change
    it.
    """
    if isinstance(value, numbers.Number | str | numpy.ufunc | None) or any(value is known for known in _BUILTINS):
        return True
    if isinstance(value, types.BuiltinFunctionType):
        return value.__module__ in ("math", "_bisect")
    if not depth or isinstance(value, Tensor):
        return False
    if isinstance(value, functools.partial):
        return _function_is_inert(value.func, [*value.args, *value.keywords.values()], depth)
    if callable(value):
        return _function_is_inert(value, [], depth)
    used = [name for name in dir(value) if name in names]
    if type(value) in (tuple, list, dict):
        items = value.values() if isinstance(value, dict) else value
        return _READING_METHODS.issuperset(used) and all(_is_inert(item, names, depth - 1) for item in items)
    if hasattr(type(value), "__getitem__") or hasattr(type(value), "__getattr__"):
        return False
    return all(_is_inert(inspect.getattr_static(value, name, Tensor), names, depth - 1) for name in used)


def _function_is_inert(function: Any, given: list[Any], depth: int) -> bool:
    if not isinstance(function, types.FunctionType):
        return False
    instructions = list(_instructions(function.__code__))
    names = {each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    scope = {**function.__builtins__, **function.__globals__}  # type: ignore[attr-defined]
    reached = [scope.get(each.argval, Tensor) for each in instructions if each.opname == "LOAD_GLOBAL"]
    reached += [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    reached += [*given, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    errors = [value for value in reached if isinstance(value, type) and issubclass(value, Exception)]
    inert = (any(value is error for error in errors) or _is_inert(value, names, depth - 1) for value in reached)
    return _STORES.isdisjoint(each.opname for each in instructions) and all(inert)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
