"""Matches a call in Inductor's wrapper to one overload of an operator, as Python would on each call."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from devabs.cpp.scalars import untranslatable
from devabs.frontend.reader.calls import look_up
from devabs.ir.operands import LibraryCall, MethodCall, Operand, View

# The classes of value that each kind of parameter takes.
_ACCEPTS: dict[str, Any] = {
    "TensorType": torch.Tensor,
    "IntType": int,
    "SymIntType": int,
    "FloatType": int | float,
    "NumberType": int | float | complex,
    "BoolType": bool,
    "StringType": str,
    "DeviceObjType": torch.device,
    "ScalarTypeType": torch.dtype,
    "LayoutType": torch.layout,
    "MemoryFormatType": torch.memory_format,
}


class Matched(NamedTuple):
    schema: Any
    given: list[Operand | None]  # There is one for each parameter, and None leaves it at its default.


def match(
    call: LibraryCall | MethodCall, namespace: Mapping[str, Any], example: Callable[[Operand], object]
) -> Matched:
    """``example`` gives a value of an expression's class."""
    op, positional = _operator(call, namespace)
    keywords = dict(call.kwargs)
    is_exact = isinstance(op, torch._ops.OpOverload)
    for overload in [op] if is_exact else [getattr(op, name) for name in op.overloads()]:
        schema = overload._schema
        names = [parameter.name for parameter in schema.arguments if not parameter.kwarg_only]
        given = {**dict(zip(names, positional)), **keywords}
        if len(given) < len(positional) + len(keywords) or not given.keys() <= {a.name for a in schema.arguments}:
            continue
        fits = (
            is_exact or _fits(example(given[a.name]), a.real_type) if a.name in given else a.has_default_value()
            for a in schema.arguments
        )
        if all(fits) and torch._C._dispatch_has_kernel(overload.name()):
            return Matched(schema, [given.get(parameter.name) for parameter in schema.arguments])
    raise untranslatable(call)


def _operator(call: LibraryCall | MethodCall, namespace: Mapping[str, Any]) -> tuple[Any, list[Operand]]:
    positional = list(call.args)
    if isinstance(call, MethodCall):
        op, positional = (
            call.method.endswith("_") and getattr(torch.ops.aten, call.method, None),
            [call.tensor, *positional],
        )
    elif call.function == "extern_kernels.bias_addmm":
        op, positional[0] = torch.ops.aten.addmm, _bias(positional[0])
    else:
        op = look_up(call.function, namespace)
        if op is getattr(torch._C._VariableFunctions, own := getattr(op, "__name__", ""), ...):  # bmm_dtype is bmm.
            op = getattr(torch.ops.aten, own)
    if not isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        raise untranslatable(call)
    return op, positional


def _bias(node: Operand) -> Operand:
    """Inductor's ``bias_addmm`` passes one row of a bias that repeats it."""
    match node:
        case View(base, [rows, columns], [row_stride, stride], offset) if row_stride == 0 or rows == 1:
            return View(base, (columns,), (stride,), offset)
    raise untranslatable(node)


def _fits(value: object, kind: Any) -> bool:
    if kind.kind() == "OptionalType":
        return value is None or _fits(value, kind.getElementType())
    if kind.kind() == "ListType":
        return isinstance(value, list | tuple) and all(_fits(item, kind.getElementType()) for item in value)
    return isinstance(value, _ACCEPTS.get(kind.kind(), ()))
