"""Matmuls, several in one launch."""

# mypy: ignore-errors
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels.rules import (
    FLOATS,
    HALF,
    LONG,
    MB,
    ONE_ROW,
    SPLIT,
    SQUARE,
    THIN,
    Launcher,
    Offer,
    Tensors,
    fits_a_grid,
    power_of_two,
    tiles,
    traffic,
)
from devabs.kernels.tiles import NO_EPILOGUE, Tiling, pick, row_times, steps, take_turn, tile

MOST = 32  # One launch takes at most so many.
# Weights of up to so many bytes are prefetched whole. Of larger ones it is a part, since asking twice slows the rest.
_PREFETCHED, _PART = 8 << 20, 6 << 20
_DEEP, _IN_INT8, _ONE_SHORT_ROW = (
    Tiling(64, 32, 128, 1, 4, 4),
    Tiling(16, 16, 256, 2, 4, 4),
    Tiling(1, 16, 256, 1, 4, 1),
)
_SINGLE, _SQUARE_SINGLE = Tiling(16, 16, 64, 1, 4, 1), Tiling(64, 64, 16, 1, 4, 3)


def choose(offer: Offer) -> Launcher | None:
    found = _choose(offer)
    return functools.partial(found, is_scaled=True) if found and offer.options.get("scaled") else found


