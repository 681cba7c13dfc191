"""Matmuls, several in one launch."""

# mypy: ignore-errors
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels.tiles import NO_EPILOGUE, Tiling, for_dot, pick, take_turn, tile

MOST = 32  # in one launch
_PREFETCHED = 8 << 20  # bytes of weights; more are bound by bandwidth, and asking twice slows them


def launch(
    tiling: Tiling, *calls: Sequence[Tensor], epilogue: Sequence[Any] = NO_EPILOGUE, precision: str = "ieee"
) -> None:
    """Each call is ``left, right, out`` or ``bias, left, right, out``. They differ in width alone."""
    padded = next(size for size in (1, 4, MOST) if size >= len(calls))  # each length is a build of its own
    *biases, lefts, rights, outs = zip(*calls, *[calls[0]] * (padded - len(calls)))
    left, right, out = (tensor if tensor.dim() == 3 else tensor[None] for tensor in calls[0][-3:])
    batches, m, k = left.shape
    widths = tuple(tensor.shape[-1] for tensor in outs)
    grid = (-(-max(widths) // tiling.columns), -(-m // tiling.rows), batches * len(calls))
    strides = [t.stride(0) if batches > 1 else 0 for t in (left, right, out)]
    matmuls[grid](
        lefts,
        rights,
        biases[0] if biases else None,
        outs,
        widths,
        tuple(tensor.stride(-2) for tensor in outs),
        *(m, k, batches),
        *(strides[0], left.stride(1), strides[1], right.stride(1), right.stride(2), strides[2]),
        k if right.stride(1) == 1 and sum(call[-2].nbytes for call in calls) <= _PREFETCHED else 0,
        *epilogue,
        PRECISION=precision,
        **tiling.options(),
    )


@triton.jit(do_not_specialize=["m", "batches", "ahead"])
def matmuls(
    lefts,
    rights,
    biases,
    outs,
    widths,
    out_rows,
    m,
    k,
    batches,
    left_batch,
    left_row,
    right_batch,
    right_row,
    right_column,
    out_batch,
    ahead,
    more,
    FETCH: tl.constexpr,
    FINISH: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """``out = left @ right + bias`` for each member of the tuples, and each batch of it."""
    member, batch = tl.program_id(2) // batches, tl.program_id(2) % batches
    n = pick(widths, member)
    if tl.program_id(0) * COLUMNS >= n:
        return
    left, right = pick(lefts, member) + batch * left_batch, pick(rights, member) + batch * right_batch
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    line: tl.constexpr = 1024 // right.dtype.element_ty.primitive_bitwidth
    take_turn(right + tl.minimum(columns, n - 1) * right_column, tl.where(tl.program_id(1) == 0, ahead, 0), line)
    if biases is not None:
        bias = tl.load(pick(biases, member) + columns, columns < n).to(tl.float32)
    if more is not None:
        fetched = FETCH(rows[:, None], columns[None, :], m, n, more)
    if ROWS == 1:
        total = tl.zeros((COLUMNS, DEPTH), tl.float32)
        for start in range(0, k, DEPTH):
            inner = start + tl.arange(0, DEPTH)[None, :]
            a = tl.load(left + rows[:, None] * left_row + inner, inner < k, 0.0)
            inside = (inner < k) & (columns[:, None] < n)
            b = tl.load(
                right + inner * right_row + columns[:, None] * right_column, inside, 0.0, eviction_policy="evict_first"
            )
            total += a.to(tl.float32) * b.to(tl.float32)
        total = tl.sum(total, 1)[None, :]
    else:
        row, column, across, down, total = tile(rows, columns, DEPTH, SPLIT)
        for start in range(0, k, SPLIT * DEPTH):
            a = tl.load(left + row * left_row + (start + across), (row < m) & (start + across < k), 0.0)
            inside = (start + down < k) & (column < n)
            b = tl.load(right + (start + down) * right_row + column * right_column, inside, 0.0)
            if PRECISION == "tf32":
                a, b = for_dot(a), for_dot(b)
            total = tl.dot(a, b, total, input_precision=PRECISION)
        if SPLIT > 1:
            total = tl.sum(total, 0)
    if biases is not None:
        total += bias[None, :]
    if more is not None:
        FINISH(total, fetched, rows[:, None], columns[None, :], m, n, outs[0], more)
    else:
        out = pick(outs, member) + batch * out_batch + rows[:, None] * pick(out_rows, member) + columns[None, :]
        tl.store(out, total, (rows[:, None] < m) & (columns[None, :] < n))
