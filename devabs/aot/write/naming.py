"""Finds the names of the tensors that a function reads without being given them."""

import functools
import inspect
from typing import Any

import torch


def named_tensors(fn: Any) -> dict[str, torch.Tensor]:
    """Return a module's state dict. For a function, its own tensors, and the state of the modules that it names.

    The keys of a module get its variable's name in front only if there are several.
    """
    variables = _variables(fn)
    modules = {name: value for name, value in variables.items() if isinstance(value, torch.nn.Module)}
    found = {name: value for name, value in variables.items() if isinstance(value, torch.Tensor)}
    for name, module in modules.items():
        found |= module.state_dict(prefix=f"{name}." if len(modules) > 1 else "", keep_vars=True)
    return found


def _variables(fn: Any) -> dict[str, Any]:
    if isinstance(owner := getattr(fn, "__self__", fn), torch.nn.Module):
        return {"self": owner}
    if isinstance(fn, functools.partial):
        return _variables(fn.func) | {str(position): value for position, value in enumerate(fn.args)} | fn.keywords
    if not inspect.isfunction(fn := inspect.unwrap(fn)):
        return dict(getattr(owner, "__dict__", {}))
    found = inspect.getclosurevars(fn)
    return {**found.globals, **found.nonlocals}
