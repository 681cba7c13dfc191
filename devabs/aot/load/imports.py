"""The globals of Inductor's wrapper, as names that a process can look up without importing Inductor."""

import pkgutil
import types
from collections.abc import Mapping
from typing import Any

import torch

from devabs.runtime.wrapper_globals import EMPTY_STRIDED, EmptyStrided, assert_tensor_metadata

_HOMES = ("torch", "torch:ops", "torch:_C._dynamo.guards", "math", "cmath")


def _bias_addmm(bias: torch.Tensor, *factors: torch.Tensor, **options: Any) -> torch.Tensor:
    repeats_a_row = len(bias) == 1 or (len(bias) and not bias.stride(0))
    return torch.addmm(bias[0] if repeats_a_row else bias, *factors, **options)


# Stored files name these by their keys.
_OURS = {"extern_kernels.bias_addmm": _bias_addmm, "assert_tensor_metadata": assert_tensor_metadata}


def locate(name: str, value: Any) -> str | None:
    """Return the path that ``resolve`` finds a global by, if it is torch's or the standard library's."""
    if name in _OURS or isinstance(value, EmptyStrided):
        return name
    if isinstance(value, torch._ops._OpNamespace):
        return f"torch:ops.{value.name}"
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch:ops.{value}"
    if isinstance(value, types.ModuleType):
        return value.__name__ if value.__name__ in _HOMES else None
    for home in _HOMES:
        for attribute in (last := name.rpartition(".")[2], f"_{last}", getattr(value, "__name__", last)):
            if vars(pkgutil.resolve_name(home)).get(attribute) is value:
                return f"{home}{'.' if ':' in home else ':'}{attribute}"
    if (
        isinstance(value, types.FunctionType)
        and value.__module__.startswith("torch.")
        and "<" not in value.__qualname__
    ):
        return f"{value.__module__}:{value.__qualname__}"
    return None


def resolve(paths: Mapping[str, str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, path in paths.items():
        holder, _, member = name.rpartition(".")
        scope = vars(found.setdefault(holder, types.SimpleNamespace())) if holder else found
        own = EmptyStrided(path.removeprefix(EMPTY_STRIDED)) if path.startswith(EMPTY_STRIDED) else _OURS.get(path)
        scope[member] = own or pkgutil.resolve_name(path)
    return found


def is_registered(operator: str) -> bool:
    namespace, _, name = operator.partition("::")
    return hasattr(getattr(torch.ops, namespace), name)
