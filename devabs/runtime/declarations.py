"""What users have declared about their custom operators."""

from dataclasses import dataclass
from typing import Any

import torch

from devabs.errors import UsageError


@dataclass(frozen=True)
class Declaration:
    overlap: bool = False
    capture: bool | None = None


_declared: dict[str, Declaration] = {}
# Operators that come with torch, and touch nothing but their arguments.
_TORCH_NAMESPACES = {"aten", "prims", "inductor", "mkl", "mkldnn", "onednn", "quantized", "_quantized"}
# These are in the dispatcher's order.
_FOR_ANY_DEVICE = "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd", "CompositeImplicitAutograd", ""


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


def why_not_captured(name: str, device_type: str) -> str | None:
    """Return why a replay could not stand for a call of an operator on this kind of device, or None."""
    declared = declaration_of(name).capture
    if declared is None and has_python_body(name, device_type):
        return _for_its_body(name)
    if name.startswith("aten::_fft_") and device_type != "cpu":
        return f"{name} uses a plan that its library's cache can destroy at any time"
    return f"{name} is declared not to be captured" if declared is False else None


def _for_its_body(name: str) -> str:
    remedy = f"devabs.declare_op({name!r}, capture=True) says that it only launches kernels"
    return f"{name} has a Python body, which a replay would skip ({remedy})"


def only_needs_its_body(name: str, why_uncapturable: str) -> bool:
    """Say whether that is all that keeps a launch out of graphs, and it may run at any time."""
    return why_uncapturable == _for_its_body(name) and declaration_of(name).overlap


def has_python_body(name: str, device_type: str) -> bool:
    """Say whether the kernel that a custom operator has for this kind of device was registered from Python."""
    namespace, _, operator = name.partition("::")
    packet = None if namespace in _TORCH_NAMESPACES else getattr(getattr(torch.ops, namespace), operator, None)
    keys = [torch._C._dispatch_key_for_device(device_type), *_FOR_ANY_DEVICE]
    for overload in packet.overloads() if packet else ():
        full = operator if overload == "default" else f"{operator}.{overload}"
        for key in keys:
            if f"{namespace}/{full}/{key}" in torch.library._impls:
                return True
            if key and torch._C._dispatch_has_kernel_for_dispatch_key(f"{namespace}::{full}", key):
                break
    return False


def current() -> frozenset[tuple[str, Declaration]]:
    """Return a value that changes whenever a declaration does."""
    return frozenset(_declared.items())
