"""Reconciles the keys of torch's compiled modules, which carry ``_orig_mod``, with those of ours, which do not."""

import functools
import types
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch._dynamo import OptimizedModule
from torch.nn import Module

from devabs.compat import patches

_LEVEL = "_orig_mod"


def renamed(state_dict: Mapping[str, Any], model: Module) -> Mapping[str, Any]:
    if not isinstance(state_dict, Mapping) or not any(_LEVEL in key for key in state_dict):
        return state_dict
    copy: Any = OrderedDict(state_dict)
    rename(copy, model, "")
    if metadata := getattr(state_dict, "_metadata", None):  # A model's entry follows its wrapper's, and replaces it.
        copy._metadata = OrderedDict((_key_in(model, key), entry) for key, entry in metadata.items())
    return copy


def rename(state_dict: dict[str, Any], model: Module, prefix: str) -> None:
    """Give the keys under a prefix the names that the model has for them, unless those are taken."""
    for key in [key for key in state_dict if key.startswith(prefix) and _LEVEL in key[len(prefix) :]]:
        if (name := prefix + _key_in(model, key[len(prefix) :])) not in state_dict:
            state_dict[name] = state_dict.pop(key)


def _key_in(model: Module, key: str) -> str:
    """Return the key without the levels of wrappers that the model does not have."""
    steps, at = [], model
    for step in key.split("."):
        children = getattr(at, "_modules", {})
        if step != _LEVEL or step in children:
            steps.append(step)
            at = children.get(step)  # type: ignore[assignment]
    return ".".join(steps)


def install(ours: type[OptimizedModule]) -> None:
    if torch.distributed.is_available():
        patches.install(checkpoint_names=functools.partial(_names, ours))


def _names(ours: type, original: Any, *args: Any, **kwargs: Any) -> Any:
    return _blind_to(ours, original)(*args, **kwargs)


@functools.cache
def _blind_to(ours: type, function: Any) -> Any:
    """Return a copy of a function, to which instances of ``ours`` are no ``OptimizedModule``."""

    def is_instance(value: object, kind: Any) -> bool:
        return isinstance(value, kind) and not (kind is OptimizedModule and isinstance(value, ours))

    scope = {**function.__globals__, "isinstance": is_instance}
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
