"""What Inductor's generated kernels do to their arguments."""

import ast
import ctypes
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch._inductor import config

from devabs.compat import health

# This is a statement, since Triton drops comments from a kernel's source.
PROLOGUE_MARK = "devabs_waits_for_its_turn = 1"
_TEMPLATE_INPUTS = {"arg_A", "arg_B", "arg_X", "arg_W"}


@dataclass(frozen=True)
class Kernel:
    const: tuple[bool, ...] = ()  # This says whether each argument is only read.
    cannot_fault: bool = False  # Inductor checks each index that data could put out of range, and this has no check.
    programmatic: bool = False
    types: tuple[str, ...] = ()  # These are a C++ kernel's parameters.
    runs_alone: bool = False  # It reports a division by zero through a global that every kernel writes.


def cpp_kernels(module: ast.Module) -> dict[str, Kernel]:
    """Return the C++ kernels that a wrapper module defines."""
    kernels = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), [types, source, *_])):
                kinds, cpp = tuple(ast.literal_eval(types)), ast.unparse(source)
                kernels[name] = Kernel(
                    const=tuple(kind.startswith("const ") for kind in kinds),
                    cannot_fault=config.assert_indirect_indexing and not _may_fail(name, cpp),
                    types=kinds,
                    runs_alone="div_error_flag" in cpp and bool(re.search(r"\bmod\(|divide_integral", cpp)),
                )
    return kernels


def uses_atomics(source: str) -> bool:
    return "atomic_add" in source


def library_of(kernel: Any) -> str | None:
    """Return the file that a loaded C++ kernel is in."""
    return getattr(getattr(kernel, "__self__", None), "__file__", None)


def address_of(kernel: Any) -> int | None:
    function = getattr(ctypes.CDLL(path), "kernel", None) if (path := library_of(kernel)) else None
    return function and ctypes.cast(function, ctypes.c_void_p).value


def _may_fail(name: str, cpp: str) -> bool:
    """Say whether a kernel holds a check, or may divide by an integer that comes from data."""
    truncates = "_div" in name and re.search(r"int\d+_t\*|convert<u?int", cpp)
    return bool(truncates or re.search(r"TORCH_CHECK|\bthrow\b|tmp\d+ % tmp|\bmod\(|divide_", cpp))


def triton_kernel(name: str, kernel: Any, count: int) -> Kernel:
    """Describe one that takes ``count`` arguments. Of a user's kernel, or a choice of several, nothing is known."""
    function = getattr(kernel, "fn", None)
    names, source = getattr(function, "arg_names", ()), getattr(function, "src", None)
    if getattr(kernel, "custom_kernel", False) or hasattr(kernel, "kernels"):
        return Kernel()
    if source is None or not hasattr(kernel, "custom_kernel"):
        health.parsed("kernel arguments", name, f"it is an unknown {type(kernel).__name__}")
        return Kernel()
    grid = len(kernel.inductor_meta.get("extra_launcher_args", ()))  # A template is given its own, last.
    stored = set(kernel.mutated_arg_names) | set(re.findall(r"tl\.(?:store|atomic_\w+)\(\s*(\w+)", source))
    is_short = len(names) + grid < count
    health.parsed("kernel arguments", name, is_short and "it is given more arguments than it names")
    if is_short or (grid and not _is_plain_template(names, stored)):
        return Kernel()
    inputs = {each for each in names if each.startswith("in_ptr") or each in _TEMPLATE_INPUTS} - stored
    const = [each in inputs for each in names[: count - grid]] + [True] * grid
    cannot_fault = config.assert_indirect_indexing and "device_assert" not in source
    return Kernel(tuple(const), cannot_fault, programmatic=PROLOGUE_MARK in source)


def _is_plain_template(names: Sequence[str], stored: set[str]) -> bool:
    """Say whether it is a matmul or a convolution.

    Flex attention follows indices unchecked, and writes from functions of its own.
    """
    known = all(name in _TEMPLATE_INPUTS for name in names if name.startswith("arg_"))
    return known and all("out_ptr" in name for name in stored)
