"""Attention in training: a forward that keeps each row's statistics, and a backward in one launch with no atomics."""

# mypy: ignore-errors
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels import attention
from devabs.kernels.attention import dropped, head_of, masked
from devabs.kernels.rules import FLOATS, HALF, LONG, Launcher, Offer, power_of_two
from devabs.kernels.tiles import Tiling, steps, wait_for_turn


def choose_forward(offer: Offer) -> Launcher | None:
    """The tiling goes by no size that varies, so that the bits are the same with and without replay."""
    if len(offer.calls) > 1:
        return None
    if offer.options["chosen"]:
        return functools.partial(_forward, offer.options)
    query, key, _ = offer.calls[0]
    fits = query.dtype in FLOATS and query.shape[3] <= 128 and not query.shape[1] % key.shape[1]
    is_short = fits and query.numel() * key.shape[2] <= LONG[query.itemsize]
    return functools.partial(_forward, offer.options) if is_short else None


def choose_backward(offer: Offer) -> Launcher | None:
    return functools.partial(_backward, offer.options) if len(offer.calls) == 1 else None


def _tiling(query: Tensor) -> Tiling:
    depth = power_of_two(query.shape[3])
    return Tiling(64, 32, depth, 1, 4, 2) if query.dtype in HALF and depth <= 64 else Tiling(32, 32, depth, 1, 4, 1)


def _forward(options: Mapping[str, Any], call: Sequence[Tensor]) -> None:
    *given, query, key, value, out, statistics = call
    seed = given.pop() if options["dropout"] else None
    attention.launch(_tiling(query), options, (*given, query, key, value, out), seed, statistics)


