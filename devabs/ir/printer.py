"""Prints operands and statements as Python."""

import ast
import textwrap
from collections.abc import Iterable

from devabs.ir.operands import (
    RAW_STREAM,
    Bitcast,
    Buffer,
    Constant,
    Empty,
    Global,
    Item,
    Items,
    LibraryCall,
    MethodCall,
    Operand,
    SizeOp,
    Source,
    Symbol,
    View,
)
from devabs.ir.statements import (
    AlignmentCheck,
    Assign,
    BinaryCall,
    CppCall,
    If,
    LayoutCheck,
    OwnCall,
    SizeCheck,
    Statement,
    TritonCall,
    walk,
)

_LOOSEST_FIRST = ["if", "or", "and", "not", "== != < <= > >=", "+ -", "* / // %", "neg", "**"]
_BINDING = {operator: level for level, group in enumerate(_LOOSEST_FIRST) for operator in group.split()}
_ATOM = len(_LOOSEST_FIRST)


def python(node: Operand | Statement, stream: str = RAW_STREAM) -> str:
    match node:
        case int():
            return str(node)
        case Buffer(name) | Symbol(name) | Global(name):
            return name
        case Constant(value):
            return ast.unparse(ast.Constant(value))  # type: ignore[arg-type]
        case Items(values, is_list):
            return f"[{listed(values)}]" if is_list else f"({listed(values)}{',' * (len(values) == 1)})"
        case Item(whole, index):
            return f"{python(whole)}[{index}]"
        case SizeOp(operator, operands) if operator in _BINDING:
            return _operation(operator, operands)
        case MethodCall(tensor, method, args, kwargs):
            return python(LibraryCall(f"{python(tensor)}.{method}", args, kwargs))
        case Assign(target, value):
            return f"{target} = {python(value)}"
        case SizeCheck(failed, message):
            return f"if {python(failed)}:\n    raise RuntimeError({message!r})"
        case If(test, then, otherwise):
            first, second = ("\n".join(python(each, stream) for each in part) for part in (then, otherwise))
            return f"if {python(test)}:\n{textwrap.indent(first, '    ')}\nelse:\n{textwrap.indent(second, '    ')}"
        case Source(text, paths):
            return text.replace(f"stream={RAW_STREAM}", f"stream={stream}") if RAW_STREAM in paths else text
    call = _as_call(node, stream)
    assert call, f"{node!r} is no part of a program"
    named = (f"{name}={python(value)}" for name, value in call.kwargs)
    return f"{call.function}({', '.join([*map(python, call.args), *named])})"


def listed(operands: Iterable[Operand]) -> str:
    return ", ".join(map(python, operands))


def globals_of(node: object) -> set[str]:
    """Return the paths that its text looks up in the namespace. Of a ``Source``, the variables are among them."""
    found = set[str]()
    for part in walk(node):
        if isinstance(part, Global | Source):
            found |= part.paths if isinstance(part, Source) else {part.path}
        elif call := _as_call(part, RAW_STREAM):
            found.add(call.function)
    return found


def _as_call(node: object, stream: str) -> LibraryCall | None:
    on_stream = (("stream", Symbol(stream)),)
    match node:
        case LibraryCall():
            return node
        case View(base, sizes, strides, offset):
            return LibraryCall("reinterpret_tensor", (base, Items(sizes), Items(strides), offset))
        case Bitcast(base, dtype):
            return LibraryCall("aten.view.dtype", (base, dtype))
        case Empty(place, sizes, strides, dtype):
            return LibraryCall(f"empty_strided_{place}", (Items(sizes), Items(strides), dtype))
        case SizeOp(function, operands) if function not in _BINDING:
            return LibraryCall(function, operands)
        case TritonCall(kernel, args):
            return LibraryCall(f"{kernel}.run", args, on_stream)
        case BinaryCall(kernel, grid, args):
            return LibraryCall(kernel, (*grid, *args), on_stream)
        case CppCall(kernel, args):
            return LibraryCall(kernel, args)
        case OwnCall(kernel, groups):
            return LibraryCall(kernel, tuple(map(Items, groups)))
        case LayoutCheck(tensor, sizes, strides, None, origin):
            return _check("assert_size_stride", origin, tensor, Items(sizes), Items(strides))
        case LayoutCheck(tensor, sizes, strides, dtype, origin) if dtype is not None:
            return _check("assert_tensor_metadata", origin, tensor, Items(sizes), Items(strides), dtype)
        case AlignmentCheck(tensor, alignment, origin):
            return _check("assert_alignment", origin, tensor, alignment)
    return None


def _check(function: str, origin: str | None, *args: Operand) -> LibraryCall:
    return LibraryCall(function, args if origin is None else (*args, Constant(origin)))


def _operation(operator: str, operands: tuple[Operand, ...]) -> str:
    level = _BINDING[operator]
    if operator == "if":
        test, then, otherwise = operands
        return f"{_bound(then, level + 1)} if {_bound(test, level + 1)} else {_bound(otherwise, level)}"
    if len(operands) == 1:
        return ("-" if operator == "neg" else "not ") + _bound(operands[0], level)
    chains = _BINDING["+"] <= level <= _BINDING["*"]  # These associate to the left.
    first, *rest = operands
    return f" {operator} ".join([_bound(first, level + (not chains)), *(_bound(each, level + 1) for each in rest)])


def _bound(operand: Operand, least: int) -> str:
    """Put it in parentheses, unless it binds as tightly as this."""
    is_negative = isinstance(operand, int) and operand < 0
    own = _BINDING.get("neg" if is_negative else operand.operator if isinstance(operand, SizeOp) else "", _ATOM)
    return python(operand) if own >= least else f"({python(operand)})"
