"""Attention for one query of each head, split along the keys, since the heads alone would leave the device idle."""

# mypy: ignore-errors
from collections.abc import Mapping, Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels.row_stores import position
from devabs.kernels.tiles import Tiling, prefetch, steps, wait_for_turn


def launch_parts(
    tiling: Tiling, scale: float, heads: Mapping[str, Any], call: Sequence[Tensor], more: Any = None
) -> None:
    """An extended call also has a position, a key and a value. ``heads`` computes some operands, from ``more``."""
    *given, parts = call
    index, *new = given[-3:] if len(given) > 4 else (None, None, None)
    *bias, query, key, value = given[:-3] if len(given) > 4 else given
    producers = {name.upper(): heads.get(name) for name in ("query", "key", "value")}
    (batch, wide, _, width), (_, shared, n, _), count = query.shape, key.shape, parts.shape[2]
    attention_parts[count, shared, batch](
        bias[0] if bias else None,
        *(query, key, value, parts, index, *new, more),
        steps(bias[0].expand(batch, wide, 1, n)) if bias else None,
        *(steps(tensor)[:3] for tensor in (query, key, value, parts)),
        *(None if row is None else steps(row)[:2] for row in new),
        *(n, -(-n // (count * tiling.columns)) * tiling.columns, width, wide // shared, scale),
        GROUP=triton.next_power_of_2(wide // shared),
        **producers,
        **tiling.options(),
    )


def launch_sum(call: Sequence[Tensor]) -> None:
    parts, out = call
    batch, heads, _, width = out.shape
    sizes = {"PARTS": triton.next_power_of_2(parts.shape[2]), "DEPTH": triton.next_power_of_2(width)}
    attention_sum[heads, batch](parts, out, steps(parts)[:3], steps(out)[:2], parts.shape[2], width, **sizes)


@triton.jit
def _operand(tensor, places, wanted, more, PRODUCE: tl.constexpr):
    """Some elements, which the first part stores if they are computed here."""
    if PRODUCE is None:
        found = tl.load(tensor + places, wanted, 0.0)
    else:
        count: tl.constexpr = places.shape[0] * places.shape[1]
        is_stored = tl.reshape(wanted, (count,)) & (tl.program_id(0) == 0)
        found = PRODUCE(tl.reshape(tl.where(wanted, places, 0), (count,)), is_stored, more)
        found = tl.where(wanted, tl.reshape(found, places.shape), 0.0).to(tensor.dtype.element_ty)
    return found


@triton.jit(do_not_specialize=["n", "group"])
def attention_parts(
    bias,
    query,
    key,
    value,
    parts,
    index,
    new_key,
    new_value,
    more,
    bias_steps,
    query_steps,
    key_steps,
    value_steps,
    part_steps,
    new_key_steps,
    new_value_steps,
    n,
    length,
    width,
    group,
    scale,
    GROUP: tl.constexpr,
    QUERY: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """``length`` keys, for the ``group`` heads that share them. The first part also takes the new key."""
    first, shared, batch = tl.program_id(0) * length, tl.program_id(1), tl.program_id(2)
    members, inner = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    heads, asked = shared * group + members, (members < group) & (inner < width)
    key += batch * key_steps[0] + shared * key_steps[1]
    value += batch * value_steps[0] + shared * value_steps[1]
    early, line = tl.minimum(first + tl.arange(0, COLUMNS), n - 1)[:, None], tl.arange(0, 2)[None, :] * (width // 2)
    prefetch(key + early * key_steps[2] + line)
    prefetch(value + early * value_steps[2] + line)
    wait_for_turn()
    place = -1 if index is None else position(index, n)
    few = tl.arange(0, GROUP)[:, None]
    places = batch * query_steps[0] + (shared * group + few) * query_steps[1] + inner
    q = _operand(query, places, (few < group) & (inner < width), more, QUERY)
    q = tl.reshape(tl.broadcast_to(q[None, :, :], (ROWS // GROUP, GROUP, DEPTH)), (ROWS, DEPTH))
    best, weight = tl.full((ROWS, 1), -float("inf"), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    total = tl.zeros((ROWS, DEPTH), tl.float32)
    if bias is not None:
        bias += batch * bias_steps[0] + heads * bias_steps[1]
    if index is not None:
        is_mine = (members < group) & (place >= 0) & (first == 0)
        new_k = _operand(
            new_key, batch * new_key_steps[0] + shared * new_key_steps[1] + inner, inner < width, more, KEY
        )
        places = batch * new_value_steps[0] + shared * new_value_steps[1] + inner
        new_v = _operand(new_value, places, inner < width, more, VALUE)
        score = tl.sum(q.to(tl.float32) * new_k.to(tl.float32), 1, keep_dims=True) * scale
        if bias is not None:
            score += tl.load(bias + place * bias_steps[3], is_mine, 0.0)
        best = tl.where(is_mine, score, best)
        weight = tl.where(best == -float("inf"), 0.0, 1.0)
        total = tl.where(is_mine, weight * new_v.to(tl.float32), total)
    for start in range(first, tl.minimum(first + length, n), COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        is_old = (columns < n) & (columns != place)
        inside, seen = is_old[:, None] & (inner < width), (members < group) & is_old[None, :]
        k = tl.load(key + columns[:, None] * key_steps[2] + inner, inside, 0.0)
        v = tl.load(value + columns[:, None] * value_steps[2] + inner, inside, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if bias is not None:
            scores += tl.load(bias + columns[None, :] * bias_steps[3], (members < group) & (columns[None, :] < n), 0.0)
        scores = tl.where(seen, scores, -float("inf"))
        new = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
        top = tl.where(new == -float("inf"), 0.0, new)
        shares, fade = tl.exp(scores - top), tl.exp(best - top)
        best, weight = new, weight * fade + tl.sum(shares, 1, keep_dims=True)
        total = tl.dot(shares.to(v.dtype), v, total * fade, input_precision="ieee")
    parts += batch * part_steps[0] + heads * part_steps[1] + tl.program_id(0) * part_steps[2]
    tl.store(parts + inner, total, asked)
    tl.store(parts + width, best, members < group)
    tl.store(parts + width + 1, weight, members < group)


@triton.jit(do_not_specialize=["count"])
def attention_sum(parts, out, part_steps, out_steps, count, width, PARTS: tl.constexpr, DEPTH: tl.constexpr):
    head, batch, numbers, inner = tl.program_id(0), tl.program_id(1), tl.arange(0, PARTS), tl.arange(0, DEPTH)
    parts += batch * part_steps[0] + head * part_steps[1] + numbers * part_steps[2]
    wait_for_turn()
    best, weights = (
        tl.load(parts + width, numbers < count, -float("inf")),
        tl.load(parts + width + 1, numbers < count, 0.0),
    )
    totals = tl.load(parts[:, None] + inner[None, :], (numbers[:, None] < count) & (inner[None, :] < width), 0.0)
    top = tl.max(best)
    fades = tl.exp(best - tl.where(top == -float("inf"), 0.0, top))
    weight = tl.sum(weights * fades)
    # A query that may see no key gives zeros, as in torch.
    total = tl.sum(totals * fades[:, None], 0) / tl.where(weight == 0, 1.0, weight)
    tl.store(out + batch * out_steps[0] + head * out_steps[1] + inner, total, inner < width)
