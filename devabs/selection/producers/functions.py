"""Rewrites one of Inductor's Triton kernels as a function that another kernel calls for the elements that it needs.

The statements stay as they are. A pointwise kernel gives any elements, and a reduction over one row gives that row.
"""

import ast
import re
from collections.abc import Iterator, Sequence

from devabs.frontend.reader.expressions import callee, names
from devabs.selection.generated import NeedsItsGrid, Unparsed

_TEMPLATE = """import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice, math as tl_math


@triton.jit
def produce(index, is_stored, more):
    {body}
"""
_WRAPPED = re.compile(r"tl\.broadcast_to\((\w+), \[XBLOCK, R0_BLOCK\]\)")
_BOUND_TO_ITS_GRID = re.compile(
    r"program_id|num_programs|atomic_|device_assert|block_ptr|descriptor|tl\.(rand|sort|associative)"
)


def rewrite(kernel: str, pointers: Sequence[str], taken: int, count: int, first: int) -> str:
    """Rewrite a kernel that fills its argument ``taken``, of ``count`` elements. Its pointers are ``more[first:]``."""
    definition = next(node for node in ast.parse(kernel).body if isinstance(node, ast.FunctionDef))
    is_row = "r0_numel" in (argument.arg for argument in definition.args.args)
    start = next((n for n, each in enumerate(definition.body) if _target(each) == "xnumel"), None)
    if start is None:
        takes_its_count = any(_target(each) == "xoffset" for each in definition.body)  # It was compiled for any size.
        raise NeedsItsGrid if takes_its_count else Unparsed(ast.unparse(definition.body[0]))
    rewriter = _Rewriter(pointers, count, is_row)
    lines = list(rewriter.block(definition.body[start:]))
    if (result := rewriter.stored.get(pointers[taken])) is None or _BOUND_TO_ITS_GRID.search("\n".join(lines)):
        raise NeedsItsGrid
    header = [f"{name} = more[{first + position}]" for position, name in enumerate(pointers)]
    if is_row:
        header += ["XBLOCK: tl.constexpr = 1", "R0_BLOCK: tl.constexpr = index.shape[0]"]
        footer = f"return tl.reshape(tl.broadcast_to({result}, [1, R0_BLOCK]), [R0_BLOCK])"
    else:
        header += ["XBLOCK: tl.constexpr = index.shape[0]"]
        footer = f"return tl.broadcast_to({result}, [XBLOCK])"
    return _TEMPLATE.format(body="\n    ".join([*header, *lines, footer]))


def _target(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return name
    return None


class _Rewriter(ast.NodeTransformer):
    def __init__(self, pointers: Sequence[str], count: int, is_row: bool) -> None:
        self._pointers, self._count, self._is_row = set(pointers), count, is_row
        self._plain = {"r0_index" if is_row else "xindex"}  # These are variables that are the element's number.
        self._written: set[str] = set()
        self.stored: dict[str, str] = {}  # For each pointer, this has the variable that holds all of its elements.

    def block(self, statements: Sequence[ast.stmt]) -> Iterator[str]:
        for statement in statements:
            match statement:
                case ast.For(ast.Name("r0_offset"), ast.Call(args=[_, _, ast.Name("R0_BLOCK")]), body):
                    yield "r0_offset = 0"  # One turn covers the row.
                    yield from self.block(body)
                case ast.Expr(ast.Call(_, [address, value, mask], []) as call) if callee(call) == "tl.store":
                    yield from self._store(address, ast.unparse(self.visit(value)), ast.unparse(mask))
                case ast.Expr(ast.Call() as call) if callee(call) == "tl.debug_barrier":
                    pass  # What it stored is read from variables.
                case ast.Assign() | ast.AnnAssign():
                    yield from self._assignment(statement)
                case _:
                    text = ast.unparse(statement)
                    raise NeedsItsGrid if _BOUND_TO_ITS_GRID.search(text) else Unparsed(text)

    def _assignment(self, statement: ast.Assign | ast.AnnAssign) -> Iterator[str]:
        name, value = _target(statement), ast.unparse(statement.value or statement)
        is_ragged = self._count & (self._count - 1)
        if name == "R0_BLOCK":
            return
        if name == "xoffset":
            yield "xoffset = 0"
        elif name == "xindex" and not self._is_row:
            yield "xindex = index"
        elif name == ("r0_mask" if self._is_row else "xmask") and "<" not in value and is_ragged:
            raise NeedsItsGrid  # Its blocks divide its size, so its loads have no mask.
        else:
            if name and value in self._plain:
                self._plain.add(name)
            yield ast.unparse(self.visit(statement))

    def _store(self, address: ast.expr, value: str, mask: str) -> Iterator[str]:
        pointer, is_plain = self._parts(address)
        if pointer in self._written:
            raise NeedsItsGrid
        self._written.add(pointer)
        if is_plain and mask in ("None", "xmask", "r0_mask"):
            self.stored[pointer] = f"{pointer}_value"
            yield f"{pointer}_value = {value}.to({pointer}.dtype.element_ty)"
        yield f"tl.store({ast.unparse(address)}, {value}, is_stored{'' if mask == 'None' else f' & ({mask})'})"

    def _parts(self, address: ast.expr) -> tuple[str, bool]:
        """Return the pointer, and whether each element goes to the place of its number."""
        match address:
            case ast.BinOp(ast.Name(pointer), ast.Add(), offset) if pointer in self._pointers:
                return pointer, _WRAPPED.sub(r"\1", ast.unparse(offset)) in self._plain
        raise NeedsItsGrid

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if callee(node) != "tl.load" or self._written.isdisjoint(names(node.args[0])):
            return self.generic_visit(node)
        pointer, is_plain = self._parts(node.args[0])
        if not is_plain or pointer not in self.stored or ast.unparse(node.args[1]) not in ("None", "r0_mask"):
            raise NeedsItsGrid
        return ast.Name(self.stored[pointer])
