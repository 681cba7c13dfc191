"""Lays out a matmul's factors so that a library can run it at a fixed size, where its inner dimension or strides vary.

A weight's gradient sums over the rows that vary, so both of its factors get rows of zeros. With only one, a NaN that
an earlier call had left in the other would reach the sum.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from devabs.ir.operands import Buffer, Empty, LibraryCall, Operand, View, base_of
from devabs.ir.program import Allocation, Launch, Program
from devabs.ir.region import Region
from devabs.ir.sizes import PAD_ROWS, Shape, factors, padded, symbols_in, times
from devabs.ir.statements import variables
from devabs.passes.padding import MATMULS, as_view


def lay_out_factors(program: Program, shapes: Mapping[str, Shape]) -> Program:
    rewriter = _Rewriter(program, shapes)
    for launch in program.launches:
        rewriter.add(launch)
    return replace(program, launches=tuple(rewriter.launches), allocations=rewriter.allocations)


class _Rewriter:
    def __init__(self, program: Program, shapes: Mapping[str, Shape]) -> None:
        self._program, self._shapes = program, shapes
        self.launches, self.allocations = list[Launch](), dict(program.allocations)
        self._made: dict[tuple[View, bool], tuple[View, Region]] = {}  # Matmuls that share a factor share these.

    def add(self, launch: Launch) -> None:
        match launch.code:
            case [LibraryCall(function) as call] if function in MATMULS:
                launch = self._matmul(launch, call)
        self.launches.append(launch)
        written = {region.buffer for region in launch.writes}
        self._made = {key: each for key, each in self._made.items() if written.isdisjoint(self._buffers(key[0]))}

    def _matmul(self, launch: Launch, call: LibraryCall) -> Launch:
        (left, right), out = (as_view(each, self._shapes) for each in call.args[-2:]), dict(call.kwargs).get("out", 0)
        product = self.allocations.get(base.name) if isinstance(base := base_of(out), Buffer) else None
        if not (left and right and product and isinstance(like := product.value, Empty)):
            return launch
        (m, inner), n = left.sizes, right.sizes[1]
        if symbols_in(n) or ((pads := bool(symbols_in(inner))) and symbols_in(m)):
            return launch
        pair, reads = [_transposed(left) if pads else left, replace(right, sizes=(inner, n))], list(launch.reads)
        for side, factor in enumerate(pair):
            if pads or symbols_in((factor.strides, factor.offset)):
                pair[side], region = self._made.get((factor, pads)) or self._lay_out(factor, pads, like, launch)
                reads += [region, *map(Region, self._buffers(pair[side]))]
        if len(reads) == len(launch.reads):
            return launch
        code = replace(call, args=(*call.args[:-2], _transposed(pair[0]) if pads else pair[0], pair[1]))
        return replace(launch, code=(code,), reads=tuple(reads), uses=launch.uses | variables(code))

    def _lay_out(self, source: View, pads: bool, like: Empty, matmul: Launch) -> tuple[View, Region]:
        """A factor that is all of a buffer of ours is padded where it is, since nothing else uses the rows after it."""
        (rows, columns), name = source.sizes, cast(Buffer, source.base).name
        is_dense = source.strides == (columns, 1) and source.offset == 0
        if is_copy := not (is_dense and name in self.allocations and _fills(self._shapes[name], rows, columns)):
            name = f"factor{len(self.allocations)}"
            self.allocations[name] = Allocation.of(replace(like, sizes=source.sizes, strides=(columns, 1)))
        live = View(Buffer(name), source.sizes, (columns, 1), 0)
        target, written = (
            replace(live, sizes=(padded(rows), columns)) if pads else live,
            Region(name if is_copy else f"<rows after {name}>"),
        )
        self.launches.append(
            Launch(
                PAD_ROWS,
                (LibraryCall(PAD_ROWS, (source, target)),),
                reads=tuple(map(Region, self._buffers(source))),
                writes=(written,),
                uses=frozenset(variables((source, target))),
                cannot_fault=True,
                touched=((source,), (live,) * is_copy),
                origins=matmul.origins,
            )
        )
        return self._made.setdefault((source, pads), (target, written))

    def _buffers(self, matrix: View) -> list[str]:
        return sorted(self._program.buffers_of(cast(Buffer, matrix.base).name))


def _fills(shape: Shape, rows: Operand, columns: Operand) -> bool:
    """Say whether a buffer is dense and has so many elements, whatever its symbols are."""
    left, reached = [dim for dim in zip(*shape) if dim[0] != 1], cast(Operand, 1)
    while dim := next((each for each in left if factors(each[1]) == factors(reached)), None):
        left.remove(dim)
        reached = times(reached, dim[0])
    return not left and factors(reached) == factors(times(rows, columns))


def _transposed(matrix: View) -> View:
    return replace(matrix, sizes=matrix.sizes[::-1], strides=matrix.strides[::-1])
