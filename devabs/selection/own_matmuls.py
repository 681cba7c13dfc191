"""Gives matmuls to a backend's own kernels where C++ launches them: a binary costs the host far less than a library.

A matmul's rows may vary, and ``own_kernel`` returns a function that does not state its grid. So its launch is watched
at each small count of rows, and is used only at those counts.
"""

from collections.abc import Mapping, Sequence
from itertools import chain, takewhile
from typing import NamedTuple

from devabs.ir.operands import Buffer, Operand, SizeOp, Symbol, base_of
from devabs.ir.program import Program
from devabs.ir.statements import AlignmentCheck, BinaryCall, If, Statement, rewritten
from devabs.passes import merge
from devabs.runtime.binaries import Binary
from devabs.selection import own_kernels, triton_binaries
from devabs.selection.own_kernels import Offer, OwnKernel, Selection
from devabs.selection.patterns.layouts import FEWEST_ROWS, MATMUL, Call
from devabs.selection.triton_binaries import Format

_MOST_ROWS = 64
_ROWS = Symbol("rows")


class _Form(NamedTuple):
    """A launch's grid and arguments, in which buffers are numbered as the operands are."""

    binary: Binary
    arguments: tuple[Operand, ...]
    most_rows: int


def as_binaries(selection: Selection, aligned: frozenset[str], offer: Offer, binary: Format) -> Selection:
    """Put a binary in the place of the matmuls that ``offer`` takes."""
    program, known = selection.program, always_aligned(selection.program, aligned)
    calls = {index: call for index, call in selection.calls.items() if call.operator == MATMUL}
    calls = {index: call for index, call in calls.items() if known.issuperset(map(base_of, call.operands))}
    calls = {index: call for index, call in calls.items() if offer(MATMUL, [call.tensors], call.options)}
    merged, names, forms = {}, dict[Binary, str](), dict[object, _Form | None]()
    for independent in merge.by_depth(program, calls):
        for group, _ in own_kernels.groups_among(independent, calls, offer):
            members, launches = [calls[index] for index in group], [program.launches[index] for index in group]
            if (key := tuple(map(_layouts, members))) not in forms:
                forms[key] = _form(members, offer, binary)
            if form := forms[key]:
                name = names.setdefault(form.binary, f"own_matmul{len(names)}")
                code = _launch(name, form, members, tuple(launch.code[0] for launch in launches))
                merged[tuple(group)] = merge.combined(launches, own_kernels.title(MATMUL, len(group)), code)
    binaries = {name: binary for binary, name in names.items()}
    return Selection(merge.merge(program, merged) if merged else program, kernels=binaries)


def _launch(name: str, form: _Form, calls: Sequence[Call], otherwise: tuple[Statement, ...]) -> Statement:
    operands, rows = chain(*(call.operands for call in calls)), calls[0].rows[-1]
    values = {_ROWS: rows} | {Buffer(str(number)): operand for number, operand in enumerate(operands)}
    arguments = rewritten(form.arguments, values.get)
    launch = BinaryCall(name, arguments[:3], arguments[3:])
    if rows is None:
        return launch
    return If(
        SizeOp("and", (SizeOp("<=", (FEWEST_ROWS, rows)), SizeOp("<=", (rows, form.most_rows)))), (launch,), otherwise
    )


def always_aligned(program: Program, inputs: frozenset[str]) -> set[Operand]:
    """A binary takes that for granted."""
    checked = {each.tensor for launch in program.launches for each in launch.code if isinstance(each, AlignmentCheck)}
    return checked | set(map(Buffer, [*inputs, *program.allocations]))


def _layouts(call: Call) -> object:
    layouts = ((tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype) for tensor in call.tensors)
    return tuple(zip(layouts, map(bool, call.rows)))


def _form(calls: Sequence[Call], offer: Offer, binary: Format) -> _Form | None:
    if not (first := _watched(calls, FEWEST_ROWS, offer, binary)):
        return None
    counts = range(FEWEST_ROWS + 1, _MOST_ROWS + 1) if calls[0].rows[-1] else ()
    later = takewhile(lambda found: found and found[0] == first[0], (_watched(calls, n, offer, binary) for n in counts))
    seen = [arguments for _, arguments in filter(None, chain([first], later))]
    formulas = [_formula(dict(enumerate(column, FEWEST_ROWS))) for column in zip(*seen)]
    known = tuple(formula for formula in formulas if formula is not None)
    return _Form(first[0], known, FEWEST_ROWS + len(seen) - 1) if len(known) == len(formulas) else None


def _watched(
    calls: Sequence[Call], rows: int, offer: Offer, binary: Format
) -> tuple[Binary, tuple[Operand, ...]] | None:
    tensors = [call.with_rows(rows) for call in calls]
    if not (function := offer(MATMUL, tensors, calls[0].options)):
        return None
    places = {id(tensor): Buffer(str(number)) for number, tensor in enumerate(chain(*tensors))}
    try:
        return triton_binaries.own_launch("a matmul", OwnKernel(function, tensors), places, binary)
    except triton_binaries.NoBinary:  # a backend need not use Triton, and only Python can call its function then
        return None


def _formula(by_rows: Mapping[int, Operand]) -> Operand | None:
    """What gives an argument at each count of rows: a constant, or a count of tiles."""
    if len(set(by_rows.values())) == 1:
        return by_rows[FEWEST_ROWS]
    for tile in range(1, _MOST_ROWS):
        if all(value == -(-rows // tile) for rows, value in by_rows.items()):
            return _ROWS if tile == 1 else SizeOp("//", (SizeOp("+", (_ROWS, tile - 1)), tile))
    return None
