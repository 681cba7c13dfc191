"""What users have declared about their custom operators."""

from dataclasses import dataclass
from typing import Any

import torch

from devabs.errors import UsageError


@dataclass(frozen=True)
class Declaration:
    overlap: bool = False
    capture: bool = True


_declared: dict[str, Declaration] = {}
# Operators that come with torch, and touch nothing but their arguments.
_TORCH_NAMESPACES = {"aten", "prims", "inductor", "mkl", "mkldnn", "onednn", "quantized", "_quantized"}


def declare(op: Any, declaration: Declaration) -> None:
    name = op if isinstance(op, str) else getattr(op, "_qualname", None) or getattr(op, "_qualified_op_name", None)
    if isinstance(op, torch._ops.OpOverload):
        name = op._schema.name
    namespace, _, operator = (name or "").partition("::")
    if not (operator and hasattr(getattr(torch.ops, namespace), operator)):
        raise UsageError(
            f"{op!r} is not a registered operator. Pass what torch.library.custom_op returned, "
            "a torch.ops operator, or a name such as 'mylib::myop'."
        )
    _declared[f"{namespace}::{operator}"] = declaration


def declaration_of(name: str) -> Declaration:
    return _declared.get(name) or Declaration(overlap=name.partition("::")[0] in _TORCH_NAMESPACES)


def current() -> frozenset[tuple[str, Declaration]]:
    """A value that changes whenever a declaration does."""
    return frozenset(_declared.items())
