"""Finds the inputs that a wrapper only reads as numbers, and rewrites it to take those numbers.

Under ``dynamic=True``, Dynamo passes each Python float, such as a norm's epsilon, as a tensor on the host.
"""

import ast
from collections.abc import Container, Sequence

import torch

from devabs.frontend.reader.expressions import callee, function_named, names


class TakeNumbers(ast.NodeTransformer):
    """Puts ``number`` for ``name.item()``, or else the name itself, and drops the checks of those names' layouts."""

    def __init__(self, inputs: Container[str], number: ast.expr | None = None) -> None:
        self._inputs, self._number = inputs, number

    def _is_input(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id in self._inputs

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Attribute(tensor, "item"), [], []) if self._is_input(tensor):
                return self._number or tensor
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        match node.value if callee(node.value).startswith("assert_") else None:
            case ast.Call(_, [tensor, *_]) if self._is_input(tensor):
                return ast.copy_location(ast.Pass(), node)
            case ast.Call(_, [ast.Tuple(tensors), ast.Tuple(sizes), ast.Tuple(strides), *_]):
                kept = [not self._is_input(tensor) for tensor in tensors]
                for column in (tensors, sizes, strides):
                    column[:] = [item for item, keep in zip(column, kept, strict=True) if keep]
                return node if tensors else ast.copy_location(ast.Pass(), node)
        return self.generic_visit(node)


def inputs_of(function: ast.FunctionDef) -> list[str]:
    for statement in function.body:
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Name("args")):
                return list(map(ast.unparse, targets))
    return []


def names_of_numbers(function: ast.FunctionDef, args: Sequence[object]) -> set[str]:
    """Return the inputs that it would ask for their item, and that are given as numbers."""
    given = {name for name, value in zip(inputs_of(function), args) if isinstance(value, int | float)}
    return given and given & {ast.unparse(n.value) for n in ast.walk(function) if isinstance(n, ast.Attribute)}


def find(source: str, name: str, args: Sequence[object]) -> list[int]:
    """Return the positions of the host's tensors of which a function wants no more than the value."""
    if not any(map(_holds_a_number, args)):
        return []
    function = function_named(name, ast.parse(source))
    on_host = {name: position for position, name in enumerate(inputs_of(function)) if _holds_a_number(args[position])}
    for node in ast.walk(TakeNumbers(on_host, ast.Constant(0)).visit(function)):
        if isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple):  # A forward saves them as they are.
            node.value.elts = [result for result in node.value.elts if not isinstance(result, ast.Name)]
    return sorted(on_host[name] for name in on_host.keys() - names(function))


def _holds_a_number(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and not (value.dim() or value.is_complex())
