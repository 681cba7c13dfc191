"""Attention, with grouped heads, a bias or a causal mask."""

# mypy: ignore-errors
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels.rules import FLOATS, HALF, LONG, Launcher, Offer, Tensors, fits_a_grid, power_of_two
from devabs.kernels.tiles import Tiling, steps, wait_for_turn


def choose(offer: Offer) -> Launcher | None:
    call = offer.calls[0]
    widest = 256 if offer.is_needed and call[-1].dtype in HALF else 128
    if len(offer.calls) > 1 or not has_heads(call, *call[-4:-1], widest) or call[-1].stride(3) != 1:
        return None
    if not fits_a_grid(*call[-1].shape[:2]):
        return None
    tiling = _tiling(*call[-4:-2], offer.units, offer.is_needed)
    return tiling and functools.partial(launch, tiling, offer.options)


def has_heads(alike: Tensors, query: Tensor, key: Tensor, value: Tensor, widest: int) -> bool:
    """Say whether they are of a width, a grouping and a layout that our attention kernels read."""
    if query.dtype not in FLOATS or any(tensor.dtype != query.dtype for tensor in alike):
        return False
    if key.shape != value.shape or key.shape[0] != query.shape[0] or query.shape[1] % key.shape[1]:
        return False
    return query.shape[3] <= widest and all(tensor.stride(3) == 1 for tensor in (query, key, value))