def _backward(options: Mapping[str, Any], call: Sequence[Tensor]) -> None:
    given = list(call)
    of_bias = given.pop() if options["of_bias"] else None
    seed = given.pop(-10) if options["dropout"] else None
    *bias, query, key, _, _, _, _, _, _, _ = given
    (batch, heads, m, width), (shared, n), tiling = query.shape, key.shape[1:3], _tiling(query)
    gradients[-(-m // tiling.rows) * heads + -(-n // tiling.rows) * shared, 1, batch](
        *(bias[0] if bias else None, seed, of_bias, tuple(given[-9:])),
        steps(bias[0].expand(batch, heads, m, n)) if bias else None,
        tuple(map(steps, given[-9:])),
        *(m, n, width, heads, heads // shared, options["scale"], options["dropout"]),
        CAUSAL=options["causal"],
        FLOOR=options["floor"],
        **tiling.options(),
    )


@triton.jit
def _tile(tensor, strides, head, rows, count, width, DEPTH: tl.constexpr):
    """Return the pointers to some positions of a head, and which of them are inside it."""
    inner = tl.arange(0, DEPTH)[None, :]
    pointers = head_of(tensor, strides, head) + rows[:, None] * strides[2] + inner * strides[3]
    return pointers, (rows[:, None] < count) & (inner < width)


@triton.jit
def _load(tensor, strides, head, rows, count, width, DEPTH: tl.constexpr):
    pointers, inside = _tile(tensor, strides, head, rows, count, width, DEPTH)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _store(tensor, strides, head, rows, count, width, values):
    pointers, inside = _tile(tensor, strides, head, rows, count, width, values.shape[1])
    tl.store(pointers, values, inside)


@triton.jit
def _of_scores(scores, of_shares, tensors, strides, seed, head, heads, row, column, m, n, dropout, FLOOR: tl.constexpr):
    """Return the shares that the forward kept, and the scores' gradient. ``row`` and ``column`` may be transposed."""
    statistics = tl.load(head_of(tensors[4], strides[4], head) + row * strides[4][2], row < m, 0.0)
    deltas = tl.load(head_of(tensors[5], strides[5], head) + row * strides[5][2], row < m, 0.0)
    if FLOOR is not None:
        scores = tl.where(scores < FLOOR, -float("inf"), scores)
    shares = tl.exp(scores - statistics)
    kept = shares
    if seed is not None:
        kept = dropped(shares, seed, dropout, head, heads, row, column, m)
        of_shares = dropped(of_shares, seed, dropout, head, heads, row, column, m)
    inside = (row < m) & (column < n)
    return tl.where(inside, kept, 0.0), tl.where(inside, shares * (of_shares - deltas), 0.0)


@triton.jit(do_not_specialize=["m", "n", "heads", "group"])
def gradients(
    bias,
    seed,
    of_bias,
    tensors,
    bias_steps,
    strides,
    m,
    n,
    width,
    heads,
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
    """The first blocks each take some keys and go over the queries. The others take queries and go over the keys.

    ``tensors`` are the query, key and value, the result's gradient, the statistics, the deltas and the three results.
    """
    block, for_keys = tl.program_id(0), tl.cdiv(n, ROWS) * (heads // group)
    wait_for_turn()
    if block < for_keys:
        shared, first = block % (heads // group), block // (heads // group) * ROWS
        own = first + tl.arange(0, ROWS)
        k = _load(tensors[1], strides[1], shared, own, n, width, DEPTH)
        v = _load(tensors[2], strides[2], shared, own, n, width, DEPTH)
        of_k, of_v = tl.zeros((ROWS, DEPTH), tl.float32), tl.zeros((ROWS, DEPTH), tl.float32)
        for head in range(shared * group, (shared + 1) * group):
            for start in range(first if CAUSAL else 0, m, COLUMNS):
                rows = start + tl.arange(0, COLUMNS)
                row, column = rows[None, :], own[:, None]
                queries = _load(tensors[0], strides[0], head, rows, m, width, DEPTH)
                of_outs = _load(tensors[3], strides[3], head, rows, m, width, DEPTH)
                across = tl.dot(k, tl.trans(queries), input_precision="ieee") * scale
                kept, of_across = _of_scores(
                    masked(across, bias, bias_steps, head, row, column, m, n, CAUSAL),
                    tl.dot(v, tl.trans(of_outs), input_precision="ieee"),
                    tensors,
                    strides,
                    seed,
                    head,
                    heads,
                    row,
                    column,
                    m,
                    n,
                    dropout,
                    FLOOR,
                )
                of_v = tl.dot(kept.to(v.dtype), of_outs, of_v, input_precision="ieee")
                of_k = tl.dot(of_across.to(k.dtype), queries, of_k, input_precision="ieee")
        _store(tensors[7], strides[7], shared, own, n, width, of_k * scale)
        _store(tensors[8], strides[8], shared, own, n, width, of_v)
    else:
        own_head, first = (block - for_keys) % heads, (block - for_keys) // heads * ROWS
        own = first + tl.arange(0, ROWS)
        q = _load(tensors[0], strides[0], own_head, own, m, width, DEPTH)
        of_out = _load(tensors[3], strides[3], own_head, own, m, width, DEPTH)
        of_q = tl.zeros((ROWS, DEPTH), tl.float32)
        for start in range(0, tl.minimum(n, first + ROWS) if CAUSAL else n, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            down, along = own[:, None], columns[None, :]
            keys = _load(tensors[1], strides[1], own_head // group, columns, n, width, DEPTH)
            values = _load(tensors[2], strides[2], own_head // group, columns, n, width, DEPTH)
            scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
            _, of_scores = _of_scores(
                masked(scores, bias, bias_steps, own_head, down, along, m, n, CAUSAL),
                tl.dot(of_out, tl.trans(values), input_precision="ieee"),
                tensors,
                strides,
                seed,
                own_head,
                heads,
                down,
                along,
                m,
                n,
                dropout,
                FLOOR,
            )
            if of_bias is not None:
                place = ((tl.program_id(2) * heads + own_head) * m + down) * n + along
                tl.store(of_bias + place, of_scores, (down < m) & (along < n))
            of_q = tl.dot(of_scores.to(q.dtype), keys, of_q, input_precision="ieee")
        _store(tensors[6], strides[6], own_head, own, m, width, of_q * scale)
