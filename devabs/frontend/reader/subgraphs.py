"""Writes out the subgraphs that a wrapper always calls, so that their launches are planned with the rest.

Inductor makes such a function for a ``nested_compile_region``, and for a matmul that ``max_autotune`` splits. Left as
a call, it would be host code, which cuts the captured graph in two and joins every stream.
"""

import ast
import copy
import itertools
from collections import Counter

from devabs.frontend.reader.expressions import FROM_DATA, REALIGNERS, SIZE, Substitute, callee, names


def inline(function: ast.FunctionDef, subgraphs: dict[str, ast.FunctionDef]) -> None:
    """Rewrite ``function``. Calls in its branches and loops stay."""
    if subgraphs.keys() & names(function):
        _Inliner(subgraphs).rewrite(function)


class _Inliner:
    def __init__(self, subgraphs: dict[str, ast.FunctionDef]) -> None:
        self._subgraphs, self._numbers = subgraphs, itertools.count()

    def rewrite(self, function: ast.FunctionDef) -> None:
        items: dict[str, ast.expr] = {}
        function.body = self._block(function.body, _Uses(function), items)
        _TakeItems(items).visit(function)

    def _block(self, body: list[ast.stmt], uses: "_Uses", items: dict[str, ast.expr]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for statement in body:
            match [*done[-1:], statement]:
                case [*_, ast.Delete()]:  # We plan memory.
                    continue
                case [*_, ast.With() as block]:
                    block.body = self._block(block.body, uses, items)
                case [
                    ast.Assign([ast.Name(listed)], ast.List(arguments)),
                    ast.Assign([target], ast.Call(ast.Name(name), [ast.Name(passed)])),
                ] if listed == passed and uses.only_takes_apart(target) and (found := self._copy(name, arguments)):
                    done[-1:], results = found
                    if isinstance(target, ast.Tuple):
                        done += _assigning(target.elts, results, statement)
                    else:
                        whole = ast.unparse(target)
                        done = [earlier for earlier in done if _placeholder(earlier) != whole]
                        items |= {f"{whole}[{position}]": result for position, result in enumerate(results)}
                    continue
            done.append(statement)
        return done

    def _copy(self, name: str, arguments: list[ast.expr]) -> tuple[list[ast.stmt], list[ast.expr]] | None:
        """Return one call's statements and results, under names of their own."""
        if name not in self._subgraphs or not _is_straight(self._subgraphs[name]):
            return None
        self.rewrite(subgraph := copy.deepcopy(self._subgraphs[name]))
        number = next(self._numbers)
        renamed = {local: ast.Name(f"{local}_of{number}", ast.Load()) for local in names(subgraph, ast.Store)}
        match Substitute(renamed).visit(subgraph).body:
            case [ast.Assign([ast.Tuple(inputs)], ast.Name("args")) as first, *body, ast.Return(ast.Tuple(results))]:
                return [*_assigning(inputs, arguments, first), *body], results
        return None


def _is_straight(subgraph: ast.FunctionDef) -> bool:
    """Say whether it has no loop and no branch, and is given every size that it uses.

    The reader knows sizes by name.
    """
    for node in ast.walk(subgraph):
        match node:
            case ast.Assign([ast.Name(name)], value) if SIZE.fullmatch(name) and not isinstance(value, ast.Name):
                return False
            case ast.If(_, [ast.Raise()], []):
                continue
            case ast.If() | ast.While() | ast.For():
                return False
        if callee(node) in REALIGNERS or callee(node).endswith(".item"):
            return False
    return not any(map(FROM_DATA.fullmatch, names(subgraph, ast.Store)))


def _assigning(targets: list[ast.expr], values: list[ast.expr], place: ast.stmt) -> list[ast.stmt]:
    return [ast.copy_location(ast.Assign([name], value), place) for name, value in zip(targets, values, strict=True)]


def _placeholder(statement: ast.AST) -> str | None:
    """Return the name in ``name = [None] * count``, which comes ahead of a call."""
    match statement:
        case ast.Assign([ast.Name(name)], ast.BinOp(ast.List([ast.Constant(None)]), ast.Mult())):
            return name
    return None


class _Uses:
    def __init__(self, function: ast.FunctionDef) -> None:
        self._stores, self._whole_reads = Counter[str](), Counter[str]()
        for node in ast.walk(function):
            match node:
                case ast.Name(name, ast.Store()):
                    self._stores[name] += 1
                case ast.Name(name, ast.Load()):
                    self._whole_reads[name] += 1
                case ast.Subscript(ast.Name(name), ast.Constant(int()), ast.Load()):
                    self._whole_reads[name] -= 1
                case _ if whole := _placeholder(node):
                    self._stores[whole] -= 1

    def only_takes_apart(self, target: ast.expr) -> bool:
        """Say whether a call's results are assigned once and used one by one. A loop assigns its condition's again."""
        if isinstance(target, ast.Tuple):
            return all(self._stores[ast.unparse(item)] == 1 for item in target.elts)
        return self._stores[whole := ast.unparse(target)] == 1 and not self._whole_reads[whole]


class _TakeItems(ast.NodeTransformer):
    def __init__(self, items: dict[str, ast.expr]) -> None:
        self._items = items

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        found = self._items.get(ast.unparse(node))
        return copy.deepcopy(found) if found else self.generic_visit(node)
