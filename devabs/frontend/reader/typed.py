"""Turns Python's syntax into the IR. What has no form there stays text."""

import ast
from collections.abc import Callable, Iterable, Mapping

from devabs.frontend.reader.expressions import constant, is_arithmetic, names
from devabs.frontend.reader.generated import Kernel
from devabs.ir.operands import (
    RAW_STREAM,
    Bitcast,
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
    View,
)
from devabs.ir.statements import AlignmentCheck, Assign, CppCall, LayoutCheck, SizeCheck, Statement, TritonCall

Lookup = Callable[[str], Operand | None]  # It gives a variable, or None for a global.

_OPERATORS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*"}
_OPERATORS |= {ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**"}
_OPERATORS |= {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_OPERATORS |= {ast.And: "and", ast.Or: "or", ast.Not: "not", ast.USub: "neg"}


def statements(node: ast.stmt, lookup: Lookup, cpp: Mapping[str, Kernel]) -> tuple[Statement, ...]:
    """Return a statement's IR. A grouped check becomes several statements."""
    match node:
        case ast.Expr(
            ast.Call(ast.Attribute(ast.Name(kernel), "run"), args, [ast.keyword("stream", ast.Name(stream))])
        ):
            if stream == RAW_STREAM:
                return (TritonCall(kernel, _each(args, lookup)),)
        case _ if RAW_STREAM in names(node):
            pass
        case ast.Assign([ast.Name(target)], value):
            return (Assign(target, operand(value, lookup)),)
        case ast.If(test, [ast.Raise(ast.Call(ast.Name("RuntimeError"), [ast.Constant(str(message))], []), None)], []):
            return (SizeCheck(operand(test, lookup), message),)
        case ast.Expr(ast.Call(ast.Name(kernel), args, [])) if kernel in cpp:
            return (CppCall(kernel, _each(args, lookup), cpp[kernel].types, cpp[kernel].runs_alone),)
        case ast.Expr(value) if isinstance(call := operand(value, lookup), LibraryCall | MethodCall):
            return _checks(call) or (call,)
    return (_source(node),)


def _checks(call: LibraryCall | MethodCall) -> tuple[Statement, ...]:
    if not isinstance(call, LibraryCall) or call.kwargs:
        return ()
    args, origin = call.args, None
    if args and isinstance(last := args[-1], Constant) and isinstance(last.value, str):
        args, origin = args[:-1], last.value
    match call.function, args:
        case "assert_size_stride", [tensor, Items(sizes), Items(strides)]:
            return (LayoutCheck(tensor, sizes, strides, None, origin),)
        case "assert_tensor_metadata", [tensor, Items(sizes), Items(strides), dtype]:
            return (LayoutCheck(tensor, sizes, strides, dtype, origin),)
        case "assert_alignment", [tensor, int(alignment)]:
            return (AlignmentCheck(tensor, alignment, origin),)
        case "assert_size_stride_grouped", [Items(tensors), Items(sizes), Items(strides)]:
            singles = (LibraryCall("assert_size_stride", each + call.args[3:]) for each in zip(tensors, sizes, strides))
            return tuple(check for single in singles for check in _checks(single) or (single,))
    return ()


def operand(node: ast.expr, lookup: Lookup) -> Operand:
    found = _operand(node, lookup)
    return _source(node) if found is None else found


def _each(nodes: Iterable[ast.expr], lookup: Lookup) -> tuple[Operand, ...]:
    return tuple(operand(node, lookup) for node in nodes)


def _operand(node: ast.expr, lookup: Lookup) -> Operand | None:
    def operation(operator: ast.AST | str, *parts: ast.expr) -> SizeOp | None:
        name, operands = _OPERATORS.get(type(operator), operator), _each(parts, lookup)
        is_known = isinstance(name, str) and not any(isinstance(each, Source) for each in operands)
        return SizeOp(str(name), operands) if is_known else None

    match node:
        case ast.Constant(value):
            return value if type(value) is int else Constant(value)
        case ast.Name(name) if (variable := lookup(name)) is not None:
            return variable
        case ast.Name() | ast.Attribute() if path := _global(node, lookup):
            return Global(path)
        case ast.Tuple(items) | ast.List(items):
            return Items(_each(items, lookup), isinstance(node, ast.List))
        case ast.Subscript(ast.Name() as whole, index) if type(position := constant(index)) is int:
            return Item(operand(whole, lookup), position)
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            return operation(operator, left, right)
        case ast.UnaryOp(sign, value):
            return operation(sign, value)
        case ast.BoolOp(joint, values):
            return operation(joint, *values)
        case ast.IfExp(test, then, otherwise):
            return operation("if", test, then, otherwise)
        case ast.Call(function, args, keywords) if all(keyword.arg for keyword in keywords):
            kwargs = tuple((str(keyword.arg), operand(keyword.value, lookup)) for keyword in keywords)
            if path := _global(function, lookup):
                return (
                    operation(path, *args)
                    if is_arithmetic(path) and not kwargs
                    else _call(LibraryCall(path, _each(args, lookup), kwargs))
                )
            if isinstance(function, ast.Attribute) and isinstance(function.value, ast.Name | ast.Call | ast.Subscript):
                return MethodCall(operand(function.value, lookup), function.attr, _each(args, lookup), kwargs)
    return None


def _call(call: LibraryCall) -> Operand:
    match call:
        case LibraryCall("reinterpret_tensor", [base, Items(sizes), Items(strides), offset], ()):
            return View(base, sizes, strides, offset)
        case LibraryCall("aten.view.dtype", [base, dtype], ()):
            return Bitcast(base, dtype)
        case LibraryCall(function, [Items(sizes), Items(strides), dtype], ()) if function.startswith("empty_strided_"):
            return Empty(function.removeprefix("empty_strided_"), sizes, strides, dtype)
        case LibraryCall(
            "empty_strided", [Items(sizes), Items(strides)], [("device", Constant(place)), ("dtype", dtype)]
        ):
            return Empty(str(place), sizes, strides, dtype) if str(place).isidentifier() else call
    return call


def _path(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Load()):
            return name
        case ast.Attribute(value, attribute) if path := _path(value):
            return f"{path}.{attribute}"
    return None


def _global(node: ast.expr, lookup: Lookup) -> str | None:
    return path if (path := _path(node)) and lookup(path.partition(".")[0]) is None else None


def _source(node: ast.AST) -> Source:
    own = names(node, ast.Store)
    paths = (path for part in ast.walk(node) if (path := _path(part)) and path.partition(".")[0] not in own)
    return Source(ast.unparse(node), frozenset(paths))


def parsed(text: str, values: Mapping[str, Operand]) -> Operand:
    """Return an expression with these values for its variables."""
    return operand(ast.parse(text, mode="eval").body, values.get)
