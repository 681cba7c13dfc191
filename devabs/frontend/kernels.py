"""Which pointers Inductor's generated kernels only read."""

import ast
import re
from typing import Any

_TEMPLATE_INPUTS = {"arg_A", "arg_B", "arg_X", "arg_W"}


def cpp_kernels(module: ast.Module) -> dict[str, list[bool]]:
    """For each C++ kernel that a wrapper module defines, whether each argument is const."""
    kernels = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), [types, *_])):
                kernels[name] = [kind.startswith("const ") for kind in ast.literal_eval(types)]
    return kernels


def triton_constness(kernel: Any, count: int) -> list[bool]:
    """Whether each of ``count`` arguments is only read. Of a user's kernel, or a choice of several, nothing is known."""
    function = getattr(kernel, "fn", None)
    names, source = getattr(function, "arg_names", ()), getattr(function, "src", None)
    if source is None or getattr(kernel, "custom_kernel", True) or len(names) < count:
        return [False] * count
    stored = set(kernel.mutated_arg_names) | set(re.findall(r"tl\.(?:store|atomic_\w+)\(\s*(\w+)", source))
    return [(name.startswith("in_ptr") or name in _TEMPLATE_INPUTS) and name not in stored for name in names[:count]]
