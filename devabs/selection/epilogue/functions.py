"""Rewrites one of Inductor's pointwise Triton kernels as functions that another kernel calls on a tile of its result.

The statements stay as they are, so the values do too. Sizes become arguments, so that like layers share a build.
"""

import ast
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from devabs.frontend.reader.expressions import callee, names
from devabs.selection.generated import NeedsItsGrid, Unparsed, is_size

_HEADER = re.compile(
    r"(?:\s*xnumel = \d+\n)?"
    r"\s*xoffset = tl\.program_id\(0\) \* XBLOCK\n"
    r"\s*xindex = xoffset \+ tl\.arange\(0, XBLOCK\)\[:\]\n"
    r"\s*xmask = (?:xindex < xnumel|tl\.full\(\[XBLOCK\], True, tl\.int1\)(?:\[:\])?)\n"
)
_ELEMENTWISE = re.compile(
    r"float|(tl_math|libdevice)\.\w+|tl\.(where|full|sigmoid|sqrt_rn|div_rn|fma|maximum|minimum)"
    r"|triton_helpers\.(maximum|minimum|div_floor_integer|remainder_integer)"
)
# A tile has too few threads to hide these: GELU as an epilogue made bert 8% slower, and still 5% with the error
# function as a quotient of polynomials.
_SLOW = re.compile(r"libdevice\.(?!(signbit|isnan|isinf|floor|ceil|trunc|nearbyint|exp)$)\w+")
_BOUND_TO_ITS_GRID = re.compile(r"atomic_|device_assert|debug_barrier|tl\.rand|triton_helpers\.(rand|bucketize)")
_MODULES = {"float", "tl", "tl_math", "libdevice", "triton_helpers"}
_ROWS, _COLUMNS = "(row < m)", "(column < n)"
_TEMPLATE = """import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice, math as tl_math


@triton.jit
def fetch(row, column, m, n, more):
    {indices}
    return (row, {loads})


@triton.jit
def finish(total, fetched, row, column, m, n, out, more):
    {indices}
    value = total.to(out.dtype.element_ty)
    {rest}
"""


class Rewritten(NamedTuple):
    text: str
    pointers: list[int]  # These are the kernel's arguments that ``more`` begins with, its sizes too.
    numbers: list[int]  # These are what follows them.


def rewrite(kernel: str, pointers: Sequence[str], taken: int, width: int, keep: bool) -> Rewritten:
    """Rewrite a kernel over the dense matrix that is its argument ``taken``.

    With ``keep``, that matrix is stored too.
    """
    if not (header := _HEADER.search(kernel)):
        raise Unparsed(" ".join(re.findall(r"(?m)^ +(x(?:offset|index|mask) = .*)", kernel)))
    block: Any = ast.parse(f"if True:\n{kernel[header.end() :]}").body[0]
    rewriter = _Rewriter(pointers, taken, width)
    if _BOUND_TO_ITS_GRID.search(kernel, header.end()):
        raise NeedsItsGrid
    for statement in block.body:
        rewriter.statement(statement)
    kept = [f"tl.store(out + xindex, value, {_ROWS} & {_COLUMNS})"] * keep
    text = _TEMPLATE.format(
        indices="\n    ".join(rewriter.indices),
        loads=", ".join(rewriter.loads),
        rest="\n    ".join(kept + rewriter.rest),
    )
    return Rewritten(text, [pointers.index(name) for name in rewriter.others], rewriter.numbers)


