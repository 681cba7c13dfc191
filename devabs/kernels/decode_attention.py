"""Attention for one query of each head, split along the keys, since the heads alone would leave the device idle."""

# mypy: ignore-errors
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from devabs.kernels.attention import has_heads, softmax_step
from devabs.kernels.row_stores import position
from devabs.kernels.rules import Launcher, Offer, fits_a_grid, power_of_two
from devabs.kernels.tiles import FP_FUSION, Tiling, prefetch, steps, wait_for_turn

_SCANNED = tl.constexpr(1024)  # So many elements of a bias are looked at together.
_HIDDEN = tl.constexpr(-6e4)  # For cuDNN, torch turns a false mask into the least float16 and not into minus infinity.


def choose_parts(offer: Offer) -> Launcher | None:
    call = offer.calls[0]
    given, new = (call[:-4], call[-3:-1]) if len(call) > 5 else (call[:-1], ())
    query, key, _ = given[-3:]
    if len(offer.calls) > 1 or not has_heads((*given, *new), *given[-3:], 512 // query.itemsize) or query.shape[3] % 16:
        return None
    if query.shape[1] > 16 * key.shape[1] or any(row.stride(3) != 1 for row in new) or not fits_a_grid(*key.shape[:2]):
        return None
    depth = power_of_two(query.shape[3])
    tiling = Tiling(16, min(64, 8192 // depth), depth, 1, 4, 3 if query.itemsize == 2 else 2)
    return functools.partial(launch_parts, tiling, offer.options)


def choose_sum(offer: Offer) -> Launcher | None:
    return launch_sum if len(offer.calls) == 1 and offer.calls[0][-1].stride(3) == 1 else None


def launch_parts(tiling: Tiling, options: Mapping[str, Any], call: Sequence[Tensor], more: Any = None) -> None:
    """An extended call also has a position, a key and a value. Producers compute some operands, from ``more``."""
    *given, parts = call
    index, *new = given[-3:] if len(given) > 4 else (None, None, None)
    *bias, query, key, value = given[:-3] if len(given) > 4 else given
    producers = {name.upper(): options.get("heads", {}).get(name) for name in ("query", "key", "value")}
    (batch, wide, _, width), (_, shared, n, _), count = query.shape, key.shape, parts.shape[2]
    attention_parts[count, shared, batch](
        bias[0] if bias else None,
        *(query, key, value, parts, index, *new, more),
        steps(bias[0].expand(batch, wide, 1, n)) if bias else None,
        *(steps(tensor)[:3] for tensor in (query, key, value, parts)),
        *(None if row is None else steps(row)[:2] for row in new),
        *(n, -(-n // (count * tiling.columns)) * tiling.columns, width, wide // shared, options["scale"]),
        FLOOR=options.get("floor"),
        GROUP=triton.next_power_of_2(wide // shared),
        **producers,
        **tiling.options(),
    )


def launch_sum(call: Sequence[Tensor]) -> None:
    parts, out = call
    batch, heads, _, width = out.shape
    sizes = {"PARTS": triton.next_power_of_2(parts.shape[2]), "DEPTH": triton.next_power_of_2(width)}
    attention_sum[heads, batch](
        parts, out, steps(parts)[:3], steps(out)[:2], parts.shape[2], width, **sizes, **FP_FUSION
    )


@triton.jit
def _operand(tensor, places, wanted, more, PRODUCE: tl.constexpr):
    """Load some elements, which the first part stores if they are computed here."""
    if PRODUCE is None:
        found = tl.load(tensor + places, wanted, 0.0)
    else:
        count: tl.constexpr = places.shape[0] * places.shape[1]
        is_stored = tl.reshape(wanted, (count,)) & (tl.program_id(0) == 0)
        found = PRODUCE(tl.reshape(tl.where(wanted, places, 0), (count,)), is_stored, more)
        found = tl.where(wanted, tl.reshape(found, places.shape), 0.0).to(tensor.dtype.element_ty)
    return found


@triton.jit
def _share_of_the_seen(bias, step, n, COLUMNS: tl.constexpr):
    """Return this part's first tile and the end of its keys, from among those that a bias does not hide."""
    low, high = tl.full((_SCANNED,), 1 << 30, tl.int32), tl.zeros((_SCANNED,), tl.int32)
    for start in range(0, n, _SCANNED):
        columns = start + tl.arange(0, _SCANNED)
        given = tl.load(bias + columns * step, columns < n, -float("inf")).to(tl.float32)
        is_hidden = given < _HIDDEN
        # A key in between is no proof that the hidden ones weigh nothing, so then none is left out.
        is_plain = given > _HIDDEN / 4
        low = tl.where(is_hidden, low, tl.minimum(low, tl.where(is_plain, columns, 0)))
        high = tl.where(is_hidden, high, tl.maximum(high, tl.where(is_plain, columns + 1, n)))
    last = tl.max(high)
    first, last = tl.where(last > 0, tl.min(low), 0) // COLUMNS, tl.where(last > 0, last, n)
    tiles = tl.cdiv(tl.cdiv(last, COLUMNS) - first, tl.num_programs(0))
    first += tl.program_id(0) * tiles
    return first, tl.minimum((first + tiles) * COLUMNS, last)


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
    FLOOR: tl.constexpr,
    GROUP: tl.constexpr,
    QUERY: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """Attend to ``length`` keys, for the ``group`` heads that share them. The first part also takes the new key.

    Parts of several tiles leave out the cache's hidden ends, such as its unfilled room and a batch's padding.
    """
    first, shared, batch = tl.program_id(0) * length, tl.program_id(1), tl.program_id(2)
    members, inner = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    heads, asked = shared * group + members, (members < group) & (inner < width)
    key += batch * key_steps[0] + shared * key_steps[1]
    value += batch * value_steps[0] + shared * value_steps[1]
    early, line = tl.minimum(first + tl.arange(0, COLUMNS), n - 1)[:, None], tl.arange(0, 2)[None, :] * (width // 2)
    prefetch(key + early * key_steps[2] + line)
    prefetch(value + early * value_steps[2] + line)
    if index is not None:
        prefetch(index)
    wait_for_turn()
    place = -1 if index is None else position(index, n)
    first_tile, last = first // COLUMNS, tl.minimum(first + length, n)
    if bias is not None:
        if (length > 2 * COLUMNS) & (bias_steps[1] == 0):
            first_tile, last = _share_of_the_seen(bias + batch * bias_steps[0], bias_steps[3], n, COLUMNS)
    few = tl.arange(0, GROUP)[:, None]
    places = batch * query_steps[0] + (shared * group + few) * query_steps[1] + inner
    q = _operand(query, places, (few < group) & (inner < width), more, QUERY)
    if index is not None:
        places = batch * new_key_steps[0] + shared * new_key_steps[1] + inner
        new_k = _operand(new_key, places, inner < width, more, KEY)
        places = batch * new_value_steps[0] + shared * new_value_steps[1] + inner
        new_v = _operand(new_value, places, inner < width, more, VALUE)
    q = tl.reshape(tl.broadcast_to(q[None, :, :], (ROWS // GROUP, GROUP, DEPTH)), (ROWS, DEPTH))
    best, weight = tl.full((ROWS, 1), -float("inf"), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    total = tl.zeros((ROWS, DEPTH), tl.float32)
    if bias is not None:
        bias += batch * bias_steps[0] + heads * bias_steps[1]
    is_mine = (members < group) & (place >= 0) & (tl.program_id(0) == 0)
    if bias is not None and index is not None:
        new_bias = tl.load(bias + place * bias_steps[3], is_mine, 0.0)
    for start in range(first_tile * COLUMNS, last, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        is_old = (columns < n) & (columns != place)
        inside, seen = is_old[:, None] & (inner < width), (members < group) & is_old[None, :]
        k = tl.load(key + columns[:, None] * key_steps[2] + inner, inside, 0.0)
        v = tl.load(value + columns[:, None] * value_steps[2] + inner, inside, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if bias is not None:
            scores += tl.load(bias + columns[None, :] * bias_steps[3], (members < group) & (columns[None, :] < n), 0.0)
        shares, fade, best, weight = softmax_step(tl.where(seen, scores, -float("inf")), best, weight, FLOOR)
        total = tl.dot(shares.to(v.dtype), v, total * fade, input_precision="ieee")
    if index is not None:
        score = tl.sum(q.to(tl.float32) * new_k.to(tl.float32), 1, keep_dims=True) * scale
        if bias is not None:
            score += new_bias
        share, fade, best, weight = softmax_step(tl.where(is_mine, score, -float("inf")), best, weight, FLOOR)
        total = total * fade + tl.where(is_mine, share * new_v.to(tl.float32), 0.0)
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
