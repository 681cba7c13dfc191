"""Recognises the kinds of call in Inductor's wrapper."""

import ast
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import torch

from devabs.frontend.reader import generated
from devabs.frontend.reader.expressions import IN_RANGE, SUBGRAPH, callee, constant, is_pure, names
from devabs.frontend.reader.operators import Behaviour, behaviour, cannot_fault

Arguments = dict[int | str, ast.expr]


def describe_call(
    call: ast.Call,
    namespace: Mapping[str, Any],
    cpp: Mapping[str, generated.Kernel],
    tensors: Container[str],
    device_type: str,
) -> tuple[Behaviour, Arguments] | None:
    """Return what a call does and its arguments, or None if it is not understood."""
    name, positional = callee(call), list(call.args)
    method = call.func.attr if isinstance(call.func, ast.Attribute) else ""
    if isinstance(call.func, ast.Attribute) and any(variable in tensors for variable in names(call.func)):
        name, positional = f"aten.{method}", [call.func.value, *positional]
        if not method.endswith("_"):
            return None
    keywords = {keyword.arg or "**": keyword.value for keyword in call.keywords}
    arguments: Arguments = {**dict(enumerate(positional)), **keywords}  # type: ignore[dict-item]
    if "**" in keywords or not all(is_pure(argument, tensors) for argument in arguments.values()):
        return None

    if name in cpp:
        return _kernel(name, cpp[name], len(positional), arguments), arguments
    if method == "run" and "stream" in keywords and (kernel := name.removesuffix(".run")) in namespace:
        return _kernel(
            kernel, generated.triton_kernel(kernel, namespace[kernel], len(positional)), len(positional), arguments
        ), arguments
    if name.removeprefix(SUBGRAPH).isdigit():
        return Behaviour(name, returns_views=True), arguments
    if name.startswith("extern_kernels."):
        return Behaviour(method, written=frozenset({"out"}), cannot_fault=cannot_fault(method)), arguments
    if isinstance(
        op := look_up(name, {"aten": torch.ops.aten} if name.startswith("aten.") else namespace),
        torch._ops.OpOverload | torch._ops.OpOverloadPacket,
    ):
        constants = {key: constant(value) for key, value in keywords.items()}
        described = behaviour(op, [constant(argument) for argument in positional], constants, device_type)
        if constants.get("generator") is not None:
            described = replace(described, random=True, uncapturable=f"{described.name} is given a generator")
        return replace(described, cannot_fault=True) if name.startswith(f"{IN_RANGE}.") else described, arguments
    return None


def _kernel(name: str, kernel: generated.Kernel, count: int, arguments: Arguments) -> Behaviour:
    read_only = {position for position, is_const in enumerate(kernel.const) if is_const and len(kernel.const) == count}
    return Behaviour(
        name,
        written=frozenset(arguments.keys() - read_only),
        cannot_fault=kernel.cannot_fault,
        programmatic=kernel.programmatic,
    )


def look_up(dotted: str, namespace: Mapping[str, Any]) -> object:
    first, *rest = dotted.split(".")
    found = namespace.get(first)
    for part in rest:
        found = getattr(found, part, None)
    return found