def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _Rewriter(ast.NodeTransformer):
    """A value spans only the axes that it varies along, so what belongs to a column is computed once for it."""

    def __init__(self, pointers: Sequence[str], taken: int, width: int) -> None:
        self._taken, self._width = pointers[taken], width
        self.others = [name for name in pointers if name != self._taken]
        self.indices = ["xindex = row * n + column", "xmask = tl.full([1, 1], True, tl.int1)"]
        self.loads: list[str] = []
        self.rest: list[str] = []
        self.numbers: list[int] = []
        self._plain = {"xindex": "xindex"}  # These are variables that are the index, the row or the column.
        both = {_ROWS, _COLUMNS}
        self._axes = {"row": {_ROWS}, "column": {_COLUMNS}, "xindex": both, "value": both, "xmask": set[str]()}
        self._early = {"row", "column", "xindex", "xmask", "more", *_MODULES}  # These are known before the matrix is.

    def statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], value) if re.fullmatch(r"(x|tmp)\d+", name) and name not in self._axes:
                self._check(value)
                before = self._axes_of(value)
                value = self.visit(value)
                is_index = name.startswith("x") and names(value) <= self._early
                self._axes[name] = self._axes_of(value) if is_index else before
                (self.indices if is_index else self.rest).append(f"{name} = {ast.unparse(value)}")
                if is_index:
                    self._early.add(name)
                    self._plain[name] = ast.unparse(value)
            case ast.Expr(ast.Call(_, [address, value, mask], []) as call) if callee(call) == "tl.store":
                for part in call.args:
                    self._check(part)
                if self._axes_of(address) != {_ROWS, _COLUMNS}:
                    raise NeedsItsGrid
                inside = self._mask(address, mask)
                self.rest.append(f"tl.store({self._text(address)}, {self._text(value)}, {inside})")
            case _:
                raise Unparsed(ast.unparse(statement))

    def _check(self, node: ast.expr) -> None:
        if not names(node) <= {*self._axes, *self.others, self._taken, "XBLOCK", *_MODULES}:
            raise NeedsItsGrid

    def _axes_of(self, node: ast.expr) -> set[str]:
        return set().union(*(self._axes.get(name, ()) for name in names(node)))

    def _text(self, node: ast.expr) -> str:
        return ast.unparse(self.visit(node))

    def _mask(self, address: ast.expr, mask: ast.expr) -> str:
        """A tile may reach beyond the matrix, where Inductor's blocks did not."""
        parts = sorted(self._axes_of(address) | self._axes_of(mask))
        if not parts or ast.unparse(mask) not in ("None", "xmask"):
            parts.append(f"({self._text(mask)})")
        return " & ".join(parts)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in (self._taken, "XBLOCK"):
            raise NeedsItsGrid
        if node.id not in self.others:
            return node
        item = f"more[{self.others.index(node.id)}]"
        return _parsed(f"tl.cast({item}, tl.int64)" if is_size(node.id) else item)

    def visit_List(self, node: ast.List) -> ast.expr:
        if ast.unparse(node) not in ("[1]", "[XBLOCK]"):
            raise NeedsItsGrid
        return _parsed("[1, 1]")

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        raise NeedsItsGrid

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        match node:
            case ast.BinOp(ast.Name("xindex"), ast.Mod() | ast.FloorDiv() as operator, ast.Constant(self._width)):
                return _parsed("column" if isinstance(operator, ast.Mod) else "row")
            case ast.BinOp(ast.Constant(int(stride)), ast.Mult(), ast.Name(name)) if self._plain.get(name) == "row":
                self.numbers.append(stride)
                return _parsed(f"more[{len(self.others) + len(self.numbers) - 1}] * row")
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if callee(node) == "tl.load" and len(node.args) <= 2:
            return self._load(node)
        if callee(node) == "tl.broadcast_to" and ast.unparse(node.args[-1]) in ("[1]", "[XBLOCK]"):
            return _parsed(f"tl.broadcast({self._text(node.args[0])}, xmask)[0]")
        if not (_ELEMENTWISE.fullmatch(callee(node)) or getattr(node.func, "attr", None) == "to"):
            raise Unparsed(callee(node))
        if _SLOW.fullmatch(callee(node)) and self._axes_of(node) == {_ROWS, _COLUMNS}:
            raise NeedsItsGrid
        return self.generic_visit(node)

    def _load(self, node: ast.Call) -> ast.expr:
        address, mask, *_ = *node.args, _parsed("None")
        match address:
            case ast.BinOp(ast.Name(self._taken), ast.Add(), ast.Name(index)) if self._plain.get(index) == "xindex":
                if ast.unparse(mask) in ("None", "xmask"):
                    return _parsed("value")
        mask_text = self._mask(address, mask)
        load = ast.Call(node.func, [self.visit(address), _parsed(mask_text)], node.keywords)
        if not names(load) <= {*self._early, "m", "n"}:
            return load
        self.loads.append(ast.unparse(load))
        return _parsed(f"fetched[{len(self.loads)}]")
