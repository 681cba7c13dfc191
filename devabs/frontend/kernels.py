"""What Inductor's generated kernels do to their arguments."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from torch._inductor import config

from devabs.frontend import prologue

_TEMPLATE_INPUTS = {"arg_A", "arg_B", "arg_X", "arg_W"}


@dataclass(frozen=True)
class Kernel:
    const: tuple[bool, ...] = ()  # whether each argument is only read
    total: bool = False  # Inductor checks each index that data could put out of range, and this has no check
    early: bool = False


def cpp_kernels(module: ast.Module) -> dict[str, Kernel]:
    """The C++ kernels that a wrapper module defines."""
    kernels = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), [types, source, *_])):
                const = tuple(kind.startswith("const ") for kind in ast.literal_eval(types))
                kernels[name] = Kernel(
                    const, config.assert_indirect_indexing and not _may_fail(name, ast.unparse(source))
                )
    return kernels


def _may_fail(name: str, cpp: str) -> bool:
    """Whether a kernel holds a check, or may divide by an integer that comes from data."""
    truncates = "_div" in name and re.search(r"int\d+_t\*|convert<u?int", cpp)
    return bool(truncates or re.search(r"TORCH_CHECK|\bthrow\b|tmp\d+ % tmp|\bmod\(|divide_", cpp))


def triton_kernel(kernel: Any, count: int) -> Kernel:
    """Describe one that takes ``count`` arguments. Of a user's kernel, or a choice of several, nothing is known."""
    function = getattr(kernel, "fn", None)
    names, source = getattr(function, "arg_names", ()), getattr(function, "src", None)
    if source is None or getattr(kernel, "custom_kernel", True) or len(names) < count:
        return Kernel()
    stored = set(kernel.mutated_arg_names) | set(re.findall(r"tl\.(?:store|atomic_\w+)\(\s*(\w+)", source))
    const = [(name.startswith("in_ptr") or name in _TEMPLATE_INPUTS) and name not in stored for name in names[:count]]
    # Other templates, such as flex attention's, follow tables of indices unchecked.
    known = all(name in _TEMPLATE_INPUTS for name in names if name.startswith("arg_"))
    total = config.assert_indirect_indexing and known and "device_assert" not in source
    return Kernel(tuple(const), total, early=prologue.MARK in source)
