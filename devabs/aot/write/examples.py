"""Copies of the example's arguments, in containers of the same classes, for the export to trace with."""

from collections import OrderedDict, UserDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from devabs.aot.write.tracing import refusal


def with_tensors(value: Any, tensors: Iterator[torch.Tensor], attributes: set[str]) -> Any:
    """Return a value with these in place of its tensors. ``attributes`` gets the names of all else that it holds."""
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if not isinstance(value, tuple | list | Mapping):
        return value
    old = _stored(value)
    new = {key: with_tensors(item, tensors, attributes) for key, item in old.items()}
    cls: Any = type(value)
    if isinstance(value, tuple):
        is_native = hasattr(cls, "n_fields") or cls is torch.Size
        copy = cls([*new.values()]) if is_native else tuple.__new__(cls, new.values())
    elif isinstance(value, list):
        list.extend(copy := list.__new__(cls), new.values())
    elif isinstance(value, UserDict):
        vars(copy := object.__new__(cls))["data"] = new
    else:
        base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        copy = base.__new__(cls)
        for key, item in new.items():
            base.__setitem__(copy, key, item)
    own = vars(value) if cls.__dictoffset__ else {}
    if own is value:  # Its keys are its attributes.
        object.__setattr__(copy, "__dict__", copy)
        return copy
    for name, item in own.items():
        if name in old and item is old[name]:
            vars(copy)[name] = new[name]
        elif name not in vars(copy):
            vars(copy)[name] = item
            attributes.add(name)
    return copy


def _stored(value: Any) -> dict[Any, Any]:
    """Return a container's items, which must be just what a loaded function will find by asking it."""
    if isinstance(value, Mapping):
        shown = dict(value.items())
        held = (
            value.data if isinstance(value, UserDict) else dict(dict.items(value)) if isinstance(value, dict) else None
        )
    else:
        shown = dict(enumerate(value))
        held = dict(enumerate((tuple if isinstance(value, tuple) else list).__iter__(value)))  # type: ignore[arg-type]
    if held is None or held.keys() != shown.keys() or any(not (held[key] is shown[key] is value[key]) for key in held):
        raise refusal(f"an argument is a {type(value).__name__}, which works out its items", "Pass a dict or a list")
    return shown