def _choose(offer: Offer) -> Launcher | None:
    calls = offer.calls
    if len(calls) > MOST or not are_alike(calls):
        return None
    left = calls[0][-3]
    batches, m, k = map(int, (1, *left.shape)[-3:])
    widths = [int(call[-1].shape[-1]) for call in calls] * batches
    if not fits_a_grid(batches * len(calls), -(-m // _SINGLE.rows)):
        return None
    right = calls[0][-2]
    if left.dtype in HALF and 1 < m <= SPLIT.rows and k >= 1024 and right.stride(-2) == 1:
        if not any(count % 16 for call in calls for count in _runs(call)):
            return _bound_by_weights(offer, _IN_INT8 if right.dtype == torch.int8 else SPLIT, widths)
    if batches * len(calls) <= 4096 and (found := _for_small_ones(offer, m, widths, k)):
        return found
    if right.dtype == torch.int8 and left.dtype in HALF and m <= _DEEP.rows:  # A library needs it converted.
        return functools.partial(launch, _for_int8(offer, m, widths))
    if not offer.is_needed or len(calls) > 1 or 2 * m * sum(widths) * k > LONG[left.itemsize]:
        return None
    larger = SQUARE if left.dtype in HALF else _SQUARE_SINGLE
    return functools.partial(launch, _SINGLE if tiles(_SINGLE, m, widths) <= 4 * offer.units else larger)


def _for_int8(offer: Offer, m: int, widths: list[int]) -> Tiling:
    if m <= THIN.rows:
        return THIN
    if tiles(SQUARE, m, widths) >= offer.units:
        return Tiling(64, 64, 128, 1, 4, 4)
    return SPLIT._replace(rows=32) if m <= 32 else Tiling(64, 32, 256, 1, 4, 3)


def _bound_by_weights(offer: Offer, tiling: Tiling, widths: list[int]) -> Launcher:
    """The blocks that start while the kernel before still runs each prefetch a share."""
    count, itemsize = tiles(tiling, 1, widths), offer.calls[0][-2].itemsize
    early = count if count <= 3 * offer.units else 2 * offer.units
    blocks = len(widths) * -(-max(widths) // tiling.columns) if early == count else early
    return functools.partial(launch, tiling, part=(_PART // (early * tiling.columns * itemsize), blocks))


def _for_small_ones(offer: Offer, m: int, widths: list[int], k: int) -> Launcher | None:
    (left, right, _), units = offer.calls[0][-3:], offer.units
    if left.shape[-2] == 1 and right.stride(-2) == 1:
        is_wasteful = -k % ONE_ROW.depth > k // 4 and sum(widths) > 64 * units
        return None if k < 128 else functools.partial(launch, _ONE_SHORT_ROW if is_wasteful else ONE_ROW)
    if left.dtype == torch.float32:
        return functools.partial(launch, _SINGLE) if k <= 128 and tiles(_SINGLE, m, widths) <= 2 * units else None
    if not all(not count % 16 for call in offer.calls for count in _runs(call)):
        return None if offer.is_sized else _for_unaligned_ones(offer, m, widths, k)
    if tiles(SPLIT, m, widths) <= units and k >= 192:
        tiling = SPLIT
    elif tiles(THIN, m, widths) <= units or m <= 16:
        tiling = THIN
    else:
        tiling = _DEEP
    if traffic(tiling, m, widths, k) > (20 * MB + offer.saved if len(offer.calls) == 1 else 36 * MB):
        return None
    return functools.partial(launch, tiling)


def _for_unaligned_ones(offer: Offer, m: int, widths: list[int], k: int) -> Launcher | None:
    vector = math.gcd(8, *(count for call in offer.calls for count in _runs(call)))
    if any(1 in t.shape[-2:] or steps(t).count(1) != 1 for call in offer.calls for t in call[-3:-1]):
        vector = 1  # ``_runs`` has then left out a stride that the kernel would round.
    tiling = THIN if tiles(THIN, m, widths) <= 1.5 * offer.units else _DEEP
    tiling = tiling._replace(depth=min(tiling.depth, power_of_two(k)))
    if traffic(tiling, m, widths, k) > (12 if vector > 2 else 6) * MB or (vector == 1 and k > 256):
        return None
    return functools.partial(launch, tiling, vector=vector)


def are_alike(calls: Sequence[Tensors]) -> bool:
    """Say whether one launch can do them: each lies row by row, and they differ in width alone."""
    *_, left, right, out = calls[0]
    has_dtypes = left.dtype in FLOATS and out.dtype == left.dtype and right.dtype in (left.dtype, torch.int8)
    return has_dtypes and len(set(map(_family, calls))) == 1 and all(map(_has_rows, calls))


def _family(call: Tensors) -> object:
    left, right, out = call[-3:]
    return tuple(tensor.dtype for tensor in call), left.shape, steps(left), right.stride(), out.stride()[:-2]


def _has_rows(call: Tensors) -> bool:
    """Say whether the left factor and the output lie row by row, and any scales and bias are one row each."""
    *bias, left, _, out = call
    for row in bias:
        if not row.dim() or row.shape[-1] != out.shape[-1] or (row.dim() > 1 and row.shape[0] != 1 and row.stride(0)):
            return False
    return all(tensor.stride(-1) == 1 or tensor.shape[-1] == 1 for tensor in (*bias, left, out))


def _runs(call: Tensors) -> list[int]:
    """Return the numbers that a load of several elements must divide."""
    left, right, _ = call[-3:]
    if 1 not in right.stride()[-2:]:
        return [1]
    strides = [stride for t in (left, right) for size, stride in zip(t.shape, t.stride()) if size > 1 and stride != 1]
    run = right.shape[-2] if right.stride(-2) == 1 else right.shape[-1]
    return [*strides, *(2 * tensor.storage_offset() for tensor in (left, right)), left.shape[-1], run]


def operands(calls: Sequence[Tensors], count: int, is_scaled: bool) -> tuple[Any, ...]:
    """Return so many scales, biases, left factors, right ones and outputs. The first two may be None."""
    *rows, lefts, rights, outs = zip(*calls, *[calls[0]] * (count - len(calls)))
    return rows.pop(0) if is_scaled else None, rows[0] if rows else None, lefts, rights, outs


def launch(
    tiling: Tiling,
    *calls: Sequence[Tensor],
    epilogue: Sequence[Any] = NO_EPILOGUE,
    vector: int = 1,
    is_scaled: bool = False,
    part: tuple[int, int] = (0, 0),
) -> None:
    """Each call is ``left, right, out``, after any scales of the columns and any bias. They differ in width alone.

    ``vector`` divides the factors' strides and the lengths of their runs. Triton itself sees only multiples of 16.
    ``part`` says how many elements of each column of a large weight are prefetched, and by how many blocks.
    """
    padded = next(size for size in (1, 4, MOST) if size >= len(calls))  # Each length is a build of its own.
    scales, biases, lefts, rights, outs = operands(calls, padded, is_scaled)
    left, right, out = (tensor if tensor.dim() == 3 else tensor[None] for tensor in calls[0][-3:])
    batches, m, k = left.shape
    widths = tuple(tensor.shape[-1] for tensor in outs)
    grid = (-(-max(widths) // tiling.columns), -(-m // tiling.rows), batches * len(calls))
    strides = [t.stride(0) if batches > 1 else 0 for t in (left, right, out)]
    is_small = right.stride(1) == 1 and sum(call[-2].nbytes for call in calls) <= _PREFETCHED
    matmuls[grid](
        lefts,
        rights,
        scales,
        biases,
        outs,
        widths,
        tuple(tensor.stride(-2) for tensor in outs),
        *(m, k, batches),
        *(strides[0], left.stride(1), strides[1], right.stride(1), right.stride(2), strides[2]),
        *((k, 1 << 30) if is_small else part),
        *epilogue,
        VECTOR=vector,
        ALONG=vector > 1 and right.stride(1) == 1,
        **tiling.options(),
    )


@triton.jit(do_not_specialize=["m", "batches", "ahead", "early"])
def matmuls(
    lefts,
    rights,
    scales,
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
    early,
    more,
    FETCH: tl.constexpr,
    FINISH: tl.constexpr,
    VECTOR: tl.constexpr,
    ALONG: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """Compute ``out = left @ right * scale + bias`` for each member of the tuples, and each batch of it."""
    member, batch = tl.program_id(2) // batches, tl.program_id(2) % batches
    n = pick(widths, member)
    if tl.program_id(0) * COLUMNS >= n:
        return
    if VECTOR > 1:
        k, left_row = k // VECTOR * VECTOR, left_row // VECTOR * VECTOR
        left_batch, right_batch = left_batch // VECTOR * VECTOR, right_batch // VECTOR * VECTOR
        if ALONG:
            right_column = right_column // VECTOR * VECTOR
        else:
            right_row, n = right_row // VECTOR * VECTOR, n // VECTOR * VECTOR
    left, right = pick(lefts, member) + batch * left_batch, pick(rights, member) + batch * right_batch
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    line: tl.constexpr = 1024 // right.dtype.element_ty.primitive_bitwidth
    is_early = (tl.program_id(1) == 0) & (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0) < early)
    take_turn(right + tl.minimum(columns, n - 1) * right_column, tl.where(is_early, tl.minimum(ahead, k), 0), line)
    if biases is not None:
        bias = tl.load(pick(biases, member) + columns, columns < n).to(tl.float32)
    if more is not None:
        fetched = FETCH(rows[:, None], columns[None, :], m, n, more)
    if ROWS == 1:
        total = row_times(
            left + rows[:, None] * left_row, right + columns * right_column, columns < n, k, right_row, DEPTH
        )
    else:
        row, column, across, down, total = tile(rows, columns, DEPTH, SPLIT)
        for start in range(0, k, SPLIT * DEPTH):
            a = tl.load(left + row * left_row + (start + across), (row < m) & (start + across < k), 0.0)
            inside = (start + down < k) & (column < n)
            b = tl.load(right + (start + down) * right_row + column * right_column, inside, 0.0)
            total = tl.dot(a, b.to(a.dtype), total, input_precision="ieee")
        if SPLIT > 1:
            total = tl.sum(total, 0)
    if scales is not None:
        total *= tl.load(pick(scales, member) + columns, columns < n).to(tl.float32)[None, :]
    if biases is not None:
        total += bias[None, :]
    if more is not None:
        FINISH(total, fetched, rows[:, None], columns[None, :], m, n, outs[0], more)
    else:
        out = pick(outs, member) + batch * out_batch + rows[:, None] * pick(out_rows, member) + columns[None, :]
        tl.store(out, total, (rows[:, None] < m) & (columns[None, :] < n))
