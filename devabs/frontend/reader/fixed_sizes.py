"""Rewrites a wrapper whose sizes vary into the one that Inductor would have written for one call's sizes."""

import ast
import math
from collections.abc import Sequence

import torch

from devabs.frontend.reader.expressions import callee, is_arithmetic, names
from devabs.frontend.reader.host_numbers import inputs_of


class _Fold(ast.NodeTransformer):
    def __init__(self, numbers: dict[str, object]) -> None:
        self._numbers = numbers

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_known = node.id in self._numbers and isinstance(node.ctx, ast.Load)
        return ast.copy_location(ast.Constant(self._numbers[node.id]), node) if is_known else node  # type: ignore[arg-type]

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        match self.generic_visit(node):
            case ast.Assign([ast.Name(name)], ast.Constant(int(value))):
                self._numbers[name] = value
                return ast.copy_location(ast.Pass(), node)
        return node

    def _folded(self, node: ast.expr) -> ast.expr:
        self.generic_visit(node)
        calls = (callee(each) for each in ast.walk(node) if isinstance(each, ast.Call))
        if not all(map(is_arithmetic, calls)) or not names(node) <= {"math", "torch", "min", "max", "int"}:
            return node
        value = eval(ast.unparse(node), {"math": math, "torch": torch})
        return ast.copy_location(ast.Constant(value), node) if type(value) is int and value >= 0 else node

    visit_BinOp = visit_Call = visit_IfExp = _folded


def fix(function: ast.FunctionDef, args: Sequence[object]) -> frozenset[str]:
    """Put the sizes among these arguments in the place of their names, and return those."""
    sizes: dict[str, object] = {name: value for name, value in zip(inputs_of(function), args) if type(value) is int}
    _Fold(dict(sizes)).visit(function)
    return frozenset(sizes)
