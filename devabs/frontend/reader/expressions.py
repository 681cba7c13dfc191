"""Small questions about expressions in Inductor's wrapper."""

import ast
import math
import re
from collections.abc import Container, Iterator, Mapping

from devabs.ir.region import Region

# How Inductor names the sizes that a function is given, and the numbers that it reads from data.
SIZE, FROM_DATA = re.compile(r"s\d+"), re.compile(r"(u|z|zf|zu|zuf)\d+")
REALIGNERS = "copy_if_misaligned", "copy_misaligned"  # The second is torch 2.12's name.
# By these names the second tier calls ATen's view operators, takes their items, and calls a backend's subgraphs.
VIEW, VIEW_ITEM, SUBGRAPH = "view", "view_item", "subgraph"
IN_RANGE = "in_range"  # This stands for ``torch.ops`` in a lookup whose indices cannot be out of range.


class Unreadable(Exception):
    """The wrapper does something that cannot be put in a program, even as a barrier."""


def function_named(name: str, module: ast.Module) -> ast.FunctionDef:
    found = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == name]
    if len(found) != 1:
        raise Unreadable(f"it has no plain function {name}")
    return found[0]


def names(node: ast.AST, context: type = ast.Load) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def callee(node: ast.AST) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def constant(node: ast.AST) -> object:
    """Return a literal's value, or the node itself, which equals no value."""
    return node.value if isinstance(node, ast.Constant) else node


class Substitute(ast.NodeTransformer):
    """Writes views, aliases and sizes out where they are used, and drops ``del``, since we plan memory."""

    def __init__(self, values: Mapping[str, ast.expr]) -> None:
        self.values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        value = self.values.get(node.id, node)
        if value is node or isinstance(node.ctx, ast.Load):
            return value
        if not isinstance(value, ast.Name):
            raise Unreadable(f"it assigns {node.id} twice")
        return ast.Name(value.id, node.ctx)

    def visit_Delete(self, node: ast.Delete) -> ast.stmt:
        return ast.Pass()


def is_symbol(name: str) -> bool:
    return bool(SIZE.fullmatch(name) or FROM_DATA.fullmatch(name))


def is_view(node: ast.AST) -> bool:
    return (name := callee(node)) in ("reinterpret_tensor", "aten.view.dtype", VIEW_ITEM) or name.startswith(f"{VIEW}.")


def is_pure(node: ast.AST, tensors: Container[str]) -> bool:
    """Say whether an expression only names, views or lists tensors, or computes with sizes."""
    if isinstance(node, ast.Name) or not any(name in tensors for name in names(node)):
        return all(map(_is_pure_call, (n for n in ast.walk(node) if isinstance(n, ast.Call))))
    if isinstance(node, ast.Call) and is_view(node):
        return all(is_pure(argument, tensors) for argument in node.args)
    return isinstance(node, ast.Tuple | ast.List) and all(is_pure(item, tensors) for item in node.elts)


def is_arithmetic(function: str) -> bool:
    return function in ("min", "max", "abs", "int", "float", "bool", "round") or function.startswith(
        ("math.", "torch.sym_")
    )


def _is_pure_call(call: ast.Call) -> bool:
    return is_view(call) or is_arithmetic(name := callee(call)) or name in ("complex", "device", "torch.device")


def operands(node: ast.expr, tensors: Container[str]) -> Iterator[tuple[ast.expr, Region]]:
    """Yield each tensor in a pure expression, with its region."""
    if isinstance(node, ast.Tuple | ast.List):
        for item in node.elts:
            yield from operands(item, tensors)
    elif (region := _region(node)) and region.buffer in tensors:
        yield node, region


def _region(node: ast.AST) -> Region | None:
    shape: list[ast.expr] = []
    offset: int | None = 0
    while isinstance(node, ast.Call) and is_view(node):
        step = constant(node.args[3]) if callee(node) == "reinterpret_tensor" else None
        offset = offset + step if offset is not None and isinstance(step, int) else None
        shape, node = shape or node.args[1:3], node.args[0]
    if not isinstance(node, ast.Name):
        return None
    match shape:
        case [ast.Tuple(sizes), ast.Tuple(strides)] if offset is not None:
            return Region(node.id, offset, tuple(map(_dimension, sizes, strides)))
    return Region(node.id)


def _dimension(size: ast.expr, stride: ast.expr) -> tuple[int | None, int]:
    count = constant(size)
    known = isinstance(count, int) and (count <= 1 or isinstance(stride, ast.Constant))
    return count if isinstance(count, int) and known else None, _divisor(stride)


def _divisor(node: ast.expr) -> int:
    """Return a number that the expression is a multiple of, whatever its symbols are."""
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.BinOp(left, ast.Mult(), right):
            return _divisor(left) * _divisor(right)
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return math.gcd(_divisor(left), _divisor(right))
    return 1