def _tiling(query: Tensor, key: Tensor, units: int, is_needed: bool) -> Tiling | None:
    (batch, heads, m, width), n = map(int, query.shape), int(key.shape[2])
    depth, keys = power_of_two(width), power_of_two(n, 64 if is_needed else 16)  # The typical call is not the longest.
    if is_needed and 4 * batch * heads * m * n * width > LONG[query.itemsize]:
        return None
    if depth > 128:
        return Tiling(16, 32, depth, 1, 4, 2)
    if query.dtype == torch.float32 and query.shape[2] == 1:
        tiling, blocks, turns = Tiling(1, min(keys, 16384 // depth), depth, 1, 16, 2), units, 4
    elif query.dtype not in HALF:
        return Tiling(16, 32, depth, 1, 4, 2) if is_needed else None
    elif batch * heads * -(-m // 16) <= units and (n <= 16384 // depth or m <= 16 or is_needed):
        tiling, blocks, turns = Tiling(16, min(keys, 8192 // depth), depth, 1, 4, 2), units, 2
    else:
        tiling, blocks = Tiling(64, min(keys, 4096 // depth), depth, 1, 4, 3), 3 * units
        turns = 12 if batch * heads * -(-m // 64) <= units else 1
    turns = min(turns, 2) if width % 16 else turns  # It then loads one element at a time.
    is_small = batch * heads * -(-m // tiling.rows) <= blocks and n <= turns * tiling.columns
    return tiling if is_small or is_needed else None


def launch(
    tiling: Tiling,
    options: Mapping[str, Any],
    call: Sequence[Tensor],
    seed: Tensor | None = None,
    statistics: Tensor | None = None,
) -> None:
    *bias, query, key, value, out = call
    (batch, heads, m, width), n = query.shape, key.shape[2]
    attention[-(-m // tiling.rows), heads, batch](
        bias[0] if bias else None,
        *(query, key, value, out, seed, statistics),
        steps(bias[0].expand(batch, heads, m, n)) if bias else None,
        *map(steps, (query, key, value, out)),
        *(m, n, width, heads // key.shape[1], options["scale"]),
        options["dropout"] if seed is not None else None,
        CAUSAL=options["causal"],
        FLOOR=options.get("floor"),
        **tiling.options(),
    )


@triton.jit
def softmax_step(scores, best, weight, FLOOR: tl.constexpr):
    """Compute further scores' shares, the factor by which earlier ones fade, and each row's new maximum and sum."""
    if FLOOR is not None:
        scores = tl.where(scores < FLOOR, -float("inf"), scores)
    new = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
    top = tl.where(new == -float("inf"), 0.0, new)
    shares, fade = tl.exp(scores - top), tl.exp(best - top)
    return shares, fade, new, weight * fade + tl.sum(shares, 1, keep_dims=True)


@triton.jit
def head_of(tensor, strides, head):
    return tensor + tl.program_id(2) * strides[0] + head * strides[1]


@triton.jit
def _at(tensor, strides, head, rows, inner):
    return head_of(tensor, strides, head) + rows[:, None] * strides[2] + inner * strides[3]


@triton.jit
def masked(scores, bias, strides, head, row, column, m, n, CAUSAL: tl.constexpr):
    """Add a bias, or minus infinity where a mask is false, as torch does. What is not seen is minus infinity."""
    seen = (row < m) & (column < n)
    if bias is not None:
        given = tl.load(head_of(bias, strides, head) + row * strides[2] + column * strides[3], seen, 0)
        scores += given if given.dtype.is_floating() else tl.where(given, 0.0, -float("inf"))
    if CAUSAL:
        seen &= column <= row
    return tl.where(seen, scores, -float("inf"))


@triton.jit
def dropped(values, seed, rate, head, heads, row, column, m):
    """Apply dropout. Philox gives each row two keys, and a hash of those and the column decides each element."""
    first, second, _, _ = tl.randint4x(
        tl.load(seed) + (tl.load(seed + 1) << 31), (tl.program_id(2) * heads + head) * m + row
    )
    bits = first.to(tl.uint32) + column.to(tl.uint32) * 0x61C88647
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15) ^ second.to(tl.uint32)) * 0x735A2D97
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    return values * tl.where((bits >> 8).to(tl.float32) < rate * 2**24, 0.0, 1.0 / (1.0 - rate))


@triton.jit(do_not_specialize=["m", "n", "group"])
def attention(
    bias,
    query,
    key,
    value,
    out,
    seed,
    statistics,
    bias_steps,
    query_steps,
    key_steps,
    value_steps,
    out_steps,
    m,
    n,
    width,
    group,
    scale,
    dropout,
    CAUSAL: tl.constexpr,
    FLOOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """Attend some queries of one head to ``COLUMNS`` keys at a time. ``group`` heads share their keys and values."""
    head, rows, inner = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH)[None, :]
    asked = (rows[:, None] < m) & (inner < width)
    wait_for_turn()
    q = tl.load(_at(query, query_steps, head, rows, inner), asked, 0.0)
    best, weight = tl.full((ROWS, 1), -float("inf"), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    total = tl.zeros((ROWS, DEPTH), tl.float32)
    for start in range(0, tl.minimum(n, (tl.program_id(0) + 1) * ROWS) if CAUSAL else n, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        inside = (columns[:, None] < n) & (inner < width)
        k = tl.load(_at(key, key_steps, head // group, columns, inner), inside, 0.0)
        v = tl.load(_at(value, value_steps, head // group, columns, inner), inside, 0.0)
        if ROWS == 1:
            scores = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1)[None, :] * scale
        else:
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = masked(scores, bias, bias_steps, head, rows[:, None], columns[None, :], m, n, CAUSAL)
        shares, fade, best, weight = softmax_step(scores, best, weight, FLOOR)
        if seed is not None:
            shares = dropped(shares, seed, dropout, head, tl.num_programs(1), rows[:, None], columns[None, :], m)
        if ROWS == 1:
            total = total * fade + tl.sum(tl.reshape(shares, (COLUMNS, 1)) * v.to(tl.float32), 0, keep_dims=True)
        else:
            total = tl.dot(shares.to(v.dtype), v, total * fade, input_precision="ieee")
    # A query that may see no key gives zeros, as in torch.
    tl.store(_at(out, out_steps, head, rows, inner), total / tl.where(weight == 0, 1.0, weight), asked)
    if statistics is not None:  # Each is the logarithm of a row's sum, and makes all shares zero where there is none.
        place = (tl.program_id(2) * tl.num_programs(1) + head) * m + rows[:, None]
        tl.store(statistics + place, tl.where(weight == 0, float("inf"), best + tl.log(weight)), rows[:, None] < m)
