"""The nesting of a function's arguments and results, as JSON.

A form is ``["tensor", number]``, ``["constant", value]``, ``["tuple" or "list", forms]``, ``["dict", forms by key]`` or
``["named", forms by field, class name]``. A dict among the arguments may add the keys that must come in their order.
Without that list, all must, except those of the keyword arguments.

A result whose class is registered with pytree is ``["registered", forms, [module, class name, context], plain]``. The
context is a Python literal. ``plain`` is its form as a tuple, a list or a dict, or None if it is none of those.
"""

import ast
import collections
import functools
import importlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.utils import _pytree

from devabs.errors import ExportError, UsageError

Form = list[Any]
Numbering = Callable[[Any, str], int | None]
_CONSTANTS = (type(None), bool, int, float, str)


def form_of(value: Any, number: Numbering, where: str, keeps_classes: bool = False) -> Form:
    """``number`` is asked about each value that is no container, and numbers those that are not constants."""
    inner = functools.partial(form_of, number=number, keeps_classes=keeps_classes)
    plain = _container(value, inner, where)
    if keeps_classes and (flattened := _flattened(value)):
        children = [inner(item, where=f"{where}[{position}]") for position, item in enumerate(flattened[0])]
        return ["registered", children, [type(value).__module__, type(value).__qualname__, flattened[1]], plain]
    if plain:
        return plain
    if (found := number(value, where)) is not None:
        return ["tensor", found]
    if type(value) in _CONSTANTS:
        return ["constant", value]
    raise ExportError(
        f"{where} is a {type(value).__name__}, which a file cannot describe. Export a function that takes and returns "
        "plain tensors, numbers, strings and None, in tuples, lists and dicts with string keys."
    )


def _container(value: Any, inner: Callable[..., Form], where: str) -> Form | None:
    if isinstance(value, tuple) and (fields := getattr(value, "__match_args__", None)):
        forms = {name: inner(item, where=f"{where}.{name}") for name, item in zip(fields, value)}
        return ["named", forms, type(value).__name__]
    if isinstance(value, tuple | list):
        items = [inner(item, where=f"{where}[{position}]") for position, item in enumerate(value)]
        return ["tuple" if isinstance(value, tuple) else "list", items]
    if isinstance(value, Mapping) and all(type(key) is str for key in value):
        return ["dict", {key: inner(item, where=f"{where}[{key!r}]") for key, item in value.items()}]
    return None


def _flattened(value: Any) -> tuple[list[Any], str] | None:
    """Return its children and its context, if its class is registered and a file can hold that context."""
    if type(value) in (tuple, list, dict) or not (node := _pytree.SUPPORTED_NODES.get(type(value))):
        return None
    children, context = node.flatten_fn(value)
    is_literal = all(type(leaf) in _CONSTANTS for leaf in _pytree.tree_leaves(context, _is_no_builtin_container))
    return (list(children), repr(context)) if is_literal else None


def _is_no_builtin_container(value: Any) -> bool:
    return type(value) not in (tuple, list, dict)


def with_classes(form: Form) -> Form:
    """Return the form that ``filled`` takes.

    Each class is imported if need be, and one that is not there is left out.
    """
    kind, inner = form[:2]
    if kind in ("dict", "named"):
        return [kind, {key: with_classes(part) for key, part in inner.items()}, *form[2:]]
    if kind in ("tuple", "list"):
        return [kind, list(map(with_classes, inner))]
    if kind != "registered":
        return form
    (module, name, context), plain = form[2:]
    try:
        return [kind, list(map(with_classes, inner)), _unflattener(module, name), ast.literal_eval(context)]
    except ImportError as error:
        problem = f"The function returns a {module}.{name}, but {error}"
        if plain is None:
            raise ExportError(f"{problem}. First import the code that registers that class.") from error
        warnings.warn(f"{problem}, so it comes back as a plain {plain[0]}.", stacklevel=2)
        return with_classes(plain)


def _unflattener(module: str, name: str) -> Callable[[list[Any], Any], Any]:
    def registered() -> list[Any]:
        nodes = list(_pytree.SUPPORTED_NODES.items())
        return [node for cls, node in nodes if (cls.__module__, cls.__qualname__) == (module, name)]

    if not registered():
        importlib.import_module(module)
    if not (found := registered()):
        raise ImportError("no such class is registered with pytree")
    return found[-1].unflatten_fn


def take(form: Form, value: Any, where: str, found: list[tuple[Any, str]]) -> None:
    """Add what stands in each tensor's place to ``found``, with that place. All else must be as it was exported."""
    kind, inner = form[:2]
    if kind == "tensor":
        found.append((value, where))
    elif kind == "constant":
        if type(value) is not type(inner) or repr(value) != repr(inner):
            raise UsageError(f"{where} was exported as {inner!r}, and is {value!r:.60}. Pass that, or export again.")
    elif kind == "dict":
        if not isinstance(value, Mapping) or value.keys() != inner.keys():
            got = f"the keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
            raise UsageError(f"{where} was exported with the keys {list(inner)}, not {got}. Pass those.")
        ordered = form[2] if len(form) > 2 else [] if where == "kwargs" else list(inner)
        if len(ordered) > 1 and (order := [key for key in value if key in ordered]) != ordered:
            raise UsageError(f"{where} was exported with its keys in the order {ordered}, not {order}. Pass them so.")
        for key, part in inner.items():
            take(part, value[key], f"{where}[{key!r}]", found)
    else:
        if not isinstance(value, tuple | list) or len(value) != len(inner):
            got = str(len(value)) if isinstance(value, tuple | list) else f"a {type(value).__name__}"
            raise UsageError(f"{where} was exported as a sequence of {len(inner)}, not {got}. Pass that many.")
        for position, part in enumerate(inner.values() if kind == "named" else inner):
            take(part, value[position], f"{where}[{position}]", found)


def in_any_order(form: Form) -> Form:
    """Return the form of a value whose dicts are only looked up."""
    kind, inner = form[:2]
    if kind in ("tuple", "list"):
        return [kind, list(map(in_any_order, inner))]
    if kind in ("dict", "named"):
        return [kind, {key: in_any_order(part) for key, part in inner.items()}, [] if kind == "dict" else form[2]]
    return form


def filled(form: Form, tensors: Sequence[Any]) -> Any:
    kind, inner = form[:2]
    if kind in ("tensor", "constant"):
        return tensors[inner] if kind == "tensor" else inner
    if kind == "registered":
        return form[2]([filled(part, tensors) for part in inner], form[3])
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(filled(part, tensors) for part in inner)
    items = {key: filled(part, tensors) for key, part in inner.items()}
    return items if kind == "dict" else _named(form[2], tuple(items))(**items)


_named = functools.cache(collections.namedtuple)
